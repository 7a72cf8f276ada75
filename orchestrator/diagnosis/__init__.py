"""What an engine's log says: progress, and the cause of a failure."""
