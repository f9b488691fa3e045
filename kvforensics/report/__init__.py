"""One HTML page: a view of the analysis and its events, with no analysis of its own."""
