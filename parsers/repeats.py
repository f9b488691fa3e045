"""Drops the lines that a shipper delivered twice, or that two rotated files share.

A server can print one line twice within a second, so equal text alone shows nothing. It takes a line that cannot
recur, and the lines around it are then dropped with it as far as they repeat too.
"""

import polars as pl

from .formats.kinds import BOOT_LINES, TRACE_KINDS, UNPARSED, Kind, is_kind

# A counter in the line tells it from any other.
NUMBERED = (Kind.EXTENT, Kind.ADMIT, Kind.RETRACT, Kind.READMIT_PREFETCH)
# These recur, but not together with all the lines since the last time.
RARE = (Kind.STATION, Kind.RESIDENTS, Kind.EXCEPTION, Kind.CONSENSUS, Kind.TREE_CENSUS, Kind.DOUBLE_FREE, *BOOT_LINES)
row, time = pl.col("row"), pl.col("time")


def fingerprints(events: pl.DataFrame) -> pl.DataFrame:
    """Of each line that is kept wherever it stands."""
    lines = events.select("file", "origin", "rank", "kind", "time", "text").with_row_index("row")
    mark = pl.struct("origin", "rank", "time", "text").hash()
    return lines.filter(~is_kind(*UNPARSED)).with_columns(mark=mark).drop("text")


def drop_repeats(events: pl.DataFrame) -> tuple[pl.DataFrame, int]:
    """The events of one log, and how many were dropped."""
    is_trace = "seq" in events and events["kind"][0] in TRACE_KINDS
    repeats = _of_a_trace(events) if is_trace else _of_a_log(events)
    if repeats.is_empty():
        return events, 0
    return events.filter(~pl.int_range(pl.len(), dtype=pl.UInt32).is_in(repeats.implode())), len(repeats)


def _of_a_trace(events: pl.DataFrame) -> pl.Series:
    restates_lines = events.select(is_kind(Kind.TRACE_CHECKPOINT).any()).item()
    if restates_lines or (events["seq"].diff() > 0).all():
        return pl.Series(dtype=pl.UInt32)
    is_repeat = pl.col("seq").is_not_null() & ~pl.struct("rank", "time", "seq").is_first_distinct()
    return events.select(is_repeat).to_series().arg_true()


def _of_a_log(events: pl.DataFrame) -> pl.Series:
    lines = fingerprints(events)
    anchors = _anchors(lines)
    if anchors.is_empty() or _has_namesakes(lines):
        return pl.Series(dtype=pl.UInt32)
    marks = lines["mark"].to_list()
    repeats: set[int] = set()
    for place, distance, is_sure in anchors.iter_rows():
        if place not in repeats:
            run = _repeated_run(marks, place, distance)
            if is_sure or len(run) >= distance:
                repeats.update(run)
    return lines["row"].gather(sorted(repeats))


def _anchors(lines: pl.DataFrame) -> pl.DataFrame:
    """The lines that may be repeats, how far back each stood before, and whether it is one for sure."""
    place = pl.col("place")
    is_new = lines["mark"].is_first_distinct()
    if is_new.all():
        return lines.clear()
    clock_fell = (time < time.cum_max()).over("origin", "rank").fill_null(False)
    begins_a_file = (pl.col("file") != pl.col("file").shift()).fill_null(False)
    is_sure = (is_kind(*NUMBERED) & time.is_not_null()) | clock_fell
    lines = lines.with_row_index("place").with_columns(is_sure=is_sure, begins_a_file=begins_a_file)
    recurring = lines.filter(pl.col("mark").is_duplicated()).with_columns(distance=place.diff().over("mark"))
    is_an_anchor = pl.col("is_sure") | pl.col("begins_a_file") | (is_kind(*RARE) & time.is_not_null())
    return recurring.filter(is_an_anchor).drop_nulls("distance").select("place", "distance", "is_sure")


def _has_namesakes(lines: pl.DataFrame) -> bool:
    """Whether several processes print under one label: then most numbered lines recur, while other lines do not."""
    numbered, marks = lines.filter(is_kind(*NUMBERED))["mark"], lines["mark"]
    most_recur = len(numbered) > 2 and (~numbered.is_first_distinct()).sum() * 3 > len(numbered)
    if not most_recur:
        return False
    is_doubled = (marks == marks.shift()).sum() * 2 >= len(marks)  # as by a logger with two handlers
    is_resent = (lines["time"].diff().dt.total_seconds() < -1).any() or lines["file"].n_unique() > 1
    return not (is_doubled or is_resent)


def _repeated_run(marks: list[int], place: int, distance: int) -> range:
    start, end = place, place + 1
    while start > distance and marks[start - 1] == marks[start - 1 - distance]:
        start -= 1
    while end < len(marks) and marks[end] == marks[end - distance]:
        end += 1
    return range(start, end)
