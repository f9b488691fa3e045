"""Findings from the slot trails: shared slots and second releases."""

from collections.abc import Iterator
from itertools import islice

import polars as pl

from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.leaks import attribute_leaks
from kvforensics.replay.names import is_unique, spell_ranks
from kvforensics.replay.tenancy import RESET, SILENT, TREE, Conflict
from kvforensics.replay.timeline import Boot, Event, Tally
from kvforensics.replay.trail import BUFFER_KEYS, COLUMNS, KINDS, Trail

SWITCH = "SGLANG_MAMBA_SLOT_TRAIL=1 (FLLIPER_MAMBA_SLOT_TRAIL=1 after the rename)"
MAX_GUARDED = 64
FREE_AND_CACHED = {
    "freed_from_tree": ("handed the slot to the tree and then freed it", ("cached", "freed")),
    "cached_after_free": ("freed the slot and then handed it to the tree", ("freed", "cached")),
}


def read_trails(boot: Boot) -> dict[str, Trail]:
    if not boot.has("station", "cap"):
        return {}
    int8 = (boot.select(["ledger"], "pool")["pool"] == "mamba-int8").any()
    stations = boot.select(["station"], "rank", "name", "rid")
    repeatable = stations.filter(pl.col("name").is_in(["alloc_pingpong", *BUFFER_KEYS]))
    late = (stations["name"] == "give_back").any() or repeatable.is_duplicated().any()
    trails = {}
    for rank, events in boot.by_rank(KINDS, *COLUMNS).items():
        capped = events["kind"].eq("cap").arg_true()
        if len(capped):  # only resets matter after the cap
            events = events.filter(
                (pl.col("row") <= events["row"][capped[0]]) | pl.col("kind").is_in(["reset", "flush"])
            )
        trails[rank] = Trail(whole=rank in boot.from_start, follows_tree=not int8, late=late).read(events)
    return trails


def check_slots(boot: Boot, trails: dict[str, Trail], tally: Tally) -> None:
    tally.operations += sum(trail.operations for trail in trails.values())
    attribute_leaks(boot, trails, tally)
    for rank, trail in trails.items():
        first = {conflict.first.slot: conflict for conflict in reversed(trail.conflicts) if conflict.doubt}
        first |= {conflict.first.slot: conflict for conflict in reversed(trail.conflicts) if not conflict.doubt}
        guards = _guards(boot, rank, trail)
        tally.findings += guards.values()
        tally.findings += [
            _conflict(boot, conflict)
            for slot, conflict in first.items()
            if not boot.lossy and not (slot in guards and conflict.kind == "released_twice")
        ]
    for guard_rank in {event["rank"] for event in boot.of("double_free")} - set(trails):
        tally.findings += _guards(boot, guard_rank, Trail(whole=False)).values()
    tally.findings += islice(_contradictions(boot), MAX_GUARDED) if trails else ()
    tally.blind_spots += _blind_spots(boot, trails)


def _contradictions(boot: Boot) -> Iterator[Finding]:
    """Station lines whose own fields disagree."""
    slots, buffer = pl.col("slots"), pl.col("buffer")
    lines = boot.select(["station"], "row", "name", "rid", "slots", "source", "buffer", "index")
    lines = lines.filter(((pl.col("name") == "free_pingpong") & buffer.is_not_null()) | (slots == pl.col("source")))
    for row, name, rid, listed, _, held, kept in lines.drop_nulls("slots").iter_rows():
        own = {slot for slot in listed if slot > 0}
        owed = {slot for i, slot in enumerate(held or ()) if slot > 0 and i != kept}
        if name == "first_state":
            kind, ids, summary = "aliasing", own, "The request's own slot is the tree's state that it copies."
        elif own - owed:
            kind, ids, summary = "aliasing", own - owed, "The request released a slot that it had left to the tree."
        else:
            kind, ids, summary = "leak", owed - own, "The request neither released nor cached a slot of its buffer."
        if not ids:
            continue
        yield boot.finding(
            kind,
            row,
            summary,
            [("printed", row)],
            certainty=SUSPECTED,
            owner_certainty=SUSPECTED,
            blind_spot="Only this line shows it; `kvforensics record` would show what was moved.",
            pool="mamba",
            slots=tuple(sorted(ids)),
            rids=(rid,),
            amount=len(ids),
        )


def _blind_spots(boot: Boot, trails: dict[str, Trail]) -> Iterator[str]:
    if capped := {rank: trail.capped for rank, trail in trails.items() if trail.capped is not None}:
        first = boot.event(min(capped.values()))
        yield (
            f"The slot trail reached its cap of 8192 lines on {spell_ranks(list(capped))} at {first['file']}:"
            f"{first['line']}; later owners are unknown. Reproduce it in a shorter boot with {SWITCH}, or use "
            "`kvforensics record`."
        )
    if trails:
        yield "The slot trail hides evictions and repeated lines, and carries no KV pages or locks."
    elif boot.has("extent", "admit", "double_free", "tree_census") and not boot.traced:
        yield f"The slot trail is off, so no slot has an owner. Switch it on with {SWITCH}."


def _conflict(boot: Boot, conflict: Conflict) -> Finding:
    first, second, doubt = conflict.first, conflict.second, conflict.doubt
    kind, detail, row = "aliasing", None, second.since
    if conflict.kind in FREE_AND_CACHED:
        deeds, roles = FREE_AND_CACHED[conflict.kind]
        summary = f"The request {deeds}, so it is both free and cached."
        cited = list(zip(roles, (first.until, row), strict=True))
    elif conflict.kind == "released_twice":
        kind, summary = "double_free", "The request gave the slot up and then freed it, with no batch in between."
        cited = [("released", first.until), ("again", row)]
        doubt = "No guard line confirms it, and a second draw by the request would not print."
        if victim := conflict.victim:
            detail, summary = "recycled", f"{summary} Request {victim.owner} had drawn it meanwhile."
            cited.insert(1, ("drawn since", victim.since))
            doubt = None if victim.seen > row and victim.tracked and is_unique(victim.owner) else doubt
    else:
        other = "the tree named it as a node's state" if second.owner == TREE else f"request {second.owner} got it too"
        other = "it got it as a buffer too" if second.owner == first.owner else other
        outcome = "used it again afterwards" if conflict.proof is not None else "printed no release"
        summary = f"Request {first.owner} held the slot when {other}, and {outcome}. The two read and write one state."
        cited = [("drawn", first.since), ("tree names" if second.owner == TREE else "drawn again", row)]
        cited += [("still held", conflict.proof)] if conflict.proof is not None else []
    rids = tuple(dict.fromkeys(x.owner for x in (first, second) if x.owner != TREE))
    return boot.finding(
        kind,
        row,
        summary,
        cited,
        detail=detail,
        certainty=SUSPECTED if doubt else PROVEN,
        owner_certainty=SUSPECTED if doubt or not all(map(is_unique, rids)) else PROVEN,
        blind_spot=doubt,
        pool="mamba",
        slots=(first.slot,),
        rids=rids,
        amount=1,
    )


def _guards(boot: Boot, rank: str | None, trail: Trail) -> dict[int, Finding]:
    """The allocator's own guard names the second release. Join it to the first."""
    guards = [guard for guard in boot.of("double_free") if guard["rank"] == rank]
    # The guard's own traceback repeats its message, with no rank.
    told = {slot for guard in boot.of("double_free") if guard["rank"] and not rank for slot in guard["slots"]}
    firsts = {slot: guard for guard in reversed(guards) for slot in guard["slots"][:MAX_GUARDED] if slot not in told}
    return {slot: _guarded(boot, trail, slot, guard) for slot, guard in firsts.items()}


def _guarded(boot: Boot, trail: Trail, slot: int, guard: Event) -> Finding:
    stopped = trail.capped is not None and trail.capped < guard["row"]
    start = max((row for row in trail.resets if row < guard["row"]), default=-1)
    past = [x for x in trail.tenancies if x.slot == slot and x.owner != TREE and start < x.since < guard["row"]]
    releases = [x for x in past if x.end not in (None, SILENT, RESET) and (x.until or 0) < guard["row"]]
    releases = [] if stopped else sorted(releases, key=lambda x: x.until or 0)
    # The guard speaks at most a few calls after the second release. That one has no draw of its own, if it printed.
    last = releases[-1] if releases and boot.events["step"][releases[-1].until or 0] == guard["step"] else None
    # A stale release of a recycled slot passes the guard, which then stops the rightful one.
    last = next((x for x in releases if x.stale), last)
    again = last if last and last.since == last.until else None
    earlier = [x for x in releases if not again or (x.until or 0) < again.since]
    first = next((x for x in reversed(earlier) if again and x.owner == again.owner), earlier[-1] if earlier else None)
    same = bool(again and first and first.owner == again.owner)
    between = bool(again and first and any((first.until or 0) < x.since < again.since for x in past))
    told = any(e["name"] == "USE-AFTER-RECYCLE" and e["slots"] == [slot] for e in boot.of("provenance"))
    missing = "" if again and first else " The trail shows at most one of the two releases."
    return boot.finding(
        "double_free",
        again.since if again else guard["row"],
        f"The slot was returned while it was already on the free list.{missing}",
        [
            ("released", first.until if first else None),
            ("again", again.since if again else None),
            ("guard", guard["row"]),
        ],
        detail="recycled" if told or (same and between) else None,
        owner_certainty=None if not last else PROVEN if same and is_unique(last.owner) else SUSPECTED,
        pool="mamba",
        slots=(slot,),
        rids=(last.owner,) if last else (),
        amount=1,
    )
