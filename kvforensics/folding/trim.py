"""Writes a shorter copy of a trace to standard output. The recorder runs this when a trace nears its limit.

usage: python -m kvforensics.folding.trim TRACE SIZE KEEP    (of its first SIZE bytes, about the last KEEP stay)
"""

import contextlib
import gzip
import sys
from itertools import accumulate
from typing import BinaryIO

from kvforensics.parsers.packed.packer import Packer
from kvforensics.parsers.packed.traces import PackedTrace
from kvforensics.parsers.text.sources import Source
from kvforensics.parsers.text.streams import Stream, decompressed

from .fold import fold_group


def trim(path: str, size: int, keep: int, output: BinaryIO) -> None:
    source = Source(path)
    with open(path, "rb") as file:
        start = Stream(lambda wanted: file.read(min(wanted, size - file.tell())))
        source.content = decompressed(start, source.notes)
        trace = PackedTrace(source)
    with contextlib.closing(trace), gzip.GzipFile("", "wb", compresslevel=6, fileobj=output, mtime=0) as shorter:
        [folded] = fold_group([trace], _last_blocks(trace, keep / size))
        packer = Packer(trace.rank)
        for record in folded.records():
            shorter.write(packer.pack(record).encode())
    if source.notes:
        raise ValueError(f"{path} is damaged, and stays as it is")


def _last_blocks(trace: PackedTrace, share: float) -> set[int]:
    last_first = trace.blocks[::-1]
    room = share * sum(block.size for block in last_first)
    sizes = accumulate(block.size for block in last_first)
    return {last_first[0].header.n} | {
        block.header.n for block, size in zip(last_first, sizes, strict=True) if size <= room
    }


if __name__ == "__main__":
    trim(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.stdout.buffer)
