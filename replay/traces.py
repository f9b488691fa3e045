"""Findings from recorded traces: each rank's own faults, then the ranks against each other."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.admission import new_pages
from kvforensics.replay.calls import COUNTERS
from kvforensics.replay.comparison import Comparison
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.holdings import Fault
from kvforensics.replay.ledger import Ledger
from kvforensics.replay.names import ID_NOUNS, UNITS, axes, camps, counted, in_order, spell_ids, spell_ranks
from kvforensics.replay.splits import members
from kvforensics.replay.timeline import Boot, Event, Group, Tally

GAP = "The trace has gaps, and the missing events may explain it."
POOL_OF = dict(zip(COUNTERS, ("kv", "kv", "kv", "mamba", "mamba", "req"), strict=True))
MOVES = ("trace_draw", "trace_free", "trace_evict", "trace_insert", "trace_lock", "trace_unlock")
STORIES = {
    ("leak", "drawn"): "{rid} drew {what} at {site} and ended without releasing or caching it.",
    ("leak", "node evicted"): "A node was evicted at {site} and its {what} was not released.",
    ("lock_leak", "locked"): "{rid} locked a tree node at {site} and ended without unlocking it, so {size} can never "
    "be evicted. SGLang's idle check counts locked tokens as accounted for.",
    ("lock_underflow", "unlocked"): "{rid} unlocked a tree node at {site} that it had not locked.",
    ("double_free", "again"): "{rid} released {what} a second time, at {site}.",
    ("aliasing", "drawn again"): "The allocator handed out {what} at {site} while it still had an owner.",
    ("aliasing", "freed"): "{rid} freed {what} at {site} while the tree holds it.",
    ("aliasing", "evicted"): "The tree evicted {what} at {site} while it was locked.",
}


def trace_rows(boot: Boot) -> dict[str, pl.Series]:
    kinds = [kind for kind in boot.kinds if kind.startswith("trace_")]
    return {rank: part["row"] for rank, part in boot.by_rank(kinds).items()}


def check_traces(boot: Boot, failed: list[Failure], tally: Tally) -> None:
    whole = set()
    tally.operations += boot.count(*MOVES)
    rows_of = trace_rows(boot)
    for rank, rows in rows_of.items():
        ledger = Ledger().read(boot.events, rows)
        if ledger.unlisted:
            tally.blind_spots.append(
                f"{counted(ledger.unlisted, 'later fault')} of a listed kind on {rank} went unlisted."
            )
        # An unsupported cache makes moves that the recorder does not see, so nothing absent from it means anything.
        unseen = any(event["rank"] == rank for event in boot.of("trace_gap"))
        tally.findings += [_finding(boot, ledger, fault) for fault in ledger.faults if fault.sure or not unseen]
        tally.findings += _unexplained(boot, ledger, tally)
        whole |= {rank} if ledger.whole else set()
    tally.findings += _over_admissions(boot)
    compared = [group for group in boot.groups if len(group.ranks) > 1]
    batches = boot.by_rank(["trace_batch"] * bool(compared), "time", "n", "name", "value", *COUNTERS)
    for group in compared:
        if len(lines := group.only(batches)) > 1:
            _compare(group, lines, failed, tally)
    tally.blind_spots += _blind_spots(boot, rows_of, whole)


def _blind_spots(boot: Boot, rows_of: dict[str, pl.Series], whole: set[str]) -> Iterator[str]:
    reasons: dict[str, list[str]] = {}
    ends = {event["rank"]: event["value"] for event in boot.of("trace_end")}
    gaps = boot.of("trace_gap")
    for event in gaps:
        reasons.setdefault(f"is incomplete: {event['value']}", []).append(event["rank"])
    for rank in rows_of:
        if rank not in whole and not any(event["rank"] == rank for event in gaps):
            reasons.setdefault("lacks its start or some events, so it was not checked by counters", []).append(rank)
        if rank not in ends:
            reasons.setdefault("has no closing line: the rank was killed, or the file is cut", []).append(rank)
        elif ends[rank] != "exit":
            reasons.setdefault(f"stops early: {ends[rank]}", []).append(rank)
    if untraced := [rank for rank in boot.ranks if rank not in rows_of]:
        reasons["is missing"] = untraced
    yield from (f"The trace of {spell_ranks(ranks)} {why}." for why, ranks in reasons.items())


def _finding(boot: Boot, ledger: Ledger, fault: Fault) -> Finding:
    role, row = fault.cited[0]
    event = boot.event(row)
    rids = tuple(dict.fromkeys(rid for rid in fault.rids if rid))
    amount = len(fault.ids) * (ledger.page_size if fault.pool == "kv" else 1)
    summary = STORIES[fault.kind, role].format(
        rid=f"Request {rids[0]}" if rids else "A caller with no request",
        what=f"{ID_NOUNS[fault.pool]}{'s' * (len(fault.ids) > 1)} {spell_ids(fault.ids)}",
        site=event["site"] or "an unknown line",
        size=counted(amount, UNITS[fault.pool]),
    )
    return boot.finding(
        fault.kind,
        row,
        summary + (f" Request {rids[-1]} had drawn it in between." if fault.detail and rids else ""),
        sorted(fault.cited, key=lambda pair: pair[1]),
        anchors={event["rank"]: fault.row},
        step_row=fault.began,
        detail=fault.detail,
        certainty=PROVEN if fault.sure else SUSPECTED,
        owner_certainty=(PROVEN if fault.sure else SUSPECTED) if rids else None,
        blind_spot=None if fault.sure else GAP,
        pool=fault.pool,
        slots=tuple(sorted(fault.ids)),
        rids=rids,
        amount=None if fault.kind == "lock_underflow" else amount,
        site=event["site"],
    )


def _unexplained(boot: Boot, ledger: Ledger, tally: Tally) -> Iterator[Finding]:
    """The server's counters left the ledger's. If their sum moved too, something was lost or doubled unseen."""
    if ledger.tangled:
        event = boot.event(ledger.tangled)
        tally.blind_spots.append(
            f"From {event['file']}:{event['line']} the tree of {event['rank']} holds a page twice, so later calls "
            "cannot be placed; its ledger ends there."
        )
    if ledger.mismatch is None:
        return
    row, off = ledger.mismatch
    tally.unexplained = True
    event = boot.event(row)
    figures = ", ".join(f"{name} is {theirs} and not {ours}" for name, (ours, theirs) in off.items())
    tally.blind_spots.append(
        f"The trace of {event['rank']} stops explaining the server's counters at {event['file']}:{event['line']} "
        f"({figures}); its ledger ends there."
    )
    for pool in ("kv", "mamba", "req") if not ledger.faults else ():
        if gained := sum(theirs - ours for name, (ours, theirs) in off.items() if POOL_OF[name] == pool):
            yield boot.finding(
                "surplus" if gained > 0 else "leak",
                row,
                f"Since the batch before, the {pool} pool {'gained' if gained > 0 else 'lost'} "
                f"{counted(abs(gained), UNITS[pool])} with no recorded call: {figures}.",
                [("counters", row)],
                certainty=SUSPECTED,
                blind_spot="A release that was never called leaves no event, and nor does a call with no hook.",
                pool=pool,
                amount=abs(gained),
            )


def _over_admissions(boot: Boot) -> Iterator[Finding]:
    """A batch's counters are taken after its prefixes were locked, so revived prefixes are already out of them."""
    page = boot.settings["page_size"] or 1
    for refusal in {event["rank"]: event for event in boot.of("trace_refused") if event["pool"] == "kv"}.values():
        lines = boot.select(["trace_batch"], "row", "rank").filter(rank=refusal["rank"])
        before, after = (
            lines["row"].filter(side) for side in (lines["row"] < refusal["row"], lines["row"] > refusal["row"])
        )
        if not len(before) or len(after):  # the caller coped
            continue
        batch = boot.event(before[-1])
        need = max(refusal["count"], sum(new_pages(m.start or 0, m.rows or 0, page) for m in members(batch)))
        room = (batch["available"] + batch["evictable"]) // page
        if need > room:
            yield boot.finding(
                "over_admission",
                batch["row"],
                f"The batch needs {counted(need, 'page')} of {page}; {room} were free or evictable once its cached "
                f"prefixes were locked ({counted(batch['protected'], 'token')} are protected).",
                [("admitted", batch["row"]), ("refused", refusal["row"])],
                pool="kv",
                amount=(need - room) * page,
                rids=tuple(m.rid for m in members(batch)),
                site=refusal["site"],
            )


def _compare(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> None:
    """By batch and by each pool's counters, since healthy ranks interleave the pools' calls differently."""
    boot = group.boot
    sizes = {(event["pool"], event["total"]) for event in boot.of("trace_pool") if event["rank"] in group.ranks}
    understood = len(sizes) == len({pool for pool, _ in sizes}) and not boot.has("trace_gap")
    state = build.digest(*COUNTERS) if understood else build.NOTHING
    tracks = build.tracks(lines, pl.col("n"), build.digest("name", "value"), state)
    comparison = Comparison(group, tracks, failed)
    result = comparison.run(tally)
    if not result.split:
        stopped = {event["rank"] for event in boot.of("trace_end")}
        found = None if stopped & set(lines) else comparison.missing(tuple(lines))
        tally.findings += [found] if found else []
        return
    now = {rank: boot.event(row) for rank, row in comparison.rows(result.split).items()}
    pools = [POOL_OF[name] for name in COUNTERS if understood and len({event[name] for event in now.values()}) > 1]
    if pools:
        since = {rank: tracks[rank].rows[i - 1] if i else -1 for rank, i in result.split.items()}
        tally.findings.append(_ledger_split(boot, pools[0], since, now))
    if len({(event["name"], event["value"]) for event in now.values()}) > 1:
        tally.findings.append(comparison.split(result))


def _ledger_split(boot: Boot, pool: str, since: dict[str, int], now: dict[str, Event]) -> Finding:
    """The counters agreed one batch earlier, so the calls in between hold the difference."""
    calls: dict[str, list[tuple[tuple[object, ...], Event]]] = {}
    for rank, batch in now.items():
        between = boot.events.slice(since[rank] + 1, batch["row"] - since[rank]).filter(
            pl.col("kind").is_in(MOVES), rank=rank
        )
        own = (e for e in between.to_dicts() if (e["pool"] or "kv") == pool or (pool == "mamba" and e["state"]))
        calls[rank] = [((e["kind"], e["rid"], len(e["slots"] or ())), e) for e in own]
    shared = Counter(key for key, _ in next(iter(calls.values())))
    for own_calls in calls.values():
        shared &= Counter(key for key, _ in own_calls)
    odd: dict[str, Event] = {}
    for rank, own_calls in calls.items():
        left = shared.copy()
        for key, event in own_calls:
            left[key] -= 1
            if left[key] < 0:
                odd.setdefault(rank, event)
    # An eviction starts a difference; the draws and locks that differ after it follow from it.
    evicting = {rank: event for rank, event in odd.items() if event["kind"] == "trace_evict"}
    odd = evicting or odd
    names = [name for name in COUNTERS if POOL_OF[name] == pool]
    figures = {rank: ", ".join(f"{name}={event[name]}" for name in names) for rank, event in now.items()}
    groups = camps(figures)
    first = odd[in_order(odd)[0]] if odd else now[groups[0][0]]
    doers = in_order(rank for rank, event in odd.items() if event["kind"] == first["kind"])
    deed = f" {spell_ranks(doers)} made a call ({first['kind'][6:]}, at {first['site']}) that the others did not."
    rows = {rank: event["row"] for rank, event in now.items()}
    found = boot.finding(
        "divergence",
        first["row"],
        f"The ranks' {pool} pools differ before batch {next(iter(now.values()))['n']}."
        + (deed if odd else "")
        + "".join(f" {spell_ranks(camp)}: {figures[camp[0]]}." for camp in groups),
        [*(("only here", odd[rank]["row"]) for rank in doers), *(("counters", row) for row in rows.values())],
        anchors=rows,
        detail="ledger",
        ranks=doers if evicting else in_order(now),
        groups=groups,
        pool=pool,
        slots=tuple(sorted(first["slots"] or ())),
        rids=(first["rid"],) if first["rid"] else (),
        site=first["site"],
    )
    if pool == "mamba" and len({axes(rank).get("PP") for rank in now}) > 1 and boot.has("extent"):
        return replace(found, certainty=SUSPECTED, blind_spot="The fork's stages keep different states in their trees.")
    return found
