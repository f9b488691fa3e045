"""Compares the batches of ranks that must agree."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.align import RUN, WINDOW, Alignment, Track, align, best_offset, positions, realign
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import SUSPECTED, Finding
from kvforensics.replay.names import axes, camps, counted, in_order, spell_duration, spell_ranks
from kvforensics.replay.splits import describe_split, is_one_batch, members
from kvforensics.replay.timeline import THROTTLE_EVERY, THROTTLE_FROM, Boot, Group, Tally, seconds

MIN_OVERLAP = 5  # equal batch lines, three of them distinct, before an offset found by content is trusted
LAG_BLIND_SPOT = "A rank that lacks a step may only lag; it would be proven missing by a later step on that rank."
VOID_BLIND_SPOT = "A discarded pass can offset a rank's counters, and the log does not rule one out here."
PAUSE_BLIND_SPOT = "The stages pause at different batches just before, as they do where lines were cut out."
MAX_EXCERPTS = 32
STRANGERS = 600.0  # seconds between ranks' first common step beyond which they belong to different boots


@dataclass
class Comparison:
    """One group's ranks on one kind of line."""

    group: Group
    tracks: dict[str, Track]
    failed: list[Failure]
    noun: str = "batch"
    plan_rows: Mapping[str, list[int | None]] = field(default_factory=dict)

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
        plan_rows = {rank: self.plan_rows[rank][i] for rank, i in at.items() if rank in self.plan_rows}
        shift = realign(tracks, at) or {}
        skipped = bool(shift) and min(shift.values()) == 0
        return describe_split(self.group.boot, self.rows(at), plan_rows, self.rows(result.last_agreed), skipped, doubt)

    def missing(self, expected: tuple[str, ...], detail: str = "missing_batch") -> Finding | None:
        """The first step that some ranks never printed, if they had the time to."""
        boot, lasts = self.group.boot, {r: t.keys[-1] - t.offset for r, t in self.tracks.items() if t.keys}
        steps = sorted({key - t.offset for t in self.tracks.values() for key in t.keys[-4096:]})
        if self.failed and boot.from_start.issuperset(expected):  # a rank may have printed no step at all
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


def compare_batches(boot: Boot, failed: list[Failure], tally: Tally) -> None:
    fork = build.batch_lines(boot) if boot.has("extent", "admit") else {}
    stock = boot.by_rank(["prefill"], "time", "name", "bs", "width", "prefix")
    for group in boot.groups:
        if len(group.ranks) < 2:
            continue
        if lines := group.only(fork):
            _fork(group, lines, failed, tally)
        else:
            _stock(group, group.only(stock), failed, tally)


def _fork(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> None:
    boot = group.boot
    launching = {rank: part for rank, part in lines.items() if boot.spans[rank].last_forward is not None}
    if voids := [event for event in boot.of("void") if event["rank"] in group.ranks]:
        where = f"{voids[0]['file']}:{voids[0]['line']}"
        tally.blind_spots.append(f"A planned pass was discarded (first at {where}), and left out of the comparison.")
    differing = tally.compared - tally.agreed
    found = _launches(group, launching, failed, tally) if len(launching) > 1 else None
    # ADMIT is missing in a TP group, after a flip, and on a stage that never launched.
    if not found and (len(launching) < len(group.ranks) or boot.has("cutover")):
        found = _plans(group, lines, failed, Tally() if len(launching) > 1 else tally)
    last = max(boot.spans[rank].last_step or 0 for rank in group.ranks)
    if not found and last >= THROTTLE_FROM and group.clock == "step":
        found = _admissions(group, failed)
    tally.findings += [found] if found else []
    if not found and tally.compared - tally.agreed > differing:
        tally.blind_spots.append("One step differs where a discarded pass could explain it; later ones went unchecked.")
    if last >= THROTTLE_FROM:
        first = max(THROTTLE_FROM, min(boot.spans[rank].first_step or last for rank in group.ranks))
        hidden = counted(last - first - (last // THROTTLE_EVERY - first // THROTTLE_EVERY), "prefill batch")
        left = "were compared by ADMIT alone, which has no prefixes" if len(launching) > 1 else "went unchecked"
        tally.blind_spots.append(f"EXTENT prints 1 batch in 64 after n=400: at least {hidden} {left}.")


def _launches(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> Finding | None:
    """Pipeline stages by `fwd_ct`, which only a pass that some stages launched and others dropped can offset."""
    boot, built = group.boot, {rank: build.launches(part) for rank, part in lines.items()}
    tracks = {rank: track for rank, (track, _) in built.items()}
    comparison = Comparison(group, tracks, failed, plan_rows={rank: rows for rank, (_, rows) in built.items()})
    cut = not boot.from_start.issuperset(lines)

    def after_a_void(at: dict[str, int], agreed: int) -> bool:
        around = (_around(lines[rank], row) for rank, row in comparison.rows(at).items())
        return (cut and not agreed) or (boot.has("void") and any((part["kind"] == "void").any() for part in around))

    result = comparison.run(tally, after_a_void)
    if not result.split:
        return comparison.missing(group.ranks)
    rows = comparison.rows(result.split)
    near = {rank: lines[rank].filter(pl.col("row") <= row).tail(2 * WINDOW) for rank, row in rows.items()}
    dropped = {rank: set(part.filter("discarded")["plan"]) for rank, part in near.items()}
    planned = {rank: tracks[rank].plans[i] for rank, i in result.split.items()}
    one_sided = any(plan in dropped[peer] - dropped[rank] for rank, plan in planned.items() for peer in rows)
    if boot.has("void") and (one_sided or any(part["stray"].any() for part in near.values())):
        return _unless_cut_short(comparison, result)
    waiting = [rank for rank, i in result.split.items() if tracks[rank].contents[i] is None]
    if not waiting or _lived_on(comparison, rows):
        return comparison.split(result)
    # A stage that waits with a plan which a peer has dropped is only behind that peer.
    behind = {rank for rank in waiting if any(planned[rank] in plans for plans in dropped.values())}
    if behind and len({planned[rank] for rank in rows if rank not in behind} - {None}) < 2:
        return None
    others = {(tracks[rank].contents[i], planned[rank]) for rank, i in result.split.items() if rank not in waiting}
    throttled = any((boot.spans[rank].last_step or 0) >= THROTTLE_FROM for rank in rows)
    if len(others) < 2 and (len(waiting) == 1 or throttled):
        # The line that discards a plan may lie just past the end of the log.
        found = comparison.split(result, "The stage had not launched its plan when the log ends, and may yet drop it.")
        return None if found.detail == "rid" else found
    return comparison.split(result)


def _around(lines: pl.DataFrame, row: int) -> pl.DataFrame:
    """As far as a pipeline of WINDOW stages can carry a pass, with two lines for each."""
    return lines.slice(max(lines["row"].search_sorted(row) - 4 * WINDOW, 0), 8 * WINDOW)


def _plans(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> Finding | None:
    """By EXTENT's `n`, which every discarded plan offsets, seen or not."""
    boot = group.boot
    comparison = Comparison(group, {rank: build.plans(part) for rank, part in lines.items()}, failed)
    throttled = any((boot.spans[rank].last_step or 0) >= THROTTLE_FROM for rank in lines)
    discards = {int(part["discarded"].sum()) for part in lines.values()}
    # On a pipeline stage, discards before the cut or behind the throttle go uncounted.
    uncounted = group.stages > 1 and (not boot.from_start.issuperset(lines) or throttled or not boot.has("admit"))
    result = comparison.run(tally, lambda *_: uncounted)
    group.drift += (max(discards) - min(discards)) * (group.clock == "step")
    if not result.split:
        return None if uncounted and (throttled or max(discards)) else comparison.missing(group.ranks)
    rows = comparison.rows(result.split)
    behind_throttle = max(boot.events["step"][row] for row in rows.values()) > THROTTLE_FROM
    if uncounted and behind_throttle and (max(discards) or boot.has("void", "cutover")):
        return None
    if uncounted and not boot.from_start.issuperset(lines) and result.compared < RUN:
        if boot.has("void") or max(discards) or not is_one_batch([members(boot.event(row)) for row in rows.values()]):
            return _unless_cut_short(comparison, result)
        return comparison.split(result, None if result.compared else VOID_BLIND_SPOT)
    piped = any(part["piped"][-1] and part["row"][-1] == rows.get(rank) for rank, part in lines.items())
    return None if piped and not _lived_on(comparison, rows) else comparison.split(result)


def _admissions(group: Group, failed: list[Failure]) -> Finding | None:
    """Behind the throttle, the trail's `alloc` lines still show a batch that only some ranks built."""
    boot = group.boot
    stations = {} if boot.has("cap", "malformed") else group.only(boot.by_rank(["station"], "time", "name", "rid"))
    tracks = {rank: build.ordered(part.filter(name="alloc"), "rid") for rank, part in stations.items()}
    if len(tracks) < 2 or not line_up(boot, tracks):
        return None
    comparison = Comparison(group, tracks, failed, "request's admission")
    return None if comparison.run(Tally()).split else comparison.missing(tuple(tracks))


def _lived_on(comparison: Comparison, rows: dict[str, int]) -> bool:
    boot, lag = comparison.group.boot, comparison.group.lag
    waits = (seconds(boot.events["time"][row], boot.watched_until(rank)) for rank, row in rows.items())
    return bool(comparison.failed) or max(waits) >= lag


def _unless_cut_short(comparison: Comparison, result: Alignment) -> Finding | None:
    """A difference that an offset could explain. It is a suspect if the ranks had the chance to fall back into line."""
    tracks, boot = comparison.tracks, comparison.group.boot
    room = all(len(tracks[rank].keys) - i > 2 * WINDOW for rank, i in result.split.items())
    # Stages that are only offset come to rest on the same batch.
    ends = {rank: tracks[rank].rows[-1] for rank in result.split}
    rested = all(
        seconds(boot.events["time"][row], boot.watched_until(r)) >= comparison.group.lag for r, row in ends.items()
    )
    stuck = rested and len({tracks[rank].contents[-1] for rank in ends} - {None}) > 1
    return comparison.split(result, VOID_BLIND_SPOT) if room or stuck or comparison.failed else None


def _stock(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> None:
    """Only one rank of each stage prints batch lines, and they carry no counter: stages compare by order."""
    boot = group.boot
    stages = {axes(rank).get("PP"): rank for rank in reversed(lines)}
    if len(stages) < 2:
        tally.blind_spots.append("Stock TP ranks print no batches to compare; `kvforensics record` traces every rank.")
        return
    cuts = [-1, *boot.elisions[-MAX_EXCERPTS:], boot.events.height][len(boot.elisions) > MAX_EXCERPTS :]
    for start, end in pairwise(cuts):
        inside = pl.col("name").ne_missing("tp") & pl.col("row").is_between(start, end)
        parts = {rank: lines[rank].filter(inside) for rank in in_order(stages.values())}
        tracks = {rank: build.ordered(part, "bs", "width", "prefix") for rank, part in parts.items()}
        if boot.lossy or not line_up(boot, tracks):
            tally.blind_spots.append("Batch lines that overlap too little to be lined up were not compared.")
        elif found := _stages(Comparison(group, tracks, failed), tally, is_last=end == cuts[-1]):
            tally.findings.append(found)
            return


def _stages(comparison: Comparison, tally: Tally, is_last: bool) -> Finding | None:
    group, tracks = comparison.group, comparison.tracks

    def paused(at: dict[str, int]) -> list[bool]:
        """Someone may have cut the middle out of the log. An idle server pauses on all stages alike."""
        pauses = ((tracks[r].times[i] or 0) - (tracks[r].times[max(i - 1, 0)] or 0) for r, i in at.items())
        return [pause >= 1000 * group.lag for pause in pauses]

    result = comparison.run(tally, lambda at, _: any(paused(at)))
    if result.shifts:
        tally.blind_spots.append("After a pause the stages go on at different batches; it was taken for a cut.")
    if result.split:
        return comparison.split(result, PAUSE_BLIND_SPOT if len(set(paused(result.split))) > 1 else None)
    return comparison.missing(tuple(tracks)) if is_last else None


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
