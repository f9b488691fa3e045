"""TP ranks make the same calls with the same ids, so one of them is worked through for all."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import lru_cache

from kvforensics.parsers.packed.records import Line, Record
from kvforensics.parsers.packed.traces import Block, PackedTrace

BY_THE_CLOCK = ("alive", "census", "idle")  # twins may differ in how many of these they write


def fingerprint(trace: PackedTrace, blocks: list[Block]) -> int:
    """Equal for twins."""
    return hash(tuple(hash((block.header.n, *_without_stamps(trace.text(block)))) for block in blocks))


def _without_stamps(text: str) -> Iterator[str]:
    for line in text.split("\n")[:-1]:
        _delay, event, *fields = line.split(" ", 3)
        if event not in BY_THE_CLOCK:
            yield event
            yield from (field for field in fields if not field.startswith("seq="))


def as_the_twins(lines: list[Line], leader: PackedTrace, twin: PackedTrace) -> Iterator[Line]:
    """Lines of the leader's, with the time and `seq` that they have in the twin's trace."""
    block_starts = [block.header.seq for block in leader.blocks]

    @lru_cache(maxsize=1)  # the lines come in order
    def stamps_in(index: int) -> dict[int, tuple[int, int]]:
        """The twin's time and `seq`, by the leader's `seq`."""
        pairs = zip(_shared(leader, index), _shared(twin, index), strict=False)
        return {ours.seq + i: (theirs.time, theirs.seq + i) for ours, theirs in pairs for i in range(ours.events)}

    for line in lines:
        index = bisect_right(block_starts, line.seq) - 1
        time, seq = stamps_in(index).get(line.seq, (line.time, line.seq))
        yield Line(time, seq, line.event, line.fields)


def _shared(trace: PackedTrace, index: int) -> Iterator[Record]:
    records = trace.records(trace.blocks[index])
    return (record for record in records if not (isinstance(record, Line) and record.event in BY_THE_CLOCK))
