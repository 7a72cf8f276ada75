"""The machines: a shell on each, facts about them, and the runtimes that hold ranks."""
