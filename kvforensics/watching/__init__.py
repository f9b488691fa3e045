"""Follows growing logs and traces, and passes them through the same analysis as finished ones.
May import: `folding`, `replay` and `parsers`."""
