"""Who held each slot when, and the radix tree at the finding."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import polars as pl

from kvforensics.render import words
from kvforensics.replay.analysis import Case
from kvforensics.replay.names import counted, may_be_same, spell_ids
from kvforensics.replay.tenancy import TREE
from kvforensics.replay.views import Viewer
from kvforensics.report.grid import Grid, Lines

MAX_SLOTS, MAX_MARKED, MAX_NODES = 32, 6, 24
Bar = tuple[int, str, int, int | None]  # slot, owner, and the rows at which it began and ended


def slot_chart(case: Case, grid: Grid, lines: Lines) -> dict[str, Any] | None:
    finding = case.first
    ranks = [r for r in (*(finding.ranks if finding else ()), *grid.ranks) if r in grid.ranks]
    rank = next((r for r in ranks if r in case.trails or case.boot.traced), None)
    if rank is None or not grid.keys:
        return None
    traced_pool = "mamba" if (case.boot.select(["trace_pool"], "pool")["pool"] == "mamba").any() else "kv"
    pool = "mamba" if not case.boot.traced else (finding.pool if finding and finding.slots else None) or traced_pool
    marked = set(finding.slots[:MAX_MARKED]) if finding and finding.pool == pool else set()
    if case.boot.traced:
        bars = list(_traced_bars(case, rank, pool, marked))
    else:
        bars = [(x.slot, x.owner, x.since, x.until) for x in case.trails[rank].tenancies]
    ids = {bar[0] for bar in bars} | marked
    shown = sorted(
        sorted(ids, key=lambda slot: (slot not in marked, min((abs(slot - m) for m in marked), default=slot)))[
            :MAX_SLOTS
        ]
    )
    rows: dict[int, list[dict[str, Any]]] = {slot: [] for slot in shown}
    for slot, owner, since, until in bars:
        start, end = grid.x(rank, since), len(grid.keys) if until is None else grid.x(rank, until)
        if slot in rows and (end > start or grid.key_of(since) in grid.rows[rank]):
            culprit = finding and slot in marked and any(may_be_same(owner, rid) for rid in finding.rids)
            alive = finding and since <= finding.anchors.get(rank, -1) and (until is None or until >= finding.row)
            bad = bool(slot in marked and alive and (culprit or (finding and finding.kind != "leak")))
            cited = lines.add([row for row in (since, until) if row is not None])
            bar = {"owner": words.safe(owner), "tree": owner == TREE, "start": round(start, 2), "end": round(end, 2)}
            rows[slot].append(bar | {"open": until is None, "bad": bad, "lines": cited})
    noun = {"mamba": "Mamba slots", "kv": "KV pages", "req": "Request rows"}[pool]
    note = (
        f"{len(shown)} are shown{', around the finding' * bool(marked)}."
        if len(shown) < len(ids) or case.boot.traced
        else ""
    )
    if not case.boot.traced:
        note += " The trail hides evictions and repeated lines, so a bar may end earlier than drawn."
    listed = [{"slot": slot, "marked": slot in marked, "bars": own[-200:]} for slot, own in rows.items()]
    listed.sort(key=lambda row: not row["marked"])
    return (
        {"title": words.safe(f"{noun} on {rank}"), "note": note.strip(), "rows": listed} if any(rows.values()) else None
    )


def _traced_bars(case: Case, rank: str, pool: str, marked: set[int]) -> Iterator[Bar]:
    low = max(min(marked, default=1) - 4, 1)
    wanted = marked | set(range(low, low + MAX_SLOTS // 2 if marked and pool == "kv" else MAX_SLOTS + 1))
    kinds = ["trace_draw", "trace_free", "trace_evict", "trace_insert", "trace_flush"]
    events = case.boot.select(kinds, "row", "rank", "kind", "pool", "rid", "slots", "state").filter(rank=rank)
    inserted = pl.concat_list("state") if pool == "mamba" else pl.col("slots") if pool == "kv" else pl.lit(None)
    ids = pl.when(pl.col("kind") == "trace_insert").then(inserted).when(pl.col("pool") == pool).then("slots")
    moves = events.select("row", "kind", "rid", id=ids).explode("id", empty_as_null=True)
    moves = moves.filter(pl.col("id").is_in(list(wanted)) | (pl.col("kind") == "trace_flush"))
    open_: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for row, kind, rid, id_ in moves.iter_rows():
        if kind == "trace_flush":
            yield from ((slot, owner, since, row) for slot, held in open_.items() for owner, since in held)
            open_.clear()
            continue
        owner = TREE if kind == "trace_evict" else rid or "(unnamed)"
        if kind != "trace_draw" and (ended := next((held for held in open_[id_] if held[0] == owner), None)):
            open_[id_].remove(ended)
            yield id_, *ended, row
        if kind in ("trace_draw", "trace_insert"):
            open_[id_].append((owner if kind == "trace_draw" else TREE, row))
    yield from ((slot, owner, since, None) for slot, held in open_.items() for owner, since in held)


def tree_chart(case: Case, viewer: Viewer) -> dict[str, Any] | None:
    finding = case.first
    rank = (
        next((rank for rank in finding.ranks if rank in finding.anchors), None)
        if finding and case.boot.traced
        else None
    )
    if not (finding and rank):
        return None
    nodes, ids = viewer.view(rank, finding.anchors[rank]).tree, set(finding.slots)
    marked = {n.tip for n in nodes if (n.slot in ids if finding.pool == "mamba" else not ids.isdisjoint(n.pages))}
    parents = {node.tip: node.parent for node in nodes}
    keep: set[int] = set()
    for node in sorted(nodes, key=lambda n: (n.tip not in marked, not n.locks, n.depth)):
        tip = node.tip
        while tip in parents and tip not in keep and (len(keep) < MAX_NODES or node.tip in marked):
            keep.add(tip)
            tip = parents[tip]
    listed: list[dict[str, Any]] = []
    stack = [node for node in reversed(nodes) if node.parent not in parents and node.tip in keep]
    while stack and len(listed) < 4 * MAX_NODES:
        node = stack.pop()
        stack += [child for child in reversed(nodes) if child.parent == node.tip and child.tip in keep]
        mark = ("stuck lock" if finding.kind == "lock_leak" else "the finding's") if node.tip in marked else ""
        mark = "shared" if mark and finding.kind in ("aliasing", "double_free") else mark
        facts = {"depth": node.depth, "size": len(node.pages), "locks": node.locks, "slot": node.slot}
        listed.append(facts | {"pages": spell_ids(node.pages, 3), "mark": mark})
    note = f"{len(listed)} of {counted(len(nodes), 'node')} are shown." if len(listed) < len(nodes) else ""
    return (
        {"title": words.safe(f"Radix tree on {rank} at the finding"), "note": note, "nodes": listed} if listed else None
    )
