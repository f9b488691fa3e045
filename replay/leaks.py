"""Joins a leaked Mamba slot to the request that drew it, and finds the slots that were owed a release."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import polars as pl

from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.names import STATION_CUT, camps, in_order, is_unique, spell_ranks
from kvforensics.replay.peers import row_at, slack, unmatched
from kvforensics.replay.tenancy import ACTIVE, BUFFER, PROVISIONAL, RESET, SILENT, TREE, Tenancy
from kvforensics.replay.timeline import Boot, Event, Group, Tally
from kvforensics.replay.trail import RELEASE_KEYS, Trail

SILENT_REDRAW = "The slot may have been released and drawn again without a line; `kvforensics record` would show it."
NO_IDLE_CHECK = "No idle check names the slot, and a release can go unprinted; `kvforensics record` would show it."
NO_RANK = "The message names no rank, and the ranks' trails differ on who held the slot."
MISSED_BATCHES, MAX_HINTS = 6, 4


def attribute_leaks(boot: Boot, trails: dict[str, Trail], tally: Tally) -> None:
    suspects = [] if boot.lossy else [found for group in boot.groups for found in _unreleased(group, trails)]
    reported = [found for found in tally.findings if (found.kind, found.pool) == ("leak", "mamba") and found.slots]
    owned = [found for leak in reported for found in _owners(boot, leak, trails, suspects)]
    tally.findings[:] = [found for found in tally.findings if found not in reported] + owned
    # An idle check that fails lists every lost slot, so it clears the suspects that it does not name.
    checked = dict(
        boot.select(["ledger"], "rank", "row", "site").filter(pl.col("site") == "idle").drop("site").iter_rows()
    )
    for found in suspects:
        ends = [row for row in trails[found.ranks[0]].resets if row > found.row]
        if not found.row < checked.get(found.ranks[0], -1) < min(ends, default=boot.events.height):
            tally.findings.append(found)


def _owners(boot: Boot, leak: Finding, trails: dict[str, Trail], suspects: list[Finding]) -> list[Finding]:
    """A message that names no rank has an owner only if it is the same on every rank."""
    answers = [list(_name_owners(boot, leak, trails.get(rank), suspects)) for rank in leak.ranks[:1] or boot.ranks]
    if len({tuple((f.slots, f.rids, f.owner_certainty) for f in answer) for answer in answers}) > 1:
        return [replace(leak, blind_spot=leak.blind_spot or NO_RANK)]
    return answers[0] if answers else [leak]


def _name_owners(boot: Boot, leak: Finding, trail: Trail | None, suspects: list[Finding]) -> Iterator[Finding]:
    """The server names slots. Split its finding into one for each slot whose last holder is known, and the rest."""
    if trail is None or (leak.certainty != PROVEN and len(leak.slots) > 1):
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
        released = holder is tenancy and holder and holder.end not in (None, SILENT) and (holder.until or 0) < leak.row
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
    suspect = next((f for f in suspects if f.kind == "leak" and f.row == holder.since and holder.slot in f.slots), None)
    certain = holder.role != PROVISIONAL and holder.until is None and trail.whole and trail.would_print(holder)
    certain = certain and is_unique(holder.owner)
    if holder.role == PROVISIONAL:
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


def _suspect(boot: Boot, tenancy: Tenancy, summary: str, cited: list[tuple[str, int | None]], **facts: Any) -> Finding:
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
        **facts,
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
            if x.role == PROVISIONAL and gives_back and x.tracked and overdue:
                summary = "The slot was drawn at prefix match, and was neither given back nor part of the next batch."
                yield _suspect(boot, x, summary, [("other slot", x.superseded)], anchors=anchors, hint=not x.superseded)
            elif x.role == BUFFER and x.superseded:
                summary = "The request released other buffer slots than it drew; the trail may be incomplete."
                yield _suspect(boot, x, summary, [("released", x.superseded)], anchors=anchors)
    if len(own) > 1:
        yield from _released_elsewhere(group, own)


def _released_elsewhere(group: Group, trails: dict[str, Trail]) -> Iterator[Finding]:
    """Other ranks printed a request's release, and this one went on without."""
    boot, clock = group.boot, group.clock
    lines = boot.select(["station", "reset"], "row", "rank", "kind", "name", "rid", "slots", "step", "forward")
    lines = lines.filter(pl.col("rank").is_in(list(trails)))
    resets: dict[str, list[int]] = {rank: [] for rank in trails}
    for rank, row in lines.filter(kind="reset").select("rank", "row").iter_rows():
        resets[rank].append(row)
    # Where all ranks show the same resets, a release after one is no late twin of a release before it.
    counted = boot.from_start.issuperset(trails) and len(set(map(len, resets.values()))) == 1
    lines = lines.with_columns(epoch=(pl.col("kind") == "reset").cum_sum().over("rank") if counted else 0)
    lines = lines.filter(pl.col("name").is_in([*RELEASE_KEYS, "free_pingpong"]))
    releases = lines.filter((pl.len().over("rid", "name", clock) % len(trails) > 0).any().over("rid")).to_dicts()
    families: dict[tuple[bool, int], list[Event]] = defaultdict(list)
    for line in releases:
        families[line["name"] == "free_pingpong", line["epoch"]].append(line)
    splits = 0
    for (buffers, epoch), own in sorted(families.items()):
        for twins, lacking in unmatched(group, own, STATION_CUT):
            first, have = twins[0], {event["rank"]: event["row"] for event in twins}
            here = first[clock] or 0
            # A request's buffers are released just after its slot, so that line shows the trail to be on.
            closing = (e for e in families.get((True, epoch), ()) if not buffers and e["rid"] == first["rid"])
            closed = {e["rank"] for e in closing if e[clock] == first[clock]}
            overdue = (r for r in lacking if r in closed or _would_have(group, r, trails.get(r), here))
            for rank in overdue:
                anchor, trail = row_at(group, rank, here + 1), trails[rank]
                anchor = min([anchor, *(row - 1 for row in resets[rank][epoch:] if counted)])
                earlier = (e for e in releases if (e["rank"], e["rid"]) == (rank, first["rid"]) and e["row"] <= anchor)
                spent = {e["name"] for e in earlier if (e["name"] == "free_pingpong") == buffers}
                if first["name"] in spent and not (buffers and trail.late):
                    continue
                facts: dict[str, Any] = {
                    "anchors": have | {rank: anchor},
                    "groups": camps({r: r in have for r in (*have, rank)}),
                }
                summary = f"{spell_ranks(list(have))} released the request's slot, and another rank went on without."
                cited: list[tuple[str, int | None]] = [("released", row) for row in have.values()]
                if lost := None if buffers else _lost(trail, first, anchor):
                    sure = not spent and lost.role == ACTIVE and rank in boot.from_start
                    settled = (group.reach(rank)[1] or 0) > here + slack(group)
                    yield _suspect(boot, lost, summary, cited, hint=not (sure and settled), **facts)
                elif (splits := splits + 1) <= MAX_HINTS:
                    facts |= {"detail": "ledger", "certainty": SUSPECTED, "blind_spot": NO_IDLE_CHECK, "hint": True}
                    ranks = in_order([*have, rank])
                    yield boot.finding(
                        "divergence", first["row"], summary, cited, ranks=ranks, rids=(first["rid"],), **facts
                    )


def _would_have(group: Group, rank: str, trail: Trail | None, position: int) -> bool:
    """Whether a rank got past a position with its trail still on."""
    if trail is None or (group.reach(rank)[1] or 0) <= position:
        return False
    return trail.capped is None or (group.boot.events[group.clock][trail.capped] or 0) > position + slack(group)


def _lost(trail: Trail, release: Event, row: int) -> Tenancy | None:
    """The slot that a request held at a row, if nobody was seen with it until the next flush."""
    start = max((reset for reset in trail.resets if reset < row), default=-1)
    end = min((reset for reset in trail.resets if reset >= row), default=None)
    last = {x.slot: x for x in trail.tenancies if start < x.since and (end is None or x.since < end)}
    held = [x for x in last.values() if x.owner == release["rid"] and x.since <= row and x.role != BUFFER]
    held = [x for x in held if x.end in (None, SILENT, RESET)]
    alike = [x for x in held if x.slot in (release["slots"] or ())]
    sole = [x for x in held if (is_unique(x.owner) or len(held) == 1) and not x.superseded]
    return max(alike or sole, key=lambda x: x.since, default=None)
