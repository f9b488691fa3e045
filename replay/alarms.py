"""Faults that a single line states: failed releases, stuck locks, short prefixes and stop messages."""

from collections.abc import Callable, Iterator
from typing import Any

from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.names import axes, camps, counted, in_order
from kvforensics.replay.timeline import Boot, Event, Tally

MAX_OF_A_KIND = 200
NO_LOCKS = "The log does not say who took the lock; `kvforensics record` would."
NO_FIGURES = "The message has no figures to recompute, and says `leak` for a surplus too."
# leak_notice name -> kind, pool
NOTICES = {
    "double free": ("double_free", "kv"),
    "use-after-free": ("aliasing", "kv"),
    "req_to_token_pool": ("leak", "req"),
    "pool-bytes": ("leak", "kv"),
}
STOPS = {"RID": "rid", "START": "start", "MICROBATCH": "microbatch", "PREFIX": "prefix"}


def _rids(event: Event) -> tuple[str, ...]:
    return (event["rid"],) if event["rid"] else tuple(event["rids"] or ())


def _stated(boot: Boot, event: Event, kind: str, summary: str, **facts: Any) -> Iterator[Finding]:
    facts = {"rids": _rids(event), "owner_certainty": PROVEN if _rids(event) else None} | facts
    yield boot.finding(kind, event["row"], summary, [("reported", event["row"])], **facts)


def _before(boot: Boot, event: Event, kind: str) -> Event | None:
    """The latest earlier line of a kind, on the same rank and for the same request."""
    lines = boot.select([kind], "row", "rank", "rid").iter_rows()
    rows = [row for row, rank, rid in lines if row < event["row"] and (rank, rid) == (event["rank"], event["rid"])]
    return boot.event(rows[-1]) if rows else None


def _failed_release(boot: Boot, event: Event) -> Iterator[Finding]:
    if not (event["rid"] and _before(boot, event, "release_failed")):  # the clean-up after it has lines of its own
        summary = "Releasing the request raised an error and the server went on, with the request half released."
        yield from _stated(boot, event, "failed_release", summary)


def _slot_absent(boot: Boot, event: Event) -> Iterator[Finding]:
    summary = "A request that had just run held no Mamba slot when it was to be cached or released."
    yield from _stated(boot, event, "failed_release", summary, detail="slot_absent", pool="mamba")


def _lock_underflow(boot: Boot, event: Event) -> Iterator[Finding]:
    summary = f"A tree node was unlocked that held no lock. {NO_LOCKS}"
    yield from _stated(boot, event, "lock_underflow", summary, pool=event["pool"] or "kv")


def _reclaim(boot: Boot, event: Event) -> Iterator[Finding]:
    pool, amount = ("kv", event["protected"]) if event["protected"] else ("mamba", event["mamba_cached"])
    if amount and not event["ok"]:
        residue = _before(boot, event, "residue")
        began = residue if residue and residue["protected"] else event
        yield boot.finding(
            "lock_leak",
            began["row"],
            f"The tree was dropped at a cutover with locks still held, and what they held was not returned. {NO_LOCKS}",
            [("locked", None if began is event else began["row"]), ("not reclaimed", event["row"])],
            pool=pool,
            amount=amount,
        )


def _residue(boot: Boot, event: Event) -> Iterator[Finding]:
    if event["name"] == "ORPHANED" and event["protected"]:
        summary = f"This build drops the tree at a cutover without returning what is locked. {NO_LOCKS}"
        yield from _stated(boot, event, "lock_leak", summary, pool="kv", amount=event["protected"])


def _rebind_refused(boot: Boot, event: Event) -> Iterator[Finding]:
    summary = f"At a cutover, {event['count']} of {event['total']} request rows had not been released."
    yield from _stated(
        boot, event, "leak", summary, pool="req", amount=event["count"], slots=tuple(event["slots"] or ())
    )


def _notice(boot: Boot, event: Event) -> Iterator[Finding]:
    if event["name"] in NOTICES:
        kind, pool = NOTICES[event["name"]]
        summary = "The server's own check reports it, without an owner; `kvforensics record` would name one."
        unsure = {"certainty": SUSPECTED, "blind_spot": NO_FIGURES} if (kind, pool) == ("leak", "kv") else {}
        yield from _stated(boot, event, kind, summary, pool=pool, amount=event["count"], **unsure)


def _against(boot: Boot, event: Event, stage: int) -> dict[str, Any]:
    """A follower's complaint sets it against the stage that made the decision, and does not say which is wrong."""
    if not event["rank"]:
        return {}
    other = next((r for r in boot.group_of(event["rank"]).ranks if axes(r).get("PP") == stage), event["rank"])
    pair = in_order([other, event["rank"]])
    return {"ranks": pair, "groups": camps({rank: rank for rank in pair}) if len(pair) > 1 else None}


def _prefix_short(boot: Boot, event: Event) -> Iterator[Finding]:
    told, local = event["prefix"], event["local"]
    if local is not None and local >= told:
        return
    began = _before(boot, event, "under_coverage") or event
    holds = "could not find the request" if local is None else f"holds {local}, {counted(told - local, 'token')} short"
    yield boot.finding(
        "divergence",
        began["row"],
        f"The first stage decided on a prefix of {told} tokens; {event['rank'] or 'a follower'} {holds}.",
        [("waits", None if began is event else began["row"]), ("short", event["row"])],
        detail="prefix",
        certainty=SUSPECTED if local is None else PROVEN,
        blind_spot="The request may only have reached this stage late." if local is None else None,
        rids=_rids(event),
        amount=None if local is None else told - local,
        **_against(boot, event, 0),
    )


def _stop(boot: Boot, event: Event) -> Iterator[Finding]:
    sizes = f": {counted(event['tokens'], 'row')} arrived for a batch of {event['width']}" if event["tokens"] else ""
    summary = f"A stage refused a batch that differs from its upstream's{sizes}."
    facts = _against(boot, event, axes(event["rank"] or "").get("PP", 0) - 1) | {"owner_certainty": None}
    yield from _stated(boot, event, "divergence", summary, detail=STOPS.get(event["name"], "width"), **facts)


def _error(boot: Boot, event: Event) -> Iterator[Finding]:
    if "is invalid for input of size" in event["text"] and axes(event["rank"] or "").get("PP"):
        summary = (
            "A later stage got an input of another shape than its batch, as when the stages run different batches."
        )
        doubt = "No line shows the two batches; `kvforensics record` would."
        yield from _stated(boot, event, "divergence", summary, detail="width", certainty=SUSPECTED, blind_spot=doubt)


ALARMS: dict[str, Callable[[Boot, Event], Iterator[Finding]]] = {
    "release_failed": _failed_release,
    "slot_absent": _slot_absent,
    "lock_underflow": _lock_underflow,
    "reclaim": _reclaim,
    "residue": _residue,
    "rebind_refused": _rebind_refused,
    "leak_notice": _notice,
    "prefix_short": _prefix_short,
}
# These only echo a split, so they are findings only where no line shows the split itself.
ECHOES: dict[str, Callable[[Boot, Event], Iterator[Finding]]] = {"stop": _stop, "error": _error}


def read_alarms(boot: Boot, tally: Tally) -> None:
    for table in (ALARMS, ECHOES):
        for kind, alarm in table.items():
            found: list[Finding] = []
            for event in boot.of(kind):
                explained = any(f.kind == "divergence" and f.certainty == PROVEN for f in (*tally.findings, *found))
                if len(found) < MAX_OF_A_KIND and not (table is ECHOES and explained):
                    found += alarm(boot, event)
            tally.findings += found
            if len(found) >= MAX_OF_A_KIND:
                tally.blind_spots.append(f"Only the first {MAX_OF_A_KIND} faults in {kind} lines are listed.")
