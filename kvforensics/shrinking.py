"""Cuts a log to the fewest lines that still give its first finding.

Lines go by whole requests and batches, since a draw without its release is a leak that never happened. A cut counts
only if parsing it again gives the same first finding, and no finding that the whole log lacks.
"""

import tempfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.excerpts import lines_as_written
from kvforensics.parsers.formats.kinds import BOOT_LINES, Kind
from kvforensics.parsers.reader import read_events
from kvforensics.parsers.text.sources import StrPath
from kvforensics.replay.analysis import Case, open_cases
from kvforensics.replay.findings import Finding, FindingKind
from kvforensics.replay.model.boot import Boot

from .halving import minimize

BUDGET = 300  # trials; one of LINES_FOR_A_TRIAL lines counts as two
LINES_FOR_A_TRIAL = 3000
SHORT = 30  # a longer result is cut further, line by line, around the cited lines
NEARBY = (0, 8, 64)  # steps around the finding in the cuts that are tried before the whole log
HEAD = (*BOOT_LINES, Kind.TRACE_POOL)
BATCHES = (Kind.EXTENT, Kind.ADMIT, Kind.PREFILL, Kind.DECODE, Kind.TRACE_BATCH)
PARTS_OF_RECORDS = (
    *(Kind.EXCEPTION, Kind.ERROR, Kind.LEDGER, Kind.TREE_CENSUS, Kind.WATCHDOG, Kind.DUMP, Kind.DUMP_BATCH),
    *(Kind.ALLOC_FAILED, Kind.ALLOC_NEED, Kind.ALLOC_HAVE),
)
Unit = tuple[int, ...]  # rows that stay or go together


@dataclass(frozen=True)
class Shrunk:
    lines: list[str]
    case: Case  # of the short log
    original: Case
    exhausted: bool  # the budget ran out, so fewer lines may do


def shrink(events: pl.DataFrame, boot: int | str | None = None, formats: StrPath | None = None) -> Shrunk:
    case = open_cases(events, boot)[0]
    if case.first is None:
        raise InputError("the log has no finding, so there is nothing to keep; `report` writes a page of it")
    cited = {case.first.row, *case.first.anchors.values()}
    cited |= {evidence.row for evidence in case.first.evidence if evidence.row is not None}
    with tempfile.TemporaryDirectory() as folder:
        shrinker = _Shrinker(case, Path(folder, "trial.log"), formats)
        start = next(filter(shrinker.holds, _ever_wider_cuts(case.boot, cited)), None)
        if start is None:
            raise InputError(
                "the finding does not survive in a single file of parsed lines, so it cannot be shrunk; use `report`"
            )
        kept = shrinker.minimize(start, fixed=[])
        rows = [row for unit in kept for row in unit]
        if len(rows) >= SHORT:
            loose: list[Unit] = [(row,) for row in rows if row not in cited]
            kept = shrinker.minimize(loose, fixed=[(row,) for row in rows if row in cited])
    return Shrunk(shrinker.lines(kept), shrinker.best, case, exhausted=shrinker.budget <= 0)


def _ever_wider_cuts(boot: Boot, cited: set[int]) -> Iterator[list[Unit]]:
    unit_of = _units(boot)

    def with_the_cited(rows: Iterable[int]) -> list[Unit]:
        return sorted({unit_of[row] for row in (*cited, *rows)})

    head, steps = boot.rows(*HEAD), boot.events["step"]
    yield with_the_cited([])
    yield with_the_cited(head)
    cited_steps = {steps[row] or 0 for row in cited}
    for reach in NEARBY:
        near = [row for step in cited_steps for row in ((steps - step).abs() <= reach).arg_true()]
        yield with_the_cited([*head, *near])
    yield with_the_cited(unit_of)


def _units(boot: Boot) -> dict[int, Unit]:
    """Each row's unit: its record, its batch on all ranks, its request, or itself."""
    ordinal = pl.int_range(pl.len()).over("rank", "kind")
    rows = boot.events.select("row", "kind", "rank", "time", "rid", "error", count=pl.coalesce("n", "fwd_ct", ordinal))
    members: dict[Hashable, list[int]] = defaultdict(list)
    for row, kind, rank, time, rid, error, count in rows.iter_rows():
        if error or kind in PARTS_OF_RECORDS:
            members["record", rank, time].append(row)
        elif kind in BATCHES:
            members[kind, count].append(row)
        elif rid:
            members["request", rid].append(row)
        else:
            members[kind if kind in HEAD else row].append(row)
    return {row: unit for unit in map(tuple, members.values()) for row in unit}


def _subject(finding: Finding) -> Hashable:
    return finding.kind, finding.detail, finding.pool, finding.ranks, finding.rids


def _identity(boot: Boot, finding: Finding) -> Hashable:
    """An excerpt of a trace has gaps, so its findings are suspected, and it holds only part of a locked path."""
    groups = finding.groups if finding.is_divergence else None
    is_partial = boot.traced and finding.kind == FindingKind.LOCK_LEAK
    extent = None if is_partial else (finding.slots, finding.amount)
    certainty = None if boot.traced else finding.certainty
    return _subject(finding), groups, extent, certainty, boot.event(finding.row).text


class _Shrinker:
    def __init__(self, case: Case, scratch: Path, formats: StrPath | None) -> None:
        self.scratch, self.formats = scratch, formats
        self.texts = lines_as_written(case.boot.events)
        self.wanted = _identity(case.boot, case.findings[0])
        self.allowed = set(map(_subject, case.findings))
        self.budget: float = BUDGET
        self.best = case  # of the latest cut that held

    def lines(self, units: Iterable[Unit]) -> list[str]:
        return [self.texts[row] for row in sorted(row for unit in units for row in unit)]

    def holds(self, units: Iterable[Unit]) -> bool:
        lines = self.lines(units)
        self.budget -= 1 + len(lines) / LINES_FOR_A_TRIAL
        self.scratch.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
        try:
            cases = open_cases(read_events(self.scratch, self.formats))
        except InputError:
            return False
        identities = [_identity(case.boot, finding) for case in cases for finding in case.findings[:1]]
        subjects = {_subject(finding) for case in cases for finding in case.findings}
        if identities[:1] != [self.wanted] or not subjects.issubset(self.allowed):
            return False
        self.best = cases[0]
        return True

    def minimize(self, units: list[Unit], fixed: list[Unit]) -> list[Unit]:
        return minimize(units, lambda rest: self.holds(rest + fixed), may_go_on=lambda: self.budget > 0) + fixed
