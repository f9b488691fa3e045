"""A rank's ledger at one row, with the line behind each fact."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import polars as pl

from kvforensics.replay.analysis import Case
from kvforensics.replay.calls import COUNTERS
from kvforensics.replay.ledger import Ledger
from kvforensics.replay.names import may_be_same
from kvforensics.replay.pagetree import ROOT, PageNode, lineage, path
from kvforensics.replay.splits import members
from kvforensics.replay.tenancy import SILENT, TREE
from kvforensics.replay.traces import trace_rows

LOST = "(lost)"
# The lines that print counters, and which.
FIGURES = {
    "prefill": ("usage", "mamba_usage", "swa_usage", "running", "queued"),
    "decode": ("tokens", "usage", "mamba_used", "mamba_usage", "swa_usage", "running", "queued"),
    "ledger": ("total", "available", "evictable", "protected"),
    "pool_census": ("available", "evictable", "running"),
    "tree_census": ("evictable", "protected"),
    "residue": ("protected",),
    "rebound": ("total", "available"),
    "rebind_refused": ("total", "available"),
}


@dataclass(frozen=True)
class Holding:
    pool: str
    owner: str  # a request, (tree) or (lost)
    ids: tuple[int, ...]
    line: int | None
    certain: bool = True  # False where a release may have gone unprinted


@dataclass(frozen=True)
class Request:
    rid: str
    start: int | None  # its latest extent
    end: int | None
    locked: int | None  # pages that it keeps locked; None where the log has no locks
    line: int | None


@dataclass(frozen=True)
class TreeNode:
    tip: int
    parent: int  # its tip; 0 is the root
    depth: int
    pages: tuple[int, ...]
    locks: int
    slot: int | None


@dataclass(frozen=True)
class View:
    rank: str
    file: str | None = None
    line: int | None = None
    time: datetime | None = None
    step: int | None = None
    batch: int | None = None
    holdings: tuple[Holding, ...] = ()
    requests: tuple[Request, ...] = ()
    counters: tuple[tuple[str, float], ...] = ()
    tree: tuple[TreeNode, ...] = ()

    @property
    def state(self) -> tuple[object, ...]:
        """Equal on ranks that agree."""
        holdings = tuple((h.pool, h.owner, h.ids) for h in self.holdings)
        return (
            self.step,
            self.batch,
            holdings,
            tuple((r.rid, r.start, r.end, r.locked) for r in self.requests),
            self.counters,
        )


def _node(node: PageNode) -> TreeNode:
    parent = node.parent.pages[-1] if node.parent and node.parent.pages else ROOT
    return TreeNode(node.pages[-1], parent, len(list(lineage(node))), tuple(node.pages), node.locks, node.slot)


class Viewer:
    """Views of one boot. Asking for a rank's rows in rising order reads its trace only once."""

    def __init__(self, case: Case) -> None:
        self.boot, self.trails = case.boot, case.trails
        self._lines = self.boot.events["line"]
        self._traces = trace_rows(self.boot)
        self._ledgers: dict[str, tuple[Ledger, int]] = {}
        self._rows: dict[tuple[str, str, str | None], list[int]] = defaultdict(list)
        for row, rank, kind, pool in self.boot.select([*FIGURES, "extent"], "row", "rank", "kind", "pool").iter_rows():
            self._rows[rank, kind, pool].append(row)
        self._batches = self.boot.by_rank(["trace_batch"])

    def view(self, rank: str, row: int) -> View:
        if row < 0:
            return View(rank)
        event = self.boot.event(row)
        place = {"file": event["file"], "line": event["line"], "time": event["time"], "step": event["step"]}
        facts = self._traced(rank, row) if rank in self._traces else self._logged(rank, row)
        return View(rank, batch=event["forward"], **place, **facts)

    def _latest(self, rank: str, row: int, kinds: Container[str]) -> list[int]:
        own = (rows for (r, kind, _), rows in self._rows.items() if r == rank and kind in kinds)
        return sorted(rows[i - 1] for rows in own if (i := bisect_right(rows, row)))

    def _logged(self, rank: str, row: int) -> dict[str, Any]:
        holdings = []
        if trail := self.trails.get(rank):
            stopped = trail.capped is not None and trail.capped <= row
            open_ = sorted(trail.at(row), key=lambda x: (x.owner == TREE, x.owner, x.slot))
            for owner in dict.fromkeys(x.owner for x in open_):
                own = [x for x in open_ if x.owner == owner]
                certain = owner != TREE and not stopped and all(x.end != SILENT and x.tracked for x in own)
                line = self._lines[max(x.since for x in own)]
                holdings.append(Holding("mamba", owner, tuple(x.slot for x in own), line, certain))
        requests = []
        for at in self._latest(rank, row, ("extent",)):
            batch = members(self.boot.event(at))
            requests = [Request(m.rid, m.start, (m.start or 0) + (m.rows or 0), None, self._lines[at]) for m in batch]
        waiting = (h for h in holdings if h.owner != TREE and not any(may_be_same(h.owner, r.rid) for r in requests))
        requests += [Request(h.owner, None, None, None, h.line) for h in waiting if h.certain]
        counters: dict[str, float] = {}
        for event in map(self.boot.event, self._latest(rank, row, FIGURES)):
            label = f"{event['pool']} " if event["pool"] else ""
            counters |= {label + name: event[name] for name in FIGURES[event["kind"]] if event[name] is not None}
        return {"holdings": tuple(holdings), "requests": tuple(requests), "counters": tuple(sorted(counters.items()))}

    def ledger(self, rank: str, row: int) -> Ledger:
        ledger, done = self._ledgers.get(rank, (Ledger(), -1))
        ledger, done = (ledger, done) if done <= row else (Ledger(), -1)
        rows = self._traces[rank]
        self._ledgers[rank] = (ledger.read(self.boot.events, rows.filter((rows > done) & (rows <= row))), row)
        return ledger

    def _traced(self, rank: str, row: int) -> dict[str, Any]:
        ledger = self.ledger(rank, row)
        holdings = [
            Holding(name, rid or "(unnamed)", tuple(sorted(ids)), self._lines[min(ids.values())])
            for name, pool in ledger.pools.items()
            for rid, ids in sorted(pool.held.items(), key=lambda pair: pair[0] or "")
            if ids
        ]
        live = dict.fromkeys([*(h.owner for h in holdings), *filter(None, ledger.locks)])
        for name, cached in (("kv", ledger.tree.node_of), ("mamba", ledger.states)):
            holdings += [Holding(name, TREE, tuple(sorted(cached)), None)] if cached else []
        holdings += [
            Holding(f.pool, LOST, tuple(sorted(f.ids)), self._lines[f.cited[0][1]])
            for f in ledger.lost
            if f.kind == "leak"
        ]
        batches = self._batches.get(rank, pl.DataFrame(schema={"row": pl.UInt32}))["row"]
        at = batches.filter(batches <= row)
        extents = {m.rid: m for m in members(self.boot.event(at[-1]))} if len(at) else {}
        requests = []
        for rid in live:
            locked = sum(len(path(node)) for node, _ in ledger.locks.get(rid, ()))
            start, rows = (extents[rid].start, extents[rid].rows) if rid in extents else (None, None)
            end, line = (None, None) if start is None else (start + (rows or 0), self._lines[at[-1]])
            requests.append(Request(rid, start, end, locked, line))
        tree = map(_node, ledger.tree.nodes())
        counters = tuple(
            (name, value) for name, value in zip(COUNTERS, ledger.counters(), strict=True) if value is not None
        )
        return {"holdings": tuple(holdings), "requests": tuple(requests), "counters": counters, "tree": tuple(tree)}
