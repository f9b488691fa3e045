"""Drops the lines that a shipper delivered twice, or that two rotated files share.

A server can print one line twice within a second, so equal text alone shows nothing. It takes a line that cannot
recur, and the lines around it are then dropped with it as far as they repeat too.
"""

from collections import Counter

import polars as pl

from .formats.columns import LOG
from .formats.kinds import BOOT_LINES, TRACE_KINDS, UNPARSED, Kind, is_kind

# A counter in the line tells it from any other.
NUMBERED = (Kind.EXTENT, Kind.ADMIT, Kind.RETRACT, Kind.READMIT_PREFETCH)
# These recur, but not together with all the lines since the last time.
RARE = (Kind.STATION, Kind.RESIDENTS, Kind.EXCEPTION, Kind.CONSENSUS, Kind.TREE_CENSUS, Kind.DOUBLE_FREE, *BOOT_LINES)
row, time = pl.col("row"), pl.col("time")


def fingerprints(events: pl.DataFrame, *apart: str) -> pl.DataFrame:
    """Of each line that is kept wherever it stands. Lines that differ in the columns `apart` are different lines."""
    lines = events.select(*apart, "file", "origin", "rank", "kind", "time", "text").with_row_index("row")
    mark = pl.struct(*apart, "origin", "rank", "time", "text").hash()
    return lines.filter(~is_kind(*UNPARSED)).with_columns(mark=mark).drop("text")


def drop_repeats(events: pl.DataFrame) -> tuple[pl.DataFrame, Counter[int]]:
    """The events of logs, or of one trace; and how many of each log were dropped."""
    repeats = _of_a_trace(events) if is_a_trace(events) else _of_logs(events)
    if repeats.is_empty():
        return events, Counter()
    kept = events.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(repeats.implode()))
    return kept, Counter(events[LOG].gather(repeats))


def is_a_trace(events: pl.DataFrame) -> bool:
    return "seq" in events and events["kind"][0] in TRACE_KINDS


def _of_a_trace(events: pl.DataFrame) -> pl.Series:
    restates_lines = events.select(is_kind(Kind.TRACE_CHECKPOINT).any()).item()
    if restates_lines or (events["seq"].diff() > 0).all():
        return pl.Series(dtype=pl.UInt32)
    is_repeat = pl.col("seq").is_not_null() & ~pl.struct("rank", "time", "seq").is_first_distinct()
    return events.select(is_repeat).to_series().arg_true()


def _of_logs(events: pl.DataFrame) -> pl.Series:
    lines = fingerprints(events, LOG)
    anchors = _anchors(lines)
    if anchors.is_empty():
        return pl.Series(dtype=pl.UInt32)
    anchors = anchors.filter(~pl.col(LOG).is_in(_logs_with_namesakes(lines).implode())).drop(LOG)
    marks = lines["mark"].to_list()
    repeats: set[int] = set()
    for place, distance, is_sure in anchors.iter_rows():
        if place not in repeats:
            run = _repeated_run(marks, place, distance)
            if is_sure or len(run) >= distance:
                repeats.update(run)
    return lines["row"].gather(pl.Series(sorted(repeats), dtype=pl.UInt32))


def _anchors(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that may be repeats, how far back each stood before, and whether it is one for sure."""
    place = pl.col("place")
    is_new = lines["mark"].is_first_distinct()
    if is_new.all():
        return lines.clear()
    clock_fell = (time < time.cum_max()).over(LOG, "origin", "rank").fill_null(False)
    begins_a_file = (pl.col("file") != pl.col("file").shift()).fill_null(False)
    is_sure = (is_kind(*NUMBERED) & time.is_not_null()) | clock_fell
    lines = lines.with_row_index("place").with_columns(is_sure=is_sure, begins_a_file=begins_a_file)
    recurring = lines.filter(pl.col("mark").is_duplicated()).with_columns(distance=place.diff().over("mark"))
    is_an_anchor = pl.col("is_sure") | pl.col("begins_a_file") | (is_kind(*RARE) & time.is_not_null())
    return recurring.filter(is_an_anchor).drop_nulls("distance").select(LOG, "place", "distance", "is_sure")


def _logs_with_namesakes(lines: pl.DataFrame) -> pl.Series:
    """Where several processes print under one label, most numbered lines recur, while other lines do not."""
    marks = pl.col("mark")
    numbered = marks.filter(is_kind(*NUMBERED))
    most_recur = (numbered.len() > 2) & ((numbered.len() - numbered.n_unique()) * 3 > numbered.len())
    is_doubled = (marks == marks.shift()).sum() * 2 >= pl.len()  # as by a logger with two handlers
    is_resent = (time.diff().dt.total_seconds() < -1).any() | (pl.col("file").n_unique() > 1)
    return lines.group_by(LOG).agg(has_them=most_recur & ~is_doubled & ~is_resent).filter("has_them")[LOG]


def _repeated_run(marks: list[int], place: int, distance: int) -> range:
    start, end = place, place + 1
    while start > distance and marks[start - 1] == marks[start - 1 - distance]:
        start -= 1
    while end < len(marks) and marks[end] == marks[end - distance]:
        end += 1
    return range(start, end)
