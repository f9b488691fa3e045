"""Trace format 2: the lines of format 1, packed. docs/traces.md defines it.
May import: `text` and `errors`. Not so `records`, `packer` and `inputs`, which the recorder uses."""
