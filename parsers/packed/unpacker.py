"""One block's text as records. `packer` is its mirror."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .records import MAGIC, VERSION, Each, Line, Record, Step, unpack_ids, words_of

HEADER = re.compile(rf"{MAGIC}{VERSION} n=(\d{{1,15}}) seq=(\d{{1,15}}) time=(\d{{1,14}}) rank=([A-Z_0-9 ]*)")
LINE = re.compile(r"(-?\d{1,13}) ([a-z]+)(?: seq=(\d{1,15}))?((?: .*)?)")
EACH = re.compile(r" pool=(\S+) ids=(\S+)(.*)")


class Header(NamedTuple):
    n: int  # the block's first batch; 0 for the first block
    seq: int
    time: int
    rank: str


def read_header(line: str) -> Header:
    n, seq, time, rank = _groups(HEADER, line)
    return Header(int(n), int(seq), int(time), rank)


def unpack(header: Header, text: str) -> Iterator[Record]:
    """`text` is the lines below the header. A line that makes no sense raises a ValueError."""
    time, seq, steps = header.time, header.seq, _Steps()
    record: Record
    for line in text.splitlines():
        delay, event, stated_seq, fields = _groups(LINE, line)
        time += int(delay)
        seq = int(stated_seq) if stated_seq else seq
        if event == "step":
            record = steps.step(time, seq, fields)
        elif event == "each":
            record = steps.each(time, seq, fields)
        else:
            record = Line(time, seq, event, fields)
        seq += record.events
        yield record


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if match := pattern.fullmatch(text):
        return match.groups()
    raise ValueError("no line of a packed trace")


class _Steps:
    """What a block's steps have said so far."""

    def __init__(self) -> None:
        self._figures: dict[str, int] = {}
        self._rids: list[str] = []
        self._ends: dict[str, int] = {}

    def step(self, time: int, seq: int, fields: str) -> Step:
        changes = words_of(fields)
        if "reqs" in changes:
            members = [member.partition(":") for member in changes.pop("reqs").split(",")]
            self._rids = [rid for rid, _, _ in members]
            starts = [int(start) if start else self._ends.get(rid, -1) for rid, _, start in members]
        else:
            starts = [self._ends[rid] for rid in self._rids]
        if "n" not in changes or not starts or -1 in starts:
            raise ValueError("a step lacks the one before it")
        self._figures = {name: self._figures.get(name, 0) + int(change) for name, change in changes.items()}
        self._ends.update(zip(self._rids, [start + 1 for start in starts], strict=True))
        return Step(time, seq, self._figures, self._rids, starts)

    def each(self, time: int, seq: int, fields: str) -> Each:
        pool, packed, origin = _groups(EACH, fields)
        ids: Sequence[int | None]
        ids = unpack_ids(packed) if ".." in packed else [int(id_) if id_ else None for id_ in packed.split(",")]
        if len(ids) != len(self._rids):
            raise ValueError("the draws do not fit their step")
        return Each(time, seq, pool, self._rids, ids, origin)
