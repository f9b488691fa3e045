"""Notices a log that went through `sort`, as nodes' logs often do to be merged. That reorders each second's lines."""

import polars as pl

from .formats.columns import COLUMNS, LOG
from .formats.kinds import Kind, is_kind

ORDERED = (Kind.STATION, Kind.EXTENT, Kind.ADMIT)  # their order is evidence
# One request's stations, and a batch's lines, come in alphabetical order anyway. Those of several requests do not.
MIN_PAIRS = 10
HEAD = r"^#\w+ (?:station=)?\w+ \w+"
READ = (LOG, "kind", "rank", "time", "rid", "microbatch", "fwd_ct", "text")
SORTED = "sorted"  # the name of the note
WAS_SORTED = "each second's lines are in alphabetical order, so the fork's lines were not checked; pass it unsorted"


def sorted_logs(events: pl.DataFrame) -> set[int]:
    absent = [pl.lit(None, COLUMNS[name]).alias(name) for name in READ if name not in events]
    lines = events.with_columns(absent).select(READ).filter(is_kind(*ORDERED))
    if lines.height <= MIN_PAIRS:
        return set()
    head = pl.col("text").str.extract(HEAD, 0)
    in_most_locales = head.str.replace_all(r"[\W_]", "").str.to_lowercase()
    return {log for key in (head, in_most_locales) for log in _logs_that_only_rise(lines.with_columns(key=key))}


def _logs_that_only_rise(lines: pl.DataFrame) -> pl.Series:
    log, key, rank, time, rid = (pl.col(name) for name in (LOG, "key", "rank", "time", "rid"))
    is_a_pair = (log == log.shift()) & (rank == rank.shift()) & (time == time.shift())
    rises = is_a_pair & (key > key.shift()) & (rid != rid.shift())
    falls = is_a_pair & (key < key.shift())
    is_a_later_microbatch = pl.col("microbatch").diff() > 0
    counts_back = is_a_pair & is_a_later_microbatch & (pl.col("fwd_ct").diff() < 0)  # ADMIT names the microbatch first
    counts = lines.select(log, rises=rises, falls=falls, back=counts_back).group_by(LOG).agg(pl.all().sum(), pl.len())
    has_signs = (pl.col("rises") >= MIN_PAIRS) | (pl.col("back") > 0)
    return counts.filter(has_signs, pl.col("len") > MIN_PAIRS, falls=0)[LOG]
