"""How a file of a scheduler's inputs is known. It lies beside a trace, and holds no events."""

import zlib

from .records import GZIP

VERSION = 1
SUFFIX = ".kvi"
MARK = "kvforensics_inputs"  # the first key of its first line, which has the version
QUIET_PASSES = 40  # with no message and no batch, after which a scheduler has settled
START = f'{{"{MARK}":'.encode()


def are_inputs(head: bytes) -> bool:
    """`head` is the file's first few hundred bytes, gzipped or not."""
    try:
        return head.startswith(START) or zlib.decompressobj(GZIP).decompress(head, len(START)) == START
    except zlib.error:
        return False
