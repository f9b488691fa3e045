"""One block's text as records. `packer` is its mirror."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .records import MAGIC, VERSION, Each, Line, Record, Step, unpack_ids, words_of

HEADER = re.compile(rf"{MAGIC}{VERSION} n=(\d{{1,15}}) seq=(\d{{1,15}}) time=(\d{{1,14}}) rank=([A-Z_0-9 ]*)")
LINE = re.compile(r"(-?\d{1,13}) ([a-z]+)(?: seq=(\d{1,15}))?((?: .*)?)")
EACH = re.compile(r"(.*?) pool=(\S+) ids=(.+)")
REQUEST_AND_TIP = re.compile(r" rid=(\S*)(?: tip=(\S*))?")


class Header(NamedTuple):
    n: int  # the block's first batch; 0 for the first block
    seq: int
    time: int
    rank: str


def read_header(line: str) -> Header:
    n, seq, time, rank = _groups(HEADER, line)
    return Header(int(n), int(seq), int(time), rank)


def unpack(header: Header, text: str, next_seq: int | None) -> list[Record]:
    """`text` is the lines below the header. Raises a ValueError if one makes no sense, or some are missing."""
    time, seq, said = header.time, header.seq, _Said()
    records: list[Record] = []
    for line in text.splitlines():
        delay, event, stated_seq, fields = _groups(LINE, line)
        if event == "end" and stated_seq != str(seq):
            raise ValueError("lines are missing")
        time += int(delay)
        seq = int(stated_seq) if stated_seq else seq
        if event == "step":
            records.append(said.step(time, seq, fields))
        elif event == "each":
            records.append(said.each(time, seq, fields))
        else:
            records.append(Line(time, seq, event, REQUEST_AND_TIP.sub(said.request_and_tip, fields, count=1)))
        seq += records[-1].events
    if next_seq not in (None, seq):
        raise ValueError("lines are missing")
    return records


def stamps(header: Header, text: str) -> Iterator[tuple[str, int, int]]:
    """Each line's event, time and `seq`. Unpacking its record for this would add a fifth to ten minutes of 8 ranks."""
    time, seq = header.time, header.seq
    for line in text.splitlines():
        delay, event, stated_seq, fields = _groups(LINE, line)
        time += int(delay)
        seq = int(stated_seq) if stated_seq else seq
        yield event, time, seq
        seq += _count_of_draws(fields.rpartition("=")[2]) if event == "each" else 1


def _count_of_draws(packed: str) -> int:
    if ".." in packed:
        return len(unpack_ids(packed))
    places = packed.split(",")
    return len(places) - places.count("")


def _groups(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if match := pattern.fullmatch(text):
        return match.groups()
    raise ValueError("no line of a packed trace")


class _Said:
    """What a block has said so far."""

    def __init__(self) -> None:
        self._rid = self._tip = ""
        self._figures: dict[str, int] = {}
        self._rids: list[str] = []
        self._starts: list[int] = []  # of those requests, in the latest step
        self._earlier_starts: dict[str, int] = {}

    def request_and_tip(self, words: re.Match[str]) -> str:
        rid, tip = words.groups()
        self._rid, self._tip = rid or self._rid, tip or self._tip
        return f" rid={self._rid}" if tip is None else f" rid={self._rid} tip={self._tip}"

    def step(self, time: int, seq: int, fields: str) -> Step:
        changes = words_of(fields)
        if "reqs" in changes:
            members = [member.partition(":") for member in changes.pop("reqs").split(",")]
            self._earlier_starts.update(zip(self._rids, self._starts, strict=True))
            self._rids = [rid for rid, _, _ in members]
            self._starts = [int(start) if start else self._next_start(rid) for rid, _, start in members]
        else:
            self._starts = [start + 1 for start in self._starts]
        if "n" not in changes or not self._starts:
            raise ValueError("a step lacks the one before it")
        self._figures = {name: self._figures.get(name, 0) + int(change) for name, change in changes.items()}
        return Step(time, seq, self._figures, self._rids, self._starts)

    def _next_start(self, rid: str) -> int:
        if rid not in self._earlier_starts:
            raise ValueError("a step lacks the one before it")
        return self._earlier_starts[rid] + 1

    def each(self, time: int, seq: int, fields: str) -> Each:
        origin, pool, packed = _groups(EACH, fields)
        ids: Sequence[int | None]
        has_empty_places = ",," in f",{packed},"
        ids = [int(id_) if id_ else None for id_ in packed.split(",")] if has_empty_places else unpack_ids(packed)
        if len(ids) != len(self._rids):
            raise ValueError("the draws do not fit their step")
        return Each(time, seq, pool, self._rids, ids, origin)
