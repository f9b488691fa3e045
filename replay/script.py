"""What a replay runs: the pools' layout and each rank's operations, from a trace or from the slot trail."""

from collections.abc import Iterator
from dataclasses import dataclass
from heapq import merge

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.replay.analysis import Case
from kvforensics.replay.engine import Layout
from kvforensics.replay.findings import Finding
from kvforensics.replay.ledger import Ledger
from kvforensics.replay.ops import Do, Op
from kvforensics.replay.plan import page_ops, slot_ops
from kvforensics.replay.splits import members
from kvforensics.replay.tenancy import TREE
from kvforensics.replay.timeline import Boot
from kvforensics.replay.traces import trace_rows

STAND_IN_TOKENS = 1 << 20  # the KV pool of a log that lost its head
MAX_IDLE_CHECKS = 8


@dataclass(frozen=True)
class Script:
    ops: list[Op]
    steered: bool = False  # the server's own list of leaked slots chose an operation, so it cannot confirm them


def choose_layout(boot: Boot, allocator: str | None, page_size: int | None, pool_size: int | None) -> Layout:
    sized = boot.select(["pool_size", "ledger", "double_free", "trace_pool"], "kind", "pool", "name", "total")
    sized = sized.drop_nulls("total").sort((pl.col("kind") == "trace_pool"), pl.col("name").eq_missing("final"))
    sizes = dict(sized.select("pool", "total").iter_rows())
    page = page_size or boot.settings["page_size"] or 1
    highest = _highest_ids(boot)
    kv = pool_size or sizes.get("kv") or (highest["kv"] * page if boot.traced else STAND_IN_TOKENS)
    if kv // page < highest["kv"]:
        raise InputError(f"the trace names page {highest['kv']}, which a pool of {kv} in pages of {page} does not hold")
    if not (boot.traced or boot.has("extent")):
        kv = 0
    mamba, req = (max(sizes.get(pool, 0), highest[pool]) for pool in ("mamba", "req"))
    told = "elastic" if boot.has("kvcached") else "paged" if page > 1 else _oldest(boot)
    return Layout(kv, mamba, req if boot.traced else 0, page, allocator or told)


def _oldest(boot: Boot) -> str:
    """The first releases can be told by their prefix: none at all, or `[gpu_id=N]`."""
    if boot.ranks and all(rank.startswith("GPU") for rank in boot.ranks):
        return "bitmap"
    unstamped = boot.has("prefill", "decode") and boot.events["time"].null_count() == boot.events.height
    return "refcount" if unstamped else "freelist"


def _highest_ids(boot: Boot) -> dict[str, int]:
    kinds = [kind for kind in boot.kinds if kind == "station" or kind.startswith("trace_")]
    lines = boot.select(kinds, "pool", "slots", "source", "buffer", "new", "tip", "state")
    pool, listed = pl.col("pool").cast(pl.String).fill_null("kv"), pl.col("slots").list.max()
    extras = {
        "kv": [pl.col("tip")],
        "mamba": [pl.col("source", "buffer").list.max(), pl.col("new", "state")],
        "req": [],
    }
    highest = lines.select(
        pl.max_horizontal(pl.when(pool == name).then(listed), *more).max().alias(name) for name, more in extras.items()
    )
    return {name: value or 0 for name, value in highest.row(0, named=True).items()}


def script(case: Case, rank: str, layout: Layout) -> Script:
    boot = case.boot
    if boot.traced:
        ops: list[Op] = []
        if (rows := trace_rows(boot).get(rank)) is not None:
            Ledger(ops).read(boot.events, rows)
        return Script([op for op in ops if op.do not in (Do.DRAW, Do.RELEASE) or op.ids])
    slots, steered = [], False
    if trail := case.trails.get(rank):
        leaks = [f for f in case.findings if (f.kind, f.pool) == ("leak", "mamba") and rank in f.ranks and f.rids]
        drawn = ((f, e.row) for f in leaks for e in f.evidence if (e.role, e.rank) == ("drawn", rank))
        lost = {(row or 0, slot): f.anchors[rank] for f, row in drawn for slot in f.slots}
        steered = any(
            (x.since, x.slot) in lost and x.owner != TREE and not trail.shows_loss(x) for x in trail.tenancies
        )
        checks = boot.select(["ledger"], "row", "rank", "pool", "site").filter(rank=rank, pool="mamba", site="idle")
        idle = [row for row in checks["row"][:MAX_IDLE_CHECKS] if trail.capped is None or row < trail.capped]
        resumed = boot.select(["station"], "row", "rank", "rid", "source").filter(rank=rank).drop_nulls("source")
        copies = [(row, rid, source[0]) for row, _, rid, source in resumed.iter_rows() if source]
        slots = slot_ops(trail, lost, idle, copies, list(_half_seen(case, rank)))
    pages = page_ops(boot, rank, layout.kv, layout.page_size)
    return Script(list(merge(slots, pages, key=lambda op: op.row)), steered)


def _half_seen(case: Case, rank: str) -> Iterator[tuple[int, int]]:
    shown = {x.slot for x in case.trails[rank].tenancies if x.stale}
    for found in case.findings:
        for guard in (e.row for e in found.evidence if (e.role, e.rank) == ("guard", rank) and e.row):
            slots = case.boot.event(guard)["slots"]
            yield from ((found.anchors[rank], slot) for slot in slots if slot in found.slots and slot not in shown)


def split_batches(boot: Boot, finding: Finding) -> dict[str, list[tuple[str, int, int]]]:
    """Each rank's batch at a divergence, as (request, start, rows)."""
    batches = {}
    for cited in finding.evidence:
        if cited.role == "batch" and cited.rank and cited.row is not None:
            event = boot.event(cited.row)
            own = [(m.rid, m.start or 0, m.rows or 0) for m in members(event)]
            rows = event["width"] if event["tokens"] is None else event["tokens"]
            batches[cited.rank] = own or [(",".join(event["rids"] or ()), event["prefix"] or 0, rows or 0)]
    return batches
