"""Re-applies a boot to engines, rank by rank, and judges the first finding by their own state."""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import torch

from kvforensics.parsers.errors import InputError
from kvforensics.replay.analysis import Case
from kvforensics.replay.calls import COUNTERS
from kvforensics.replay.engine import Audit, Engine
from kvforensics.replay.findings import Evidence, Finding
from kvforensics.replay.names import camps, spell_ids, spell_ranks
from kvforensics.replay.ops import Do, Op
from kvforensics.replay.pools import balances
from kvforensics.replay.script import Script, script, split_batches
from kvforensics.replay.timeline import Boot

FAN = 8  # audits in one pass of the search for the first bad operation
HIDDEN = 4


@dataclass
class RankRun:
    rank: str
    operations: int = 0
    forced: int = 0
    invented: int = 0
    figures: int = 0  # printed by the server and compared
    mismatches: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    corruption: list[str] = field(default_factory=list)
    raised: str | None = None  # by a guard in SGLang's own classes


@dataclass
class Outcome:
    reproduced: bool | None
    confirmed: bool | None
    first_bad: Evidence | None
    shown: list[str]
    ranks: list[RankRun]


@dataclass
class _Observed:
    run: RankRun
    audit: Audit | None = None  # at the finding
    counters: tuple[int, ...] = ()
    bad: tuple[int, int] | None = None  # the audit was clean after this many operations, and not after that many


def reproduce(case: Case, make: Callable[[], Engine], until: Mapping[str, int] | None = None) -> Outcome:
    """`until` gives each rank's last row."""
    boot, finding = case.boot, case.first
    anchors = finding.anchors if finding else {}
    observed, first_bad = {}, None
    for rank in boot.ranks:
        engine = make()
        whole = script(case, rank, engine.layout)
        limit = boot.events.height if until is None else until.get(rank, -1)
        own = Script([op for op in whole.ops if op.row <= limit], whole.steered)
        observed[rank] = seen = _observe(boot, rank, engine, own, min(anchors.get(rank, limit), limit))
        if seen.bad and first_bad is None and (not finding or rank in finding.ranks):
            first_bad = boot.cite("first bad", own.ops[narrow(make, own.ops, *seen.bad)].row)
    runs = [seen.run for seen in observed.values()]
    shown: list[str] = []
    reproduced = None
    if finding and finding.kind == "divergence":
        reached = until is None or all(until.get(rank, -1) >= row for rank, row in anchors.items())
        reproduced, shown = _split(boot, finding, make(), observed, runs) if reached else (False, [])
    elif finding and _is_followed(boot, finding) and any(run.operations for run in runs):
        # A leak's other ranks may have lost the same slot with no line for its draw.
        drew = {cited.rank for cited in finding.evidence if cited.role == "drawn" and finding.kind == "leak"}
        ranks = [rank for rank in finding.ranks if rank in observed and (rank in drew or not drew)]
        shows = [_shows(finding, observed[rank]) for rank in ranks]
        reproduced = all(shows) if shows else None
    compared = any(run.figures for run in runs) and (boot.traced or reproduced is not None)
    return Outcome(reproduced, not any(run.mismatches for run in runs) if compared else None, first_bad, shown, runs)


def _is_followed(boot: Boot, finding: Finding) -> bool:
    """Whether operations lead to a finding. One that a single line only states has none."""
    stated = all(cited.role in ("printed", "reported") for cited in finding.evidence)
    return bool(finding.slots and (finding.rids or boot.traced) and not stated)


def _observe(boot: Boot, rank: str, engine: Engine, own: Script, anchor: int) -> _Observed:
    """Audit at the finding, before each flush and at the end: never once an event."""
    ops = own.ops
    seen = _Observed(RankRun(rank, sum(op.do is not Do.CHECK for op in ops), invented=sum(op.invented for op in ops)))
    at_finding = bisect_right(ops, anchor, key=lambda op: op.row)
    audits = {at_finding, len(ops), *(i for i, op in enumerate(ops) if op.do is Do.RESET)}
    done = clean = 0
    for stop in sorted(audits | {i for i, op in enumerate(ops) if op.do is Do.CHECK}):
        try:
            engine.apply(ops[done:stop])
        except InputError:
            raise
        except Exception as error:
            if engine.backend.name == "torch" or isinstance(error, TypeError | AttributeError | ImportError):
                raise
            seen.run.raised = f"{type(error).__name__}: {error}"
            break
        done = stop
        if stop < len(ops) and ops[stop].do is Do.CHECK:
            _confirm(boot, engine, ops[stop], own.steered, seen.run)
        if stop in audits:
            audit = engine.audit()
            if stop == at_finding:
                seen.audit, seen.counters = (
                    audit,
                    (*(n for pair in audit.accounted.values() for n in pair), engine.tree.sizes()[1]),
                )
            if audit.faults and not seen.bad:
                seen.bad, seen.run.faults = (clean, stop), audit.faults
            clean = stop
            seen.run.corruption += [line for line in engine.corruption() if line not in seen.run.corruption]
    seen.run.forced = engine.forced
    return seen


def narrow(make: Callable[[], Engine], ops: list[Op], clean: int, bad: int) -> int:
    """The index of the operation that broke the invariant, which stays broken until a flush."""
    start = max((i for i, op in enumerate(ops[: clean + 1]) if op.do is Do.RESET), default=0)
    while bad - clean > 1:
        engine, done = make(), start
        for stop in range(clean + (step := -(-(bad - clean) // FAN)), bad, step):
            engine.apply(ops[done:stop])
            done = stop
            if engine.audit().faults:
                bad = stop
                break
            clean = stop
    return bad - 1


def _confirm(boot: Boot, engine: Engine, check: Op, steered: bool, run: RankRun) -> None:
    figures: list[tuple[str, object, object]] = []
    if check.pool == "kv":
        figures += zip(COUNTERS, engine.counters(), check.printed, strict=False)
    elif not steered:
        # The trail hides evictions, so only the sum of free and cached slots can be compared.
        audit = engine.audit(["mamba"])
        for balance in (b for b in balances(boot)[0] if b.event["row"] == check.row):
            figures.append(("free + cached slots", sum(audit.accounted["mamba"]), sum(balance.terms.values())))
            if balance.event["slots"] is not None:
                figures.append(("the leaked set", spell_ids(audit.leaked["mamba"], 64), spell_ids(balance.leaked, 64)))
    for name, ours, theirs in figures:
        run.figures += theirs is not None
        if theirs is not None and ours != theirs and len(run.mismatches) < 4:
            run.mismatches.append(
                f"line {boot.events['line'][check.row]}: {name} is {ours or 'empty'} and the server printed {theirs}"
            )


def _shows(finding: Finding, seen: _Observed) -> bool:
    audit, pool, slots = seen.audit, finding.pool or "kv", set(finding.slots)
    if audit is None:
        return bool(seen.run.raised) and finding.kind in ("double_free", "lock_underflow")
    # Slot ids are rank-local, so a finding on several ranks lists the slots of all.
    signs = {
        "leak": audit.leaked[pool],
        "aliasing": audit.shared[pool],
        # Counting allocators lose the slot or miscount, where the others list it twice.
        "double_free": audit.shared[pool] + audit.leaked[pool] + (list(slots) if audit.miscounted[pool] else []),
        "lock_leak": audit.stuck,
        "lock_underflow": audit.unlocked,
    }
    return not slots.isdisjoint(signs.get(finding.kind, ()))


def _split(
    boot: Boot, finding: Finding, engine: Engine, observed: dict[str, _Observed], runs: list[RankRun]
) -> tuple[bool | None, list[str]]:
    if finding.detail == "ledger" and boot.traced:
        states = {rank: observed[rank].counters for rank in finding.anchors}
        sides = [f"{spell_ranks(camp)} holds {states[camp[0]][1]} pages in its tree" for camp in camps(states)]
        return len(sides) > 1, ["; ".join(sides)]
    tensors = {rank: engine.batch(batch) for rank, batch in split_batches(boot, finding).items()}
    if len(tensors) < 2 or finding.detail == "microbatch":
        return None, []
    widths = {rank: len(tensor) for rank, tensor in tensors.items()}
    printed = [{e["tokens"], e["width"]} for e in boot.of("stop") if e["tokens"] is not None]
    shapes = (e["text"].partition("shape '[")[2].partition(",")[0] for e in boot.of("error") if e["rank"] in widths)
    printed += [{int(rows)} for rows in shapes if rows.isascii() and rows.isdigit()]
    for rows in printed[:1]:
        runs[0].figures += len(rows)
        if not rows <= set(widths.values()):
            runs[0].mismatches.append(f"the server's stop message names {spell_ids(rows)} rows")
    shown = ["index tensors: " + "; ".join(f"{spell_ranks(camp)} [{widths[camp[0]]}]" for camp in camps(widths))]
    for (a, sent), (b, wanted) in combinations(tensors.items(), 2):
        try:
            torch.zeros((len(sent), HIDDEN), device=engine.device).view(len(wanted), HIDDEN)
        except RuntimeError as error:
            return True, [*shown, f"{b} would get {a}'s {len(sent)} rows for its {len(wanted)}: RuntimeError: {error}"]
        if not torch.equal(sent, wanted):
            return True, [*shown, f"{b} would take {a}'s rows for other requests or positions, and nothing would raise"]
    return False, shown
