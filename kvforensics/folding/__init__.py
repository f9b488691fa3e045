"""Shortens packed traces: a stretch in which nothing goes wrong is checked in passing, and replaced by a checkpoint.
May import: parsers, replay and `when`."""
