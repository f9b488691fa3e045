"""Lines ranks up by logical step, never by clock."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress, product, repeat
from operator import ne

import polars as pl

WINDOW = 8  # steps that a void can shift a rank by
LEAD = 256  # steps by which stages can start apart in a cut log
RUN = 3  # equal steps that show two ranks to be in line again


@dataclass
class Track:
    """One rank's steps as parallel lists. A content is a hash of what the ranks must agree on."""

    keys: list[int]
    rows: list[int]
    times: list[int | None]  # milliseconds
    contents: list[int | None]  # None for a batch that was planned and not launched
    plans: list[int | None]  # its EXTENT, where one was printed
    seats: list[int | None]  # its microbatch slot
    plan_rows: list[int | None]
    offset: int = 0

    def position(self, step: int) -> int:
        return bisect_left(self.keys, step + self.offset)


@dataclass
class Alignment:
    compared: int = 0
    split: dict[str, int] = field(default_factory=dict)  # each rank's position at the first step that differs
    last_agreed: dict[str, int] = field(default_factory=dict)
    lag: float = 0.0
    shifts: int = 0


def align(tracks: Mapping[str, Track], may_shift: Callable[[dict[str, int], int], bool]) -> Alignment:
    """Walk the steps until one differs. Where `may_shift` allows it, first try to line the ranks up by content.

    Ranks that agree again after skipping equally many steps were never offset: they differed, and recovered.
    """
    result, start = Alignment(), None
    while True:
        split = _walk(tracks, result, start)
        if not split:
            return result
        if may_shift(split, result.compared) and len(set((shift := realign(tracks, split) or {}).values())) > 1:
            start = _apply(tracks, {rank: split[rank] + shift[rank] for rank in split})
            result.shifts += 1
            continue
        result.split = split
        return result


def _walk(tracks: Mapping[str, Track], result: Alignment, start: int | None) -> dict[str, int]:
    """One pass for each rank, against whichever ranks printed that step before it: linear in the lines."""
    bad: int | None = None
    merged: dict[int, tuple[int | None, ...]] = {}
    walked: list[int] = []
    times: list[int | None] = []
    for track in tracks.values():
        part = slice(0 if start is None else track.position(start), None if bad is None else track.position(bad))
        steps = [key - track.offset for key in track.keys[part]] if track.offset else track.keys[part]
        seats = repeat(None) if result.shifts else track.seats[part]
        facts = list(zip(track.contents[part], track.plans[part], seats, strict=False))
        unequal = map(ne, map(merged.setdefault, steps, facts), facts)
        for step, own in compress(zip(steps, facts, strict=True), unequal):
            pairs = list(zip(merged[step], own, strict=True))
            if any(a is not None and b is not None and a != b for a, b in pairs):
                bad = step if bad is None else min(bad, step)
                break
            merged[step] = tuple(b if a is None else a for a, b in pairs)
        walked += steps
        times += track.times[part]
    _count(tracks, result, pl.DataFrame({"step": walked, "time": times}, {"step": pl.Int64, "time": pl.Int64}), bad)
    return {} if bad is None else positions(tracks, bad)


def _count(tracks: Mapping[str, Track], result: Alignment, lines: pl.DataFrame, bad: int | None) -> None:
    """The steps before `bad` that several ranks printed, and how far apart in time."""
    step, time = pl.col("step"), pl.col("time")
    lines = lines if bad is None else lines.filter(step < bad)
    agreed = lines.group_by("step").agg(pl.len(), lag=time.max() - time.min()).filter(pl.col("len") > 1)
    if agreed.height:
        last, lag = agreed.select(step.max(), pl.col("lag").max()).row(0)
        result.compared += agreed.height
        result.lag = max(result.lag, (lag or 0) / 1000)
        result.last_agreed = positions(tracks, last)


def positions(tracks: Mapping[str, Track], step: int) -> dict[str, int]:
    """Where each rank that printed a step has it."""
    found = {rank: track.position(step) for rank, track in tracks.items()}
    return {r: i for r, i in found.items() if tracks[r].keys[i : i + 1] == [step + tracks[r].offset]}


def realign(tracks: Mapping[str, Track], split: dict[str, int]) -> dict[str, int] | None:
    """How many steps each rank must skip for the next ones to agree; the fewest that do."""

    def window(rank: str, skip: int) -> Sequence[int | None]:
        return tracks[rank].contents[split[rank] + skip : split[rank] + skip + RUN]

    leader, *others = split
    skips = sorted(product(range(WINDOW + 1), repeat=2), key=sum)
    for lead in dict.fromkeys(a for a, b in skips if any(window(leader, a) == window(r, b) for r in others)):
        wanted = window(leader, lead)
        shift = {r: next((b for b in range(WINDOW + 1) if window(r, b) == wanted), -1) for r in split}
        if len(wanted) == RUN and min(shift.values()) >= 0 and any(shift.values()):
            return shift
    return None


def _apply(tracks: Mapping[str, Track], resume: dict[str, int]) -> int:
    step = max(tracks[rank].keys[i] - tracks[rank].offset for rank, i in resume.items())
    for rank, i in resume.items():
        tracks[rank].offset = tracks[rank].keys[i] - step
    return step


def best_offset(reference: Sequence[int | None], other: Sequence[int | None]) -> tuple[int, int]:
    """For lines with no counter: the offset of `other` under which the longest first stretch agrees, and its length."""

    def run(offset: int) -> int:
        a, b = max(-offset, 0), max(offset, 0)
        most = min(len(reference) - a, len(other) - b, 16 * LEAD)
        return next((i for i in range(most) if reference[a + i] != other[b + i]), max(most, 0))

    offsets = sorted(range(-min(LEAD, len(reference)), min(LEAD, len(other)) + 1), key=abs)
    return max(((offset, run(offset)) for offset in offsets), key=lambda pair: pair[1])
