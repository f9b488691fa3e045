"""Records what reaches a scheduler from outside, so that `rerun` can feed it to another.
May import: the rest of the recorder's parts, and nothing heavy."""
