"""Compares stock pipeline stages. One rank of each prints batch lines, which have no counter but their order."""

from itertools import pairwise

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.comparison import Comparison, line_up
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import Finding
from kvforensics.replay.names import axes, in_order
from kvforensics.replay.timeline import Group, Tally

PAUSE_BLIND_SPOT = "The stages pause at different batches just before, as they do where lines were cut out."
MAX_EXCERPTS = 32


def compare_stages(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> None:
    boot = group.boot
    stages = {axes(rank).get("PP"): rank for rank in reversed(lines)}
    if len(stages) < 2:
        tally.blind_spots.append("Stock TP ranks print no batches to compare; `kvforensics record` traces every rank.")
        return
    printing = {rank: lines[rank] for rank in in_order(stages.values())}
    cuts = [-1, *boot.elisions[-MAX_EXCERPTS:], boot.events.height][len(boot.elisions) > MAX_EXCERPTS :]
    for start, end in pairwise(cuts):
        inside = pl.col("name").ne_missing("tp") & pl.col("row").is_between(start, end)
        tracks = build.ordered(printing, "bs", "width", "prefix", where=inside)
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
