"""Says how the ranks' batches differ at one step."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.names import camps, counted, in_order, spell_ranks
from kvforensics.replay.timeline import Boot, Event


class Member(NamedTuple):
    rid: str
    start: int | None
    rows: int | None


class Batch(NamedTuple):
    """What one rank's lines say of a batch. A field is None where they do not."""

    rids: tuple[str, ...] | None
    size: int
    starts: tuple[int | None, ...] | None
    widths: tuple[int | None, ...] | None
    width: int | None
    microbatch: int | None


# In the fork's order of precedence.
ASPECTS: tuple[tuple[str, Callable[[Batch], Hashable]], ...] = (
    ("rid", lambda batch: batch.rids),
    ("rid", lambda batch: batch.size),
    ("start", lambda batch: batch.starts),
    ("width", lambda batch: batch.widths),
    ("width", lambda batch: batch.width),
    ("microbatch", lambda batch: batch.microbatch),
)
HEADLINES = {
    "rid": "The ranks put different requests into one batch",
    "start": "The ranks start from different prefixes",
    "width": "The ranks run different numbers of rows",
    "microbatch": "The ranks launch one batch in different microbatch slots",
    "missing_batch": "Some ranks skip a batch and go on with the next",
}


def members(event: Event) -> list[Member]:
    """The requests of an EXTENT line or a recorded batch."""
    if event["kind"] != "trace_batch":
        return [Member(req["rid"], req["start"], req["rows"]) for req in event["reqs"] or []]
    parts = (item.rsplit(":", 2) for item in (event["value"] or "").split(","))
    numbered = (p for p in parts if len(p) == 3 and all(n.isascii() and n.isdigit() and len(n) < 10 for n in p[1:]))
    return [Member(rid, int(start), int(end) - int(start)) for rid, start, end in numbered]


def is_one_batch(plans: list[list[Member]]) -> bool:
    """Whether plans cut the same work differently. Two chunks of one request share neither start nor end."""
    return len(set(map(len, plans))) == 1 and all(
        len({m.rid for m in same}) == 1
        and 1 in (len({m.start for m in same}), len({(m.start or 0) + (m.rows or 0) for m in same}))
        for same in zip(*plans, strict=True)
    )


def _batch(event: Event, plan: Event | None) -> Batch:
    if event["kind"] == "prefill":
        return Batch(None, event["bs"], (event["prefix"],), None, event["width"], None)
    plan = event if event["kind"] != "admit" else plan
    if plan is None:
        return Batch(tuple(event["rids"]), event["bs"], None, None, event["width"], event["microbatch"])
    found = members(plan)
    rids, starts, widths = (tuple(getattr(m, name) for m in found) for name in Member._fields)
    return Batch(rids, len(found), starts, widths, sum(rows or 0 for rows in widths), event["microbatch"])


def describe_split(
    boot: Boot,
    rows: Mapping[str, int],
    plan_rows: Mapping[str, int | None],
    last_agreed: Mapping[str, int],
    skipped: bool,
    doubt: str | None,
) -> Finding:
    plans = {rank: row for rank, row in plan_rows.items() if row is not None}
    batches = {r: _batch(boot.event(row), boot.event(plans[r]) if r in plans else None) for r, row in rows.items()}
    differing = ((name, get) for name, get in ASPECTS if len({get(b) for b in batches.values()} - {None}) > 1)
    detail, get = next(differing, ASPECTS[2])
    shown = {rank: batch for rank, batch in batches.items() if get(batch) is not None} or batches
    groups = camps({rank: get(batch) for rank, batch in shown.items()})
    cited = {rank: rows[rank] if detail == "microbatch" else plans.get(rank, rows[rank]) for rank in in_order(shown)}
    sides = [batches[group[0]] for group in groups]
    index, rids = _culprits(sides, detail)
    told = "; ".join(f"{spell_ranks(group)}: {_tell(b, detail, index)}" for group, b in zip(groups, sides, strict=True))
    detail = "missing_batch" if skipped else detail
    caveat = " ADMIT alone cannot tell a start from a width." if detail == "width" and not sides[0].starts else ""
    return boot.finding(
        "divergence",
        min(cited.values()),
        f"{HEADLINES[detail]}. {told}.{caveat} The minority is not necessarily at fault.",
        [("last agreed", min(last_agreed.values(), default=None)), *(("batch", row) for row in cited.values())],
        anchors=dict(rows),
        step_row=min(rows.values()),
        detail=detail,
        certainty=SUSPECTED if doubt else PROVEN,
        blind_spot=doubt,
        ranks=in_order(shown),
        groups=groups,
        rids=rids,
    )


def _culprits(sides: list[Batch], detail: str) -> tuple[int | None, tuple[str, ...]]:
    """The position of the first member that differs, and the requests concerned."""
    lists = [side.rids or () for side in sides]
    if detail == "rid":
        everyone = list(dict.fromkeys(rid for rids in lists for rid in rids))
        odd = [rid for rid in everyone if len({rids.count(rid) for rids in lists}) > 1]
        return None, tuple(odd or everyone)
    columns: list[Any] = [side.starts if detail == "start" else side.widths for side in sides]
    if detail != "microbatch" and all(columns) and all(lists):
        index = next((i for i, values in enumerate(zip(*columns, strict=False)) if len(set(values)) > 1), 0)
        return index, (lists[0][index],)
    return None, tuple(dict.fromkeys(lists[0]))


def _tell(batch: Batch, detail: str, index: int | None) -> str:
    if detail == "microbatch":
        return f"slot {batch.microbatch}"
    if index is not None and batch.starts and batch.widths:
        return f"{counted(batch.widths[index] or 0, 'row')} from {batch.starts[index]}"
    cached = f", {batch.starts[0]} cached" if batch.rids is None and batch.starts else ""
    return f"{counted(batch.size, 'request')}, {counted(batch.width or 0, 'row')}{cached}"
