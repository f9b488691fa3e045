"""How a file of a scheduler's inputs is known. It lies beside a trace, and holds no events."""

from .records import gzip_begins_with

VERSION = 1
SUFFIX = ".kvi"
MARK = "kvforensics_inputs"  # the first key of its first line, which has the version
QUIET_PASSES = 40  # with no message and no batch, after which a scheduler has settled
START = f'{{"{MARK}":'


def are_gzipped_inputs(head: bytes) -> bool:
    """As the recorder writes them. `head` is the file's first few hundred bytes."""
    return gzip_begins_with(head, START)
