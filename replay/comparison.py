"""One group's ranks compared on one kind of line, and the finding if they part."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kvforensics.replay.align import WINDOW, Alignment, Track, align, best_offset, positions, realign
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import SUSPECTED, Finding
from kvforensics.replay.names import camps, in_order, spell_duration, spell_ranks
from kvforensics.replay.splits import describe_split
from kvforensics.replay.timeline import Boot, Group, Tally, seconds

MIN_OVERLAP = 5  # equal batch lines, three of them distinct, before an offset found by content is trusted
STRANGERS = 600.0  # seconds between ranks' first common step beyond which they belong to different boots
LAG_BLIND_SPOT = "A rank that lacks a step may only lag; it would be proven missing by a later step on that rank."


@dataclass
class Comparison:
    """One group's ranks on one kind of line."""

    group: Group
    tracks: dict[str, Track]
    failed: list[Failure]
    noun: str = "batch"

    def rows(self, at: Mapping[str, int]) -> dict[str, int]:
        return {rank: self.tracks[rank].rows[i] for rank, i in at.items()}

    def run(self, tally: Tally, may_shift: Callable[[dict[str, int], int], bool] = lambda *_: False) -> Alignment:
        result = align(self.tracks, may_shift)
        times = [time for rank, i in result.split.items() if (time := self.tracks[rank].times[i])]
        if not result.compared and times and max(times) - min(times) > 1000 * STRANGERS:
            tally.blind_spots.append("The ranks' first common step differs and is far apart in time, as in two boots.")
            self.tracks = {}
            return Alignment()
        self.group.lag = max(self.group.lag, 2 * result.lag)
        offsets = [track.offset for track in self.tracks.values()] if result.shifts else [0]
        self.group.drift = max(self.group.drift, max(offsets) - min(offsets))
        tally.compared += result.compared + bool(result.split)
        tally.agreed += result.compared
        return result

    def split(self, result: Alignment, doubt: str | None = None) -> Finding:
        at, tracks = result.split, self.tracks
        plan_rows = {rank: tracks[rank].plan_rows[i] for rank, i in at.items()}
        shift = realign(tracks, at) or {}
        skipped = bool(shift) and min(shift.values()) == 0
        return describe_split(self.group.boot, self.rows(at), plan_rows, self.rows(result.last_agreed), skipped, doubt)

    def missing(
        self, expected: tuple[str, ...], detail: str = "missing_batch", all_print: bool = False
    ) -> Finding | None:
        """The first step that some ranks never printed, if they had the time to.

        A rank with no step at all counts after a failure, or where `all_print` and its peers stalled at their first.
        """
        boot, lasts = self.group.boot, {r: t.keys[-1] - t.offset for r, t in self.tracks.items() if t.keys}
        steps = sorted({key - t.offset for t in self.tracks.values() for key in t.keys[-4096:]})
        if (self.failed or (all_print and len(steps) <= WINDOW)) and boot.from_start.issuperset(expected):
            lasts = {rank: lasts.get(rank, min(steps, default=0) - 1) for rank in expected}
        step = next((step for step in steps if step > min(lasts.values())), None)
        if step is None or boot.lossy or not (have := self.rows(positions(self.tracks, step))):
            return None
        first = boot.event(min(have.values()))
        lacking = in_order(rank for rank, last in lasts.items() if last < step)
        # A rank that hangs also ends its own file, so a timeout elsewhere stands for that file's end.
        hung = any(failure.is_timeout for failure in self.failed[:1])
        ends = [boot.watched_until(rank) for rank in lacking if not hung]
        ends += [failure.time for failure in self.failed[:1]] + [event["time"] for event in boot.of("shutdown")]
        waited = min(seconds(first["time"], end) for end in ends)
        if waited < self.group.lag:
            return None
        last_lines = {rank: boot.spans[rank].last for rank in lacking}
        return boot.finding(
            "divergence",
            first["row"],
            f"{spell_ranks(list(have))} printed a {self.noun} that {spell_ranks(lacking)} had not printed "
            f"{spell_duration(waited)} later. Healthy lag in this log is under {spell_duration(self.group.lag)}.",
            [*(("printed", row) for row in have.values()), *(("last line", row) for row in last_lines.values())],
            anchors=have | last_lines,
            detail=detail,
            certainty=SUSPECTED,
            blind_spot=LAG_BLIND_SPOT,
            ranks=in_order([*have, *lacking]),
            groups=camps({rank: rank in have for rank in (*have, *lacking)}),
            rids=tuple(first["rids"] or filter(None, [member["rid"] for member in first["reqs"] or [first]])),
        )


def line_up(boot: Boot, tracks: dict[str, Track]) -> bool:
    """Set the offsets of counterless tracks. False if a cut log leaves them in doubt."""
    if boot.from_start.issuperset(tracks):
        return True
    reference = max(tracks.values(), key=lambda track: len(track.keys))
    for track in tracks.values():
        if track is not reference:
            track.offset, run = best_offset(reference.contents, track.contents)
            start = max(track.offset, 0)
            to_the_end = run >= min(len(track.keys) - start, len(reference.keys) - max(-track.offset, 0))
            telling = run >= MIN_OVERLAP and len(set(track.contents[start : start + run])) >= 3
            if not (telling or (to_the_end and run > 0 and (run > 1 or len(reference.keys) == 1))):
                return False
    return True
