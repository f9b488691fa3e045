"""Merges one fault's findings across ranks, and orders them by cause."""

from collections import defaultdict
from dataclasses import replace
from datetime import datetime

from kvforensics.replay.findings import PROVEN, SUSPECTED, TOO_MANY, Crash, Finding
from kvforensics.replay.names import camps, in_order, may_be_same
from kvforensics.replay.timeline import Boot

MAX_FINDINGS = 500
AFTER_A_SPLIT = ("collective", "hang", "watchdog", "exception", "peer_lost")
LOSSES = ("leak", "lock_leak")


def merge(findings: list[Finding]) -> list[Finding]:
    """One fault on eight ranks is one finding with eight ranks. Slot ids are rank-local, so a request is the key."""
    together: dict[object, list[Finding]] = defaultdict(list)
    for found in sorted(findings, key=lambda found: found.row):
        one_line = (_nature(found), found.rids, found.ranks, found.row)  # such as both slots of a ping-pong buffer
        together[one_line if found.rids and found.pool == "mamba" else id(found)].append(found)
    alike: dict[object, list[list[Finding]]] = defaultdict(list)
    for same in together.values():
        found = _union(same)
        found = replace(found, amount=len(found.slots)) if len(same) > 1 and found.slots else found
        sets = alike[_nature(found), found.rids or found.slots, found.amount]
        per_rank = found.kind != "divergence" or found.detail == "prefix"
        if home := next((s for s in sets if per_rank and all(f.ranks != found.ranks for f in s)), None):
            home.append(found)
        else:
            sets.append([found])
    merged = [_union(same) for sets in alike.values() for same in sets]
    # Where one rank's trail has stopped, its leak has no owner and is still the same slot as its peers'.
    for blind in [found for found in merged[:MAX_FINDINGS] if found.kind == "leak" and found.slots and not found.rids]:
        twins = (f for f in merged if f.rids and (_nature(f), f.slots) == (_nature(blind), blind.slots))
        if owned := next((f for f in twins if not f.groups and set(f.ranks).isdisjoint(blind.ranks)), None):
            merged[merged.index(owned)] = _union([owned, replace(blind, owner_certainty=SUSPECTED)])
            merged.remove(blind)
    return merged


def _nature(found: Finding) -> tuple[object, ...]:
    return found.kind, found.detail, found.pool, found.certainty, found.hint


def _union(same: list[Finding]) -> Finding:
    if len(same) == 1:
        return same[0]
    owners = {found.owner_certainty for found in same}
    struck = {rank for found in same for rank in (found.anchors if found.kind == "divergence" else found.ranks)}
    compared = {rank for found in same for camp in found.groups or () for rank in camp}
    return replace(
        same[0],
        ranks=in_order(rank for found in same for rank in found.ranks),
        groups=camps({rank: rank in struck for rank in compared | struck}) if compared else None,
        slots=tuple(sorted({slot for found in same for slot in found.slots})),
        owner_certainty=SUSPECTED if SUSPECTED in owners else same[0].owner_certainty,
        blind_spot=next((found.blind_spot for found in same if found.blind_spot), None),
        evidence=tuple(dict.fromkeys(cited for found in same for cited in found.evidence)),
        anchors={rank: row for found in same for rank, row in found.anchors.items()},
    )


def _explains(boot: Boot, cause: Finding, effect: Finding) -> bool:
    """Whether an earlier finding can have brought about a later one."""
    peers = {rank for own in cause.ranks for rank in boot.group_of(own).ranks}
    if not peers & set(effect.ranks):
        return False
    same_ranks = bool(set(cause.ranks) & set(effect.ranks))
    same_request = any(may_be_same(a, b) for a in cause.rids for b in effect.rids)
    if cause.kind == "divergence":
        return True
    if effect.kind == "divergence":
        return set(cause.ranks) != peers  # a fault on all ranks alike splits nothing
    if cause.kind == "failed_release":
        return same_ranks and (same_request or not effect.rids)
    if cause.kind in TOO_MANY:
        touches = not effect.slots or bool(set(cause.slots) & set(effect.slots))
        return same_ranks and cause.pool == effect.pool and (effect.kind in TOO_MANY or bool(effect.slots)) and touches
    unowned = cause.pool == effect.pool and not effect.rids and effect.kind in LOSSES
    return same_ranks and (effect.kind == "over_admission" or same_request or unowned)


def order(boot: Boot, findings: list[Finding], crash: Crash | None) -> list[Finding]:
    """First in cause first: chains with a proven member, then by logical step."""
    places = {found.row: boot.event(found.row) for found in findings}
    # Stock TP ranks have no steps, and steps of different replicas do not compare.
    stepped = len(boot.groups) == 1 and (boot.has("extent", "admit") or boot.traced)

    def when(found: Finding) -> tuple[object, ...]:
        place = places[found.row]
        step = (place["step"] or 0, place["kind"] != "extent", place["forward"] or 0) if stepped else ()
        began = place["kind"] in ("admit", "trace_batch")
        echo = boot.traced and place["seq"] is None  # the server's own report of what a trace shows earlier
        return (echo, *step, not began, found.time or datetime.min, found.row)

    # A hint is shown where it explains a proven finding, or a crash that nothing else does. One that cannot even
    # name a slot never displaces a firmer finding.
    firm = any(not found.hint for found in findings)
    baffling = crash is not None and crash.cause in AFTER_A_SPLIT and not firm
    findings = [found for found in findings if not found.hint or found.kind == "leak" or baffling]
    chains: list[list[tuple[Finding, int | None]]] = []
    listed = sorted(findings, key=lambda found: (found.certainty != PROVEN, when(found)))[:MAX_FINDINGS]
    kept = set(map(id, listed))
    for found in sorted((found for found in findings if id(found) in kept), key=when):
        links = ((c, i) for c in chains for i, (cause, _) in enumerate(c[:8]) if _explains(boot, cause, found))
        chain, cause = next(links, (None, None))
        if chain is None:
            chains.append([(found, None)])
        elif not found.hint:
            chain.append((found, cause))

    def is_proven(chain: list[tuple[Finding, int | None]]) -> bool:
        return any(found.certainty == PROVEN for found, _ in chain)

    result: list[Finding] = []
    for chain in sorted(chains, key=lambda chain: not is_proven(chain)):
        if chain[0][0].hint and not is_proven(chain) and not (crash and crash.cause in AFTER_A_SPLIT):
            result += [found for found, _ in chain[1:]]
        else:
            base = len(result)
            result += [replace(found, caused_by=None if cause is None else base + cause) for found, cause in chain]
    return result
