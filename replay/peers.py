"""Lines that every rank of a group must print: retractions, cutovers, dumps and users' own probes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from datetime import datetime
from itertools import takewhile
from typing import Any

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.align import Track
from kvforensics.replay.comparison import LAG_BLIND_SPOT, Comparison, line_up
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import PROVEN, SUSPECTED, Finding
from kvforensics.replay.names import axes, camps, in_order, is_unique, spell_ranks
from kvforensics.replay.timeline import Boot, Event, Group, Tally, seconds

TERMS = ("available", "evictable", "protected", "session_held", "uncached", "bs")
# kind -> the divergence's detail, and what its line says a rank did
EVERY_RANK = {"retract": ("retraction", "retracted"), "readmit_prefetch": ("rid", "re-queued")}


def compare_peers(boot: Boot, failed: list[Failure], tally: Tally) -> None:
    for group in boot.groups:
        if len(group.ranks) > 1:
            for kind in EVERY_RANK:
                tally.findings += _one_sided(group, kind, failed, tally)
            _stock_retractions(group, failed, tally)
            for check in (_residents, _dumps, _pool_sizes, _busy_checks):
                tally.findings += check(group, tally)


def compare_statements(boot: Boot, tally: Tally) -> None:
    """Lines that say what must agree, of which a trace knows nothing."""
    for group in boot.groups:
        if len(group.ranks) > 1:
            tally.findings += _consensus(group, tally) + _probes(group, tally)


def slack(group: Group) -> int:
    """By how many steps the same event may sit apart on healthy ranks."""
    return (group.stages if group.stages > 1 else 0) + 1 + group.drift


def unmatched(group: Group, events: list[Event], cut: int) -> Iterator[tuple[list[Event], list[str]]]:
    """Each event that not all ranks printed: its lines, and the ranks that lack it although their log had begun."""
    boot, clock, apart = group.boot, group.clock, slack(group)
    by_rid: dict[str, list[list[Event]]] = defaultdict(list)
    for event in events:
        if event[clock] is None and event["rank"] not in boot.from_start:
            continue  # its step lies before the cut
        here = event[clock] or 0
        alike = by_rid[event["rid"]]
        free = (twins for twins in alike[-64:] if all(twin["rank"] != event["rank"] for twin in twins))
        twins = next((t for t in free if abs((t[0][clock] or 0) - here) <= apart), None)
        if twins is None:
            alike.append(twins := [])
        twins.append(event)
    for rid, alike in by_rid.items():
        ever = {event["rank"] for twins in alike for event in twins}
        for twins in alike:
            if len(twins) == len(group.ranks) or (len(alike) > 1 and is_unique(rid, cut) and _even(alike, ever)):
                continue
            here, have = twins[0][clock], {event["rank"] for event in twins}
            lacking = [rank for rank in group.ranks if rank not in have and _had_begun(group, rank, here)]
            # After a cut, a rank's repeated lines may have been paired one too early.
            near = {e["rank"] for other in alike for e in other if abs((e[clock] or 0) - (here or 0)) <= apart}
            lacking = [rank for rank in lacking if rank in boot.from_start or rank not in near]
            if lacking and not boot.lossy and not boot.elisions:
                yield twins, lacking


def _had_begun(group: Group, rank: str, position: int | None) -> bool:
    first = group.reach(rank)[0]
    return rank in group.boot.from_start or (
        position is not None and first is not None and first < position - slack(group)
    )


def _even(alike: list[list[Event]], ranks: set[str]) -> bool:
    """Whether these ranks printed a request's line equally often, only at different steps."""
    return len({sum(event["rank"] == rank for twins in alike for event in twins) for rank in ranks}) == 1 < len(ranks)


def _of(group: Group, *kinds: str) -> list[Event]:
    return [event for event in group.boot.of(*kinds) if event["rank"] in group.ranks]


def _one_sided(group: Group, kind: str, failed: list[Failure], tally: Tally) -> list[Finding]:
    boot, events = group.boot, _of(group, kind)
    if kind == "readmit_prefetch":  # only the set of requests must agree
        events = list({(e["rank"], e["rid"], e[group.clock]): e for e in reversed(events)}.values())[::-1]
    detail, verb = EVERY_RANK[kind]
    for twins, lacking in sorted(unmatched(group, events, 8), key=lambda pair: pair[0][0][group.clock] or 0):
        first = twins[0]
        if kind != "retract" and is_unique(first["rid"], 8):
            lacking = [rank for rank in lacking if not _prints(events, rank, first["rid"])]
        here = first[group.clock] or 0
        went_on = [rank for rank in lacking if (group.reach(rank)[1] or 0) > here + slack(group)]
        ends = [failure.time for failure in failed[:1]]
        waited = [
            r for r in lacking if min(seconds(first["time"], t) for t in (boot.watched_until(r), *ends)) >= group.lag
        ]
        if behind := in_order(went_on + waited):
            have = {event["rank"]: event["row"] for event in twins}
            tally.compared += 1
            found = boot.finding(
                "divergence",
                first["row"],
                f"{spell_ranks(list(have))} {verb} request {first['rid']}, and {spell_ranks(behind)} did not.",
                [(verb, row) for row in have.values()],
                anchors=have | {rank: row_at(group, rank, here + 1) for rank in behind},
                detail=detail,
                certainty=PROVEN if went_on else SUSPECTED,
                blind_spot=None if went_on else LAG_BLIND_SPOT,
                ranks=in_order([*have, *behind]),
                groups=camps({rank: rank in have for rank in (*have, *behind)}),
                rids=(first["rid"],),
            )
            return [found]
    return []


def _prints(events: list[Event], rank: str, rid: str) -> bool:
    return any(event["rank"] == rank and event["rid"] == rid for event in events)


def row_at(group: Group, rank: str, position: int) -> int:
    """A rank's first row at or past a position, or else its last row."""
    events = group.boot.events
    rows = events["row"].filter((events["rank"] == rank) & (events[group.clock] >= position))
    return int(rows[0]) if len(rows) else group.boot.spans[rank].last


def _disagreement(
    group: Group, tally: Tally, events: Iterable[Event], value: Callable[[Event], Hashable], what: str, **facts: Any
) -> list[Finding]:
    """One line for each rank, which must all give the same value."""
    by_rank: Mapping[str, Event] = {event["rank"]: event for event in events}
    if len(by_rank) < 2:
        return []
    groups = camps({rank: value(event) for rank, event in by_rank.items()})
    tally.compared += 1
    tally.agreed += len(groups) == 1
    if len(groups) == 1:
        return []
    rows = {rank: by_rank[rank]["row"] for rank in in_order(by_rank)}
    sides = "; ".join(f"{spell_ranks(camp)}: {value(by_rank[camp[0]])}" for camp in groups)
    rids = tuple({event["rid"]: None for event in by_rank.values() if event["rid"]})
    return [
        group.boot.finding(
            "divergence",
            min(rows.values()),
            f"The ranks differ in {what}. {sides}.",
            [("printed", row) for row in rows.values()],
            anchors=rows,
            ranks=tuple(rows),
            groups=groups,
            rids=rids,
            **facts,
        )
    ]


def _residents(group: Group, tally: Tally) -> list[Finding]:
    """A cutover is collective, so the lines of one are those of one direction, step and minute."""
    cutovers: list[list[Event]] = []
    for event in sorted(_of(group, "residents"), key=lambda event: event["time"] or datetime.min):
        # A rank's line belongs to a later cutover than its line before, even if an earlier one was cut off.
        ahead = takewhile(lambda lines: all(e["rank"] != event["rank"] for e in lines), reversed(cutovers[-4:]))  # noqa: B023
        homes = [lines for lines in ahead if _same_cutover(group, lines[0], event)]
        home = homes[-1] if homes else None
        if home is None:
            cutovers.append(home := [])
        home.append(event)
    what = "the requests that they released at a cutover"
    found = (_disagreement(group, tally, lines, lambda e: e["count"], what, detail="residents") for lines in cutovers)
    return next(filter(None, found), [])


def _same_cutover(group: Group, a: Event, b: Event) -> bool:
    if a["name"] != b["name"] or seconds(a["time"], b["time"]) >= group.lag:
        return False
    if group.boot.from_start.issuperset((a["rank"], b["rank"])):
        return True
    return None not in (a["step"], b["step"]) and bool(a["step"] == b["step"])


def _dumps(group: Group, tally: Tally) -> list[Finding]:
    """A dump need not balance, but the TP ranks of one stage hold the same pools."""
    dumps: dict[tuple[int | None, str], list[Event]] = defaultdict(list)
    for event in _of(group, "ledger") if group.boot.has("watchdog", "dump") else ():
        if event["site"] == "dump":
            dumps[axes(event["rank"]).get("PP"), event["pool"]].append(event)
    found = []
    for (_, pool), rows in dumps.items():
        found += _disagreement(
            group,
            tally,
            (event for event in rows if seconds(event["time"], rows[-1]["time"]) < group.lag),
            lambda event: ", ".join(f"{t}={event[t]}" for t in TERMS if len({e[t] for e in rows}) > 1),  # noqa: B023
            f"their watchdog dumps of the {pool} pool",
            detail="ledger",
            pool=pool,
            certainty=SUSPECTED,
            blind_spot="A dump does not say how far into its step a rank got; `kvforensics record` would.",
        )
    return found


def _busy_checks(group: Group, tally: Tally) -> list[Finding]:
    """The opt-in check prints the KV pool at every step on every rank, and TP ranks hold the same."""
    boot, terms = group.boot, TERMS[:-1]
    stages: dict[int | None, dict[str, Track]] = defaultdict(dict)
    lines = group.only(boot.by_rank(["ledger"], "time", "site", "pool", *terms))
    busy = (pl.col("site") == "probe") & (pl.col("pool") == "kv")
    for rank, track in build.ordered(lines, *terms, where=busy).items():
        if track.keys and not (boot.lossy or boot.has("kvcached")):
            stages[axes(rank).get("PP")][rank] = track
    for tracks in (tracks for tracks in stages.values() if len(tracks) > 1 and line_up(boot, tracks)):
        comparison = Comparison(group, tracks, [])
        if split := comparison.run(tally).split:
            doubt = None if boot.from_start.issuperset(tracks) else "The lines have no counter, and the log is cut."
            return _disagreement(
                group,
                Tally(),
                map(boot.event, comparison.rows(split).values()),
                lambda event: ", ".join(f"{term}={event[term]}" for term in terms if event[term] is not None),
                "their busy checks of the kv pool",
                detail="ledger",
                pool="kv",
                certainty=SUSPECTED if doubt else PROVEN,
                blind_spot=doubt,
            )
    return []


def _consensus(group: Group, tally: Tally) -> list[Finding]:
    stages: dict[int | None, list[Event]] = defaultdict(list)
    for event in _of(group, "consensus"):
        stages[axes(event["rank"]).get("PP")].append(event)
    what = "the calls that SGLang's consensus checker compares"
    for events in stages.values():
        entries = {e["rank"]: e["text"].partition("events = [")[2].rstrip("]").split("', '") for e in events}
        columns = enumerate(zip(*entries.values(), strict=False))
        at = next((i for i, column in columns if len(set(column)) > 1), None)

        def entry(event: Event) -> str:
            own = entries[event["rank"]]  # noqa: B023
            return f"hash {event['key'][:12]}" if at is None else own[at].strip("'")[:200]  # noqa: B023

        if found := _disagreement(group, tally, events, entry, what, detail="ledger"):
            return found
    lone = [event for events in stages.values() for event in events]
    summary = "SGLang's consensus checker found a divergence; the log lacks the other ranks' lists."
    return [
        group.boot.finding("divergence", e["row"], summary, [("printed", e["row"])], detail="ledger") for e in lone[:1]
    ]


def _pool_sizes(group: Group, tally: Tally) -> list[Finding]:
    """Stages may size their pools apart, and so may the fork's TP ranks. Equal sizes are no step compared."""
    if group.stages > 1 or group.boot.has("extent", "station"):
        return []
    sizes = (event for event in _of(group, "pool_size") if event["name"] == "final")
    doubt = "Unequal pools lead to different batches only once one of them fills."
    facts = {"detail": "ledger", "pool": "kv", "certainty": SUSPECTED, "blind_spot": doubt}
    return _disagreement(group, Tally(), sizes, lambda event: event["total"], "max_total_num_tokens", **facts)


def _probes(group: Group, tally: Tally) -> list[Finding]:
    """Users' formats with `agree_on`. The Nth line with a key on one rank is the Nth on another."""
    boot = group.boot
    if boot.events["key"].null_count() == boot.events.height:
        return []
    columns = ("row", "rank", "kind", "key", "value", "rid")
    lines: dict[tuple[str, str], dict[str, list[Event]]] = defaultdict(lambda: defaultdict(list))
    for event in boot.events.select(columns).drop_nulls(["key", "value"]).iter_rows(named=True):
        if event["rank"] in group.ranks and event["kind"] not in ("malformed", "other"):
            lines[event["kind"], event["key"]][event["rank"]].append(event)
    found: dict[str, list[Finding]] = {}
    for (kind, key), by_rank in lines.items():
        repeats = max(map(len, by_rank.values()))
        if kind in found or (repeats > 1 and not boot.from_start.issuperset(by_rank)):
            continue
        for column in zip(*by_rank.values(), strict=False):
            if differ := _disagreement(group, tally, column, lambda e: e["value"], f"{kind} {key}", detail="ledger"):
                found[kind] = differ
                break
    return [finding for differ in found.values() for finding in differ]


def _stock_retractions(group: Group, failed: list[Failure], tally: Tally) -> None:
    boot = group.boot
    lines = group.only(boot.by_rank(["retraction"], "time", "count"))
    if not lines or boot.has("retract") or boot.lossy:
        return
    if not boot.from_start.issuperset(group.ranks) and len({part.height for part in lines.values()}) > 1:
        return
    comparison = Comparison(group, build.ordered(lines, "count"), failed, "retraction")
    result = comparison.run(tally)
    if not result.split:
        found = comparison.missing(group.ranks, "retraction")
        tally.findings += [found] if found else []
    elif boot.from_start.issuperset(group.ranks):
        events = map(boot.event, comparison.rows(result.split).values())
        what = "how many requests they retracted"
        tally.findings += _disagreement(group, Tally(), events, lambda e: e["count"], what, detail="retraction")
    else:
        tally.blind_spots.append("The ranks' retraction lines differ, but have no counter to line a cut log up by.")
