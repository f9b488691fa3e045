"""Findings from the slot trails: shared slots, second releases, and the request behind a leaked slot."""

from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from kvforensics.replay import trail as t
from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.names import camps, in_order, is_unique, spell_ranks
from kvforensics.replay.peers import row_at, slack, unmatched
from kvforensics.replay.timeline import Boot, Group, Tally
from kvforensics.replay.trail import TREE, Conflict, Tenancy, Trail

SWITCH = "SGLANG_MAMBA_SLOT_TRAIL=1 (FLLIPER_MAMBA_SLOT_TRAIL=1 after the rename)"
SILENT_REDRAW = "The slot may have been released and drawn again without a line; `kvforensics record` would show it."
NO_IDLE_CHECK = "No idle check names the slot, and a release can go unprinted; `kvforensics record` would show it."
MISSED_BATCHES = 6


def read_trails(boot: Boot) -> dict[str, Trail]:
    if not boot.has("station", "cap"):
        return {}
    int8 = (boot.select(["ledger"], "pool")["pool"] == "mamba-int8").any()
    trails = {}
    for rank, events in boot.by_rank(t.KINDS, *t.COLUMNS).items():
        capped = events["kind"].eq("cap").arg_true()
        if len(capped):  # only resets matter after the cap
            events = events.filter(
                (pl.col("row") <= events["row"][capped[0]]) | pl.col("kind").is_in(["reset", "flush"])
            )
        trails[rank] = Trail(whole=rank in boot.from_start, follows_tree=not int8).read(events)
    return trails


def check_slots(boot: Boot, trails: dict[str, Trail], tally: Tally) -> None:
    tally.operations += sum(trail.operations for trail in trails.values())
    suspects = [] if boot.lossy else [found for group in boot.groups for found in _unreleased(group, trails)]
    reported = [found for found in tally.findings if (found.kind, found.pool) == ("leak", "mamba") and found.slots]
    owned = [found for leak in reported for found in _name_owners(boot, leak, trails, suspects)]
    tally.findings[:] = [found for found in tally.findings if found not in reported] + owned
    # An idle check that fails lists every lost slot, so it clears the suspects that it does not name.
    checked = dict(
        boot.select(["ledger"], "rank", "row", "site").filter(pl.col("site") == "idle").drop("site").iter_rows()
    )
    tally.findings += [found for found in suspects if checked.get(found.ranks[0], -1) < found.row]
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
    tally.blind_spots += _blind_spots(boot, trails)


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
    kind, row = "aliasing", second.since
    if conflict.kind == "freed_from_tree":
        summary = "The request handed the slot to the tree and then freed it, so it is both free and cached."
        cited = [("cached", first.since), ("freed", row)]
    elif conflict.kind == "released_twice":
        kind, summary = "double_free", "The request gave the slot back and then freed it, with no batch in between."
        cited = [("released", first.until or first.since), ("again", row)]
        doubt = "No guard line confirms it, and a second draw by the request would not print."
    else:
        other = "the tree named it as a node's state" if second.owner == TREE else f"request {second.owner} got it too"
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
    found: dict[int, Finding] = {}
    recycled = {s for e in boot.of("provenance") if e["name"] == "USE-AFTER-RECYCLE" for s in e["slots"] or ()}
    for guard in boot.of("double_free"):
        for slot in guard["slots"][:64] if guard["rank"] == rank else ():
            if slot in found:
                continue
            past = [x for x in trail.tenancies if x.slot == slot and x.until is not None and x.until < guard["row"]]
            releases = sorted((x for x in past if x.end not in (t.SILENT, t.RESET)), key=lambda x: x.until or 0)[-2:]
            stopped = trail.capped is not None and trail.capped < guard["row"]
            # `free` prints before the release, and the guard a few calls after it at most.
            last = releases[-1] if releases and not stopped else None
            second = last if last and boot.events["step"][last.until or 0] == guard["step"] else None
            twice = bool(second and len(releases) == 2 and (second.stale or second.since == second.until))
            earlier = releases[0] if twice else last
            culprit = second or last
            again = any(x.owner == culprit.owner for x in past[:-2]) if culprit and twice else False
            found[slot] = boot.finding(
                "double_free",
                second.until or 0 if second and twice else guard["row"],
                "The slot was returned while it was already on the free list."
                + ("" if twice else " The trail shows at most one of the two releases."),
                [("released", earlier and earlier.until), ("again", second.until if second and twice else None), ("guard", guard["row"])],
                detail="recycled" if slot in recycled or (again and releases[0].owner != releases[1].owner) else None,
                owner_certainty=culprit and (PROVEN if twice and second and second.stale and is_unique(second.owner) else SUSPECTED),
                pool="mamba",
                slots=(slot,),
                rids=(culprit.owner,) if culprit else (),
                amount=1,
            )  # fmt: skip
    return found


def _name_owners(boot: Boot, leak: Finding, trails: dict[str, Trail], suspects: list[Finding]) -> Iterator[Finding]:
    """The server names slots. Split its finding into one for each slot whose last holder is known, and the rest."""
    ranks = leak.ranks or tuple(trails)[:1]
    trail = trails.get(ranks[0]) if ranks else None
    if trail is None or leak.certainty != PROVEN and len(leak.slots) > 1:  # noqa: RUF021
        yield leak
        return
    if trail.capped is not None and trail.capped < leak.row:
        stopped = "The trail had stopped at its cap, so any later request may have drawn the slot."
        yield replace(leak, blind_spot=stopped, evidence=(boot.cite("trail stops", trail.capped), *leak.evidence))
        return
    start = max((row for row in trail.resets if row < leak.row), default=-1)
    last = {x.slot: x for x in sorted(trail.tenancies, key=lambda x: x.since) if start < x.since < leak.row}
    unowned, sightings = [], []
    for slot in leak.slots:
        tenancy = last.get(slot)
        # A request's last buffer slot goes to the tree with no line from the tree to show that it arrived.
        holder = tenancy.giver if tenancy and tenancy.began == "keep" and tenancy.owner == TREE else tenancy
        released = (
            holder is tenancy and holder and holder.end not in (None, t.SILENT) and (holder.until or 0) < leak.row
        )
        if holder is None or holder.owner == TREE or released:
            unowned.append(slot)
            sightings += [boot.cite("last seen", max(tenancy.seen, tenancy.since))] if tenancy else []
        else:
            yield _owned(boot, leak, trail, holder, suspects)
    if unowned or (leak.amount or 0) > len(leak.slots):
        yield replace(
            leak,
            slots=tuple(unowned),
            amount=(leak.amount or 0) - (len(leak.slots) - len(unowned)) or len(unowned),
            blind_spot="The trail does not show the draw that was lost; `kvforensics record` would.",
            evidence=(*sightings[:3], *leak.evidence),
        )


def _owned(boot: Boot, leak: Finding, trail: Trail, holder: Tenancy, suspects: list[Finding]) -> Finding:
    rank = boot.events["rank"][holder.since]
    suspect = next((f for f in suspects if f.row == holder.since), None)
    certain = holder.role != t.PROVISIONAL and holder.until is None and trail.whole and trail.would_print(holder)
    certain = certain and is_unique(holder.owner)
    if holder.role == t.PROVISIONAL:
        outcome = "was later admitted with another slot" if holder.superseded else "was not admitted with it"
        story = f"The slot was drawn at prefix match, the request {outcome}, and no give_back followed."
        story = (
            story
            if not holder.admitted or holder.superseded
            else "The slot was drawn at prefix match and never released."
        )
    elif holder.end == "keep":
        story = "The request left the slot to the tree when it finished, and the tree does not hold it."
    else:
        story = "The request drew the slot, and no line shows it released or cached."
    alike = "" if is_unique(holder.owner) else f" Other requests may print as {holder.owner} too."
    seen = [("drawn", holder.since), ("last seen", holder.seen if holder.seen != holder.since else holder.superseded)]
    found = boot.finding(
        "leak",
        holder.since,
        (suspect.summary if suspect and suspect.groups else story) + alike,
        seen,
        anchors=suspect.anchors if suspect and suspect.groups else {rank: leak.row},
        certainty=leak.certainty,
        owner_certainty=PROVEN if certain else SUSPECTED,
        blind_spot=leak.blind_spot or (None if certain else SILENT_REDRAW),
        ranks=leak.ranks,
        pool="mamba",
        slots=(holder.slot,),
        rids=(holder.owner,),
        amount=1,
    )
    peers = [cited for cited in suspect.evidence if cited.rank != rank] if suspect else []
    return replace(
        found, evidence=(*found.evidence, *peers, *leak.evidence), groups=suspect.groups if suspect else None
    )


def _suspect(
    boot: Boot, tenancy: Tenancy, summary: str, cited: list[tuple[str, int | None]], **facts: object
) -> Finding:
    return boot.finding(
        "leak",
        tenancy.since,
        summary,
        [("drawn", tenancy.since), *cited],
        certainty=SUSPECTED,
        owner_certainty=SUSPECTED,
        blind_spot=NO_IDLE_CHECK,
        pool="mamba",
        slots=(tenancy.slot,),
        rids=(tenancy.owner,),
        amount=1,
        **facts,  # type: ignore[arg-type]
    )


def _unreleased(group: Group, trails: dict[str, Trail]) -> Iterator[Finding]:
    """Slots that were owed a release, never got one, and were never seen again."""
    boot = group.boot
    own = {rank: trails[rank] for rank in group.ranks if rank in trails}
    gives_back = any("give_back" in trail.stations for trail in own.values())
    for rank, trail in own.items():
        for x in trail.last.values() if trail.capped is None else ():
            anchors = {rank: x.superseded or boot.spans[rank].last}
            if x.until is not None or not is_unique(x.owner):
                continue
            overdue = x.superseded or (
                not x.admitted and trail.batches - x.batches >= MISSED_BATCHES and boot.has("extent")
            )
            if x.role == t.PROVISIONAL and gives_back and x.tracked and overdue:
                summary = "The slot was drawn at prefix match, and was neither given back nor part of the next batch."
                yield _suspect(boot, x, summary, [("other slot", x.superseded)], anchors=anchors, hint=not x.superseded)
            elif (
                x.role == t.BUFFER and x.superseded and (trail.donates_repeat or (x.owner, "donate") not in trail.spent)
            ):
                summary = "The request released other buffer slots than it drew; the trail may be incomplete."
                yield _suspect(boot, x, summary, [("released", x.superseded)], anchors=anchors)
    if len(own) > 1:
        yield from _released_elsewhere(group, own)


def _released_elsewhere(group: Group, trails: dict[str, Trail]) -> Iterator[Finding]:
    """The other ranks printed a request's release, and this one went on without."""
    boot = group.boot
    still_open = {x.owner for trail in trails.values() for x in trail.last.values() if x.until is None}
    lines = boot.select(["station"], "row", "rank", "name", "rid", "slots", "step", "forward").filter(
        pl.col("name").is_in(t.RELEASE_KEYS), pl.col("rid").is_in(list(still_open)), pl.col("rank").is_in(list(trails))
    )
    for twins, lacking in unmatched(group, lines.to_dicts(), 12):
        first, here = twins[0], twins[0][group.clock] or 0
        for rank in lacking:
            trail, reached = trails.get(rank), group.reach(rank)[1] or 0
            if (
                trail is None
                or reached <= here
                or (trail.capped is not None and (boot.events[group.clock][trail.capped] or 0) <= here + slack(group))
            ):
                continue
            anchor = row_at(group, rank, here + 1)
            held = [
                x
                for x in trail.held.get(first["rid"], ())
                if x.role != t.BUFFER and x.since < anchor and trail.last.get(x.slot) is x
            ]
            held = [x for x in held if x.slot in first["slots"]] or [
                x for x in held if is_unique(x.owner) and not x.superseded
            ]
            if held and (is_unique(first["rid"]) or not _spent_before(boot, rank, first, anchor)):
                have = {event["rank"]: event["row"] for event in twins}
                yield _suspect(
                    boot,
                    held[-1],
                    f"{spell_ranks(list(have))} released the request's slot; {rank} went on to later batches without.",
                    [("released", row) for row in have.values()],
                    anchors=have | {rank: anchor},
                    groups=camps({r: r in have for r in in_order([*have, rank])}),
                    hint=not (trail.whole and trail.would_print(held[-1])) or reached <= here + slack(group),
                )


def _spent_before(boot: Boot, rank: str, release: dict[str, object], row: int) -> bool:
    """Whether this rank had printed that station for the id already, so that it could not print it again."""
    lines = boot.select(["station"], "row", "rank", "name", "rid")
    return not lines.filter(pl.col("row") < row, rank=rank, name=release["name"], rid=release["rid"]).is_empty()
