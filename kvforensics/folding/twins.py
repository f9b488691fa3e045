"""TP ranks make the same calls with the same ids, so one of them is worked through for all."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from kvforensics.parsers.packed.records import Line
from kvforensics.parsers.packed.traces import Block, PackedTrace
from kvforensics.parsers.packed.unpacker import stamps

BY_THE_CLOCK = ("alive", "census", "idle")  # twins may differ in how many of these they write
# Those lines, and each other line's delay
OF_THE_CLOCK = re.compile(rf"\n\S+ (?:(?:{'|'.join(BY_THE_CLOCK)})\b.*)?")
STATED_SEQ = re.compile(r" seq=\d+")


def fingerprint(trace: PackedTrace, blocks: list[Block]) -> int:
    """Equal for twins."""
    return hash(tuple(hash((block.header.n, _without_stamps(trace.text(block)))) for block in blocks))


def _without_stamps(text: str) -> str:
    return STATED_SEQ.sub("", OF_THE_CLOCK.sub("", "\n" + text))


def as_the_twins(lines: list[Line], leader: PackedTrace, twin: PackedTrace) -> Iterator[Line]:
    """Lines of the leader's, with the time and `seq` that they have in the twin's trace."""
    block_starts = [block.header.seq for block in leader.blocks]

    @lru_cache(maxsize=1)  # the lines come in order
    def stamps_in(index: int) -> dict[int, tuple[int, int]]:
        """The twin's time and `seq`, by the leader's `seq`."""
        pairs = zip(_shared(leader, index), _shared(twin, index), strict=False)
        return {seq: theirs for (_, seq), theirs in pairs}

    for line in lines:
        known = stamps_in(bisect_right(block_starts, line.seq) - 1)
        # One of a step's draws has the stamp of the first.
        first = line.seq if line.seq in known else max((seq for seq in known if seq < line.seq), default=line.seq)
        time, seq = known.get(first, (line.time, first))
        yield Line(time, seq + line.seq - first, line.event, line.fields)


def _shared(trace: PackedTrace, index: int) -> Iterator[tuple[int, int]]:
    block = trace.blocks[index]
    with suppress(ValueError):  # a damaged block, which the ledger has noted
        yield from (
            (time, seq) for event, time, seq in stamps(block.header, trace.text(block)) if event not in BY_THE_CLOCK
        )
