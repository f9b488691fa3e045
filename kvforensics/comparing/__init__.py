"""What differs between a boot that worked and one that did not.
May import: `replay` and `parsers`."""
