"""Puts the files of a rotated log back into one, in order."""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import polars as pl

from .formats.columns import COLUMNS, ROTATION_OF
from .formats.kinds import TRACE_KINDS, Kind
from .repeats import fingerprints
from .text.rust_lines import IN_UTC
from .text.scan import Scan

NUMBER_INSIDE = r"(\.\d{1,3})(\.log)(?=$|\.[a-z0-9]+$)"  # boot.1.log
# boot.log, boot.log.2.gz, boot.log-20260904, boot.log.2026-09-04_21
ROTATED_NAME = r"(?P<log>.*?)(?:\.(?P<age>\d{1,3})|[.-](?P<date>\d{4}-?\d\d-?\d\d[\d_T:-]*))?(?:\.(?:gz|zst|xz|bz2))?"
BLUR = timedelta(seconds=2)  # by which the stamps of several processes may be out of order
MIN_OVERLAP = 3  # events that show two files of any names to be of one log


class Span(NamedTuple):
    """The times of a file's first and last line that has one."""

    first: datetime
    last: datetime


@dataclass(eq=False)
class Piece:
    """One file's lines, before any record is put together."""

    scan: Scan
    events: pl.DataFrame | None  # None if it holds none

    @cached_property
    def name(self) -> re.Match[str]:
        match = re.fullmatch(ROTATED_NAME, re.sub(NUMBER_INSIDE, r"\2\1", self.scan.source.name), re.DOTALL)
        assert match, "every part of the pattern is optional"
        return match

    @property
    def age(self) -> int:
        return int(self.name["age"] or 0)

    @cached_property
    def span(self) -> Span | None:
        if self.events is None:
            return None
        local = self.events.filter(pl.col(IN_UTC).ne_missing(True)) if IN_UTC in self.events else self.events
        times = local["time"].drop_nulls()
        return Span(times[0], times[-1]) if len(times) else None

    @cached_property
    def marks(self) -> list[int]:
        is_a_log = self.events is not None and self.events["kind"][0] not in TRACE_KINDS
        return fingerprints(self.events)["mark"].to_list() if self.events is not None and is_a_log else []

    def overlap_with(self, later: "Piece") -> int:
        """How many of its last events the later file begins with."""
        if not later.marks or later.marks[0] not in self.marks:
            return 0
        starts = (start for start, mark in enumerate(self.marks) if mark == later.marks[0])
        lengths = (len(self.marks) - start for start in starts)
        return next((length for length in lengths if self.marks[-length:] == later.marks[:length]), 0)

    def ends_before(self, later: "Piece") -> bool:
        return not (self.span and later.span) or self.span.last - BLUR <= later.span.first


def rotations(pieces: list[Piece]) -> list[list[Piece]]:
    """The pieces of each log, oldest first."""
    families: dict[str, list[Piece]] = defaultdict(list)
    for piece in pieces:
        families[piece.name["log"]].append(piece)
    logs = [log for family in families.values() for log in _by_name(family)]
    return _joined_by_overlap(logs) if len(logs) > 1 else logs


def _by_name(family: list[Piece]) -> list[list[Piece]]:
    """Nodes' logs are numbered too, so the names count only where one file takes up where the other ends."""
    family = sorted(family, key=lambda piece: (-piece.age, piece.name["date"] is None, piece.name["date"] or ""))
    starts = [piece.span.first for piece in family if piece.span] if len(family) > 1 else []
    if starts != sorted(starts) and starts == sorted(starts, reverse=True):  # the numbers count up with time
        family.reverse()
    logs = [family[:1]]
    for earlier, later in pairwise(family):
        if earlier.ends_before(later) or earlier.overlap_with(later):
            logs[-1].append(later)
        else:
            logs.append([later])
    return logs


def _joined_by_overlap(logs: list[list[Piece]]) -> list[list[Piece]]:
    joined: list[list[Piece]] = []
    for log in sorted(logs, key=lambda log: log[0].span.first if log[0].span else datetime.min):
        first = log[0]
        candidates = (earlier for earlier in joined if _begins_inside(first, earlier[-1]))
        if earlier := next((earlier for earlier in candidates if earlier[-1].overlap_with(first) >= MIN_OVERLAP), None):
            earlier += log
        else:
            joined.append(log)
    return joined


def _begins_inside(later: Piece, earlier: Piece) -> bool:
    return bool(later.span and earlier.span and earlier.span.first < later.span.first <= earlier.span.last)


def join(log: list[Piece]) -> pl.DataFrame:
    """The log's lines, with a mark wherever the numbers show that a file is missing."""
    parts = []
    for index, piece in enumerate(log):
        if piece.events is None:
            continue
        if index and _skips_a_file(log[index - 1], piece):
            parts.append(_mark(piece.events, f"a rotated file is missing before {piece.scan.source.name}"))
        parts.append(piece.events)
    if not parts:
        return pl.DataFrame()
    if len(log) == 1:
        return parts[0]
    newest = pl.lit(log[-1].scan.source.name, pl.Categorical)
    return pl.concat(parts, how="diagonal").with_columns(newest.alias(ROTATION_OF))


def _skips_a_file(earlier: Piece, later: Piece) -> bool:
    return earlier.name["log"] == later.name["log"] and earlier.age - later.age > 1 and not earlier.overlap_with(later)


def _mark(events: pl.DataFrame, text: str) -> pl.DataFrame:
    values = {"kind": Kind.ELISION.value, "text": text}
    constants = [pl.lit(value, COLUMNS[column]).alias(column) for column, value in values.items()]
    return events.head(1).select("file", "line", "origin", *constants, prefixed=pl.lit(False), bare=pl.lit(True))
