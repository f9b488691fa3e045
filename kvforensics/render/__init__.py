"""Views of the results: for a terminal, and as Markdown."""
