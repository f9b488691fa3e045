"""The data behind the charts. Large logs show detail around the findings, and say what was left out."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import polars as pl

from kvforensics.render import words
from kvforensics.render.tables import ledger_cells
from kvforensics.replay.analysis import Case
from kvforensics.replay.findings import Finding
from kvforensics.replay.names import camps, counted, spell_ranks
from kvforensics.replay.views import Viewer
from kvforensics.report.grid import Grid, Lines, bad_row, make_grid
from kvforensics.report.ownership import slot_chart, tree_chart
from kvforensics.report.usage import usage_charts

MAX_LINES, MAX_LEDGERS = 3000, 6
FAILURES = ("exception", "watchdog", "consensus")
STEP_LINES = ("extent", "admit", "prefill", "trace_batch")


def charts(case: Case, columns: int) -> tuple[dict[str, Any], Callable[[Finding], int | None]]:
    """The data, and a function that finds a finding's column in it."""
    grid, lines, viewer = make_grid(case, columns), Lines(), Viewer(case)
    finding = case.first
    left_out = []
    if len(grid.keys) < grid.total:
        around = "around the finding and the end" if finding else "at the end of the log"
        left_out.append(f"{len(grid.keys)} of {counted(grid.total, grid.unit)} are shown, {around}.")
    if len(grid.ranks) < len(case.boot.ranks):
        left_out.append(f"{len(grid.ranks)} of {len(case.boot.ranks)} ranks are shown.")

    def column_of(found: Finding) -> int | None:
        key = grid.key_of(bad_row(case, found)) if found.boot == case.boot.number else None
        return grid.keys.index(key) if key in grid.keys else None

    data = {
        "unit": grid.unit,
        "columns": [_label(grid.unit, key) for key in grid.keys],
        "breaks": _breaks(grid),
        "lanes": list(_lanes(case, grid, lines)),
        "bad": column_of(finding) if finding else None,
        "diverges": bool(finding and finding.kind == "divergence"),
        "ledgers": [_ledgers(viewer, grid, key) for key in grid.keys],
        "usage": usage_charts(case, grid),
        "slots": slot_chart(case, grid, lines),
        "tree": tree_chart(case, viewer),
        "left_out": " ".join(left_out),
    }
    return data | {"lines": lines.dump(case)}, column_of


def _label(unit: str, key: int) -> str:
    return words.clock(datetime.fromtimestamp(key, UTC)) if unit == "time" else str(key)


def _breaks(grid: Grid) -> list[int]:
    """The columns before which some are left out."""
    every = grid.events["key"].unique().sort()
    places = every.search_sorted(pl.Series(grid.keys, dtype=pl.Int64)).to_list()
    return [i for i, place in enumerate(places) if place != (places[i - 1] + 1 if i else 0)]


def _lanes(case: Case, grid: Grid, lines: Lines) -> Iterator[dict[str, Any]]:
    finding, crash, kinds = case.first, case.crash, case.boot.events["kind"]
    cited = {e.row for found in case.findings[:20] for e in found.evidence} | {crash.row if crash else None}
    bad = grid.key_of(bad_row(case, finding)) if finding else None
    most = max(MAX_LINES // max(len(grid.keys) * len(grid.ranks), 1), 1)
    for rank in grid.ranks:
        camp = next((i for i, ranks in enumerate(finding.groups or ()) if rank in ranks), 0) if finding else 0
        fate = crash and ("origin" if rank in crash.origin else "victim" if rank in crash.victims else None)
        cells = []
        for key in grid.keys:
            rows = grid.rows[rank].get(key, [])
            shown = sorted(
                sorted(rows, key=lambda row: row not in cited)[: max(most, sum(row in cited for row in rows))]
            )
            stepped = any(kinds[row] in STEP_LINES for row in rows[:64]) or (rows and grid.unit == "time")
            state = "ok" if stepped else "quiet"
            if finding and rank in finding.ranks and bad is not None and key >= bad:
                first = "missing" if not stepped and finding.kind == "divergence" else "bad2" if camp % 2 else "bad"
                state = first if key == bad else "after" if stepped else state
            if fate and state in ("ok", "quiet") and any(kinds[row] in FAILURES for row in rows[-64:]):
                state = "bad" if fate == "origin" and not finding else state if finding else "after"
            cells.append({"state": state, "lines": lines.add(shown), "more": len(rows) - len(shown)})
        yield {"rank": words.safe(rank), "cells": cells, "fate": fate, "silent": bool(crash and crash.cause == "hang")}


def _ledgers(viewer: Viewer, grid: Grid, key: int) -> list[dict[str, Any]]:
    views = {rank: viewer.view(rank, rows[key][-1]) for rank, rows in grid.rows.items() if key in rows}
    groups = camps({rank: view.state for rank, view in views.items()})
    ledgers = [
        {
            "ranks": words.safe(spell_ranks(camp)),
            "rows": {name: list(map(words.safe, cell)) for name, cell in ledger_cells(views[camp[0]]).items() if cell},
        }
        for camp in groups[:MAX_LEDGERS]
    ]
    return ledgers + [{"ranks": f"and {len(groups) - MAX_LEDGERS} more", "rows": {}}] * (len(groups) > MAX_LEDGERS)
