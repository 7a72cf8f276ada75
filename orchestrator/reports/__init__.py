"""A report, a history or a diff, rendered for a terminal, as Markdown or as a page."""
