"""The usage figures of batch lines, which show a fault long before the idle check does."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.align import best_offset
from kvforensics.replay.findings import SUSPECTED, TOO_MANY, Finding
from kvforensics.replay.names import axes, camps, counted, in_order, spell_duration
from kvforensics.replay.timeline import Boot, Group, Tally, seconds

FIGURES = {"kv": ("tokens", "usage"), "swa": ("swa_usage",), "mamba": ("mamba_used", "mamba_usage")}
# kind -> the fields that identify its batch
IDENTITY = {"decode": ("running",), "prefill": ("bs", "width", "prefix")}
STEADY = 5  # decode lines with one and the same difference


def check_usage(boot: Boot, tally: Tally) -> None:
    if not boot.has("prefill", "decode") or boot.has("kvcached"):
        return
    for pool in FIGURES:
        _negative(boot, pool, tally)
    for group in boot.groups:
        if group.stages > 1 and not boot.lossy and not boot.traced:
            _date_by_parting(group, tally)
            if not tally.findings:
                tally.findings += islice(chain(_using_apart(group), _decoding_apart(group)), 1)


def _undated(boot: Boot, finding: Finding) -> bool:
    """Whether a finding stands at the server's own report, for want of an earlier line."""
    return boot.events["kind"][finding.row] == "ledger" and not finding.slots


def _dated(boot: Boot, finding: Finding, row: int, why: str, cited: list[tuple[str, int]]) -> Finding:
    event = boot.event(row)
    earlier = spell_duration(seconds(event["time"], finding.time))
    return replace(
        finding,
        summary=f"{finding.summary} It first shows {earlier} before the server's report, {why}.",
        evidence=(*(boot.cite(role, at) for role, at in cited), *finding.evidence),
        **{key: event[key] for key in ("file", "line", "time", "step", "row")},
        batch=event["forward"],
    )


def _negative(boot: Boot, pool: str, tally: Tally) -> None:
    lines = boot.select(IDENTITY, "rank", "row", *FIGURES[pool])
    negative = lines.filter(pl.any_horizontal(pl.col(FIGURES[pool]) < 0)).unique(
        "rank", keep="first", maintain_order=True
    )
    for rank, row, figure, *_ in negative.drop_nulls("rank").iter_rows():
        # Only one rank of a stage prints usage, and after a flip only one of the group.
        flipped = boot.event(row)["name"] == "tp"
        peers = {r for r in boot.group_of(rank).ranks if flipped or axes(r).get("PP") == axes(rank).get("PP")}
        explained = False
        for i, found in enumerate(tally.findings):
            if found.kind in TOO_MANY and found.pool == pool and peers & set(found.ranks):
                explained = True
                if _undated(boot, found) and row < found.row:
                    tally.findings[i] = _dated(boot, found, row, "as a negative usage", [("negative", row)])
        if not explained:
            summary = f"Usage of the {pool} pool is negative: free and cached add up to more than the pool."
            amount = -figure if isinstance(figure, int) else None
            tally.findings.append(boot.finding("surplus", row, summary, [("negative", row)], pool=pool, amount=amount))


def _date_by_parting(group: Group, tally: Tally) -> None:
    """Stages run the same batches, so their usage stays equal until one loses or gains something."""
    boot = group.boot
    reported = [
        f for f in tally.findings if f.ranks and f.ranks[0] in group.ranks and f.pool in FIGURES and _undated(boot, f)
    ]
    for finding in reported:
        assert finding.pool
        partings = [
            p for kind in IDENTITY if (p := _parts(group, kind, finding.pool, axes(finding.ranks[0]).get("PP")))
        ]
        if partings and (first := min(partings))[0] < finding.row:
            cited = [("parts", first[0]), ("peer", first[1])]
            dated = _dated(boot, finding, first[0], "where this stage's usage parts from its peers' for good", cited)
            tally.findings[tally.findings.index(finding)] = dated


def _apart(boot: Boot, cited: list[tuple[str, int]], summary: str, doubt: str, **facts: Any) -> Finding:
    """A suspected divergence of the cited lines' ranks, from the first of them."""
    rows = {boot.events["rank"][row]: row for _, row in cited}
    facts |= {"anchors": rows, "ranks": in_order(rows), "certainty": SUSPECTED, "blind_spot": doubt}
    return boot.finding("divergence", cited[0][1], summary, cited, **facts)


def _using_apart(group: Group) -> Iterator[Finding]:
    """With equal pools and no host cache, a steady difference in usage has no healthy cause."""
    boot = group.boot
    sizes = {event["total"] for event in boot.of("pool_size") if event["name"] == "final"}
    if boot.settings["host_cache"] is not False or len(sizes) != 1 or boot.has("extent"):
        return
    for stage in sorted({axes(rank).get("PP", 0) for rank in group.ranks}):
        if (parting := _parts(group, "decode", "kv", stage)) and parting[2] >= STEADY:
            own, peer = map(boot.event, parting[:2])
            amount = abs(own["tokens"] - peer["tokens"])
            summary = f"From here on the stages' usage differs by {counted(amount, 'token')} on the same batches."
            doubt = "No idle check followed to say which stage is off; `kvforensics record` would."
            groups = camps({event["rank"]: event["row"] for event in (own, peer)})
            cited = [("parts", own["row"]), ("peer", peer["row"])]
            yield _apart(boot, cited, summary, doubt, detail="ledger", groups=groups, pool="kv", amount=amount)


def _decoding_apart(group: Group) -> Iterator[Finding]:
    """Stages print their Nth decode line at the same batch, so it has the same number of requests."""
    boot = group.boot
    lines = group.only(boot.by_rank(["decode"], "running"))
    stages = {axes(rank).get("PP"): rank for rank in reversed(lines)}
    if len(stages) < 2 or boot.has("extent", "admit", "cutover") or not boot.from_start.issuperset(lines):
        return
    length = min(lines[rank].height for rank in stages.values())
    sizes = pl.DataFrame({rank: lines[rank]["running"].head(length) for rank in in_order(stages.values())})
    apart = (sizes.max_horizontal() != sizes.min_horizontal()).arg_true()
    if len(apart) >= STEADY:
        running = sizes.row(apart[0], named=True)
        cited = sorted(("parts", lines[rank]["row"][apart[0]]) for rank in running)
        summary = f"From here on the stages decode different numbers of requests, in {counted(len(apart), 'line')}."
        doubt = "Decode lines have no counter, so a lost line looks the same; `kvforensics record` has one."
        yield _apart(boot, cited, summary, doubt, detail="rid", groups=camps(running))


def _parts(group: Group, kind: str, pool: str, stage: int | None) -> tuple[int, int, int] | None:
    """The rows, on a stage and a peer, from which it differs from all peers, and for how many lines by one amount."""
    lines = group.only(group.boot.by_rank([kind], "time", "name", *IDENTITY[kind], *FIGURES[pool]))
    lines = {rank: part.filter(pl.col("name").ne_missing("tp")) for rank, part in lines.items()}
    own = next((rank for rank in lines if axes(rank).get("PP") == stage), None)
    found = []
    for peer in lines:
        if own is None or axes(peer).get("PP") == stage:
            continue
        a, b = _side_by_side(lines[own], lines[peer], kind, pool, group.boot.from_start.issuperset((own, peer)))
        figure = next((name for name in FIGURES[pool] if a[name].null_count() < a.height), None)
        if figure is None:
            continue
        gaps = (a[figure] - b[figure]).fill_null(0)
        # Rounding hides a small difference now and then; exact counts must differ to the end.
        exact, equal, differing = gaps.dtype.is_integer(), (gaps == 0).arg_true(), (gaps != 0).arg_true()
        if not len(differing) or (exact and not gaps[-1]):
            return None
        first = equal[-1] + 1 if exact and len(equal) else differing[0]
        steady = len(gaps) - first if exact and gaps.slice(first).n_unique() == 1 else 0
        found.append((a["row"][first], b["row"][first], steady))
    return max(found, default=None)


def _side_by_side(
    a: pl.DataFrame, b: pl.DataFrame, kind: str, pool: str, from_start: bool
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Two stages' lines, cut to the stretch in which they describe the same batches."""
    if not from_start:
        content = build.digest(*IDENTITY[kind], *FIGURES[pool])
        offset, run = best_offset(*(part.select(content).to_series().to_list() for part in (a, b)))
        a, b = a.slice(max(-offset, 0), None if run >= 3 else 0), b.slice(max(offset, 0))
    pairs = zip(a.select(IDENTITY[kind]).iter_rows(), b.select(IDENTITY[kind]).iter_rows(), strict=False)
    length = next((i for i, (x, y) in enumerate(pairs) if x != y), min(a.height, b.height))
    return a.head(length), b.head(length)
