"""What to say of a request or a slot that no line names: the nearest ids that some line does."""

import difflib
import heapq

import polars as pl

from .selection import is_of_pool, names_request, names_slot, pool_of_slots

NEAREST = 3
MAX_COMPARED = 20_000  # request ids, the latest
NO_IDS = "nor any other. Stock SGLang prints no ids, and `kvforensics record` adds them"


def absent_request(events: pl.DataFrame, rid: str) -> str | None:
    """None if it is there."""
    if events.select(names_request(rid).any()).item():
        return None
    in_batches = events["reqs"].explode().struct.field("rid")
    named = pl.concat([events["rid"].cast(pl.String), events["rids"].explode(), in_batches])
    known = named.drop_nulls().unique(maintain_order=True).tail(MAX_COMPARED).to_list()
    # One of the two may be cut, so only their starts are compared.
    nearest = heapq.nlargest(NEAREST, known, key=lambda other: _likeness(rid[: len(other)], other[: len(rid)]))
    return f"no event names request {rid}; {_hint(nearest)}."


def absent_slot(events: pl.DataFrame, slot: int, pool_name: str | None) -> str | None:
    pool = pool_of_slots(events, pool_name)
    if events.select(names_slot(slot, pool).any()).item():
        return None
    known = events.filter(is_of_pool(pool))["slots"].explode().drop_nulls().unique()
    nearest = sorted(heapq.nsmallest(NEAREST, known.sort(), key=lambda other: abs(other - slot)))
    return f"no event names {pool.label} {pool.id_noun} {slot}; {_hint(list(map(str, nearest)))}."


def _likeness(one: str, other: str) -> float:
    return difflib.SequenceMatcher(None, one, other).ratio()


def _hint(nearest: list[str]) -> str:
    return f"the nearest: {', '.join(nearest)}" if nearest else NO_IDS
