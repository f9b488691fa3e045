"""Compares the batches of ranks that must agree, by the fork's EXTENT and ADMIT lines where a log has them."""

from bisect import bisect_right

import polars as pl

from kvforensics.replay import tracks as build
from kvforensics.replay.align import RUN, WINDOW, Alignment
from kvforensics.replay.comparison import Comparison, line_up
from kvforensics.replay.crash import Failure
from kvforensics.replay.findings import Finding
from kvforensics.replay.names import axes, counted
from kvforensics.replay.splits import is_one_batch, members
from kvforensics.replay.stages import compare_stages
from kvforensics.replay.timeline import THROTTLE_EVERY, THROTTLE_FROM, Boot, Group, Tally, seconds

VOID_BLIND_SPOT = "A discarded pass can offset a rank's counters, and the log does not rule one out here."


def compare_batches(boot: Boot, failed: list[Failure], tally: Tally) -> None:
    fork = build.batch_lines(boot) if boot.has("extent", "admit") else {}
    stock = boot.by_rank(["prefill"], "time", "name", "bs", "width", "prefix")
    for group in boot.groups:
        if len(group.ranks) < 2:
            continue
        if lines := group.only(fork):
            _fork(group, lines, failed, tally)
        else:
            compare_stages(group, group.only(stock), failed, tally)


def _fork(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> None:
    boot = group.boot
    launching = {rank: part for rank, part in lines.items() if boot.spans[rank].last_forward is not None}
    if voids := [event for event in boot.of("void") if event["rank"] in group.ranks]:
        where = f"{voids[0]['file']}:{voids[0]['line']}"
        tally.blind_spots.append(f"A planned pass was discarded (first at {where}), and left out of the comparison.")
    differing = tally.compared - tally.agreed
    found = _launches(group, launching, failed, tally) if len(launching) > 1 else None
    # ADMIT is missing in a TP group, after a flip, and on a stage that never launched.
    if not found and (len(launching) < len(group.ranks) or boot.has("cutover")):
        found = _plans(group, lines, failed, Tally() if len(launching) > 1 else tally)
    last = max(boot.spans[rank].last_step or 0 for rank in group.ranks)
    if not found and last >= THROTTLE_FROM and group.clock == "step":
        found = _admissions(group, failed)
    tally.findings += [found] if found else []
    if not found and tally.compared - tally.agreed > differing:
        tally.blind_spots.append("One step differs where a discarded pass could explain it; later ones went unchecked.")
    if last >= THROTTLE_FROM:
        first = max(THROTTLE_FROM, min(boot.spans[rank].first_step or last for rank in group.ranks))
        hidden = counted(last - first - (last // THROTTLE_EVERY - first // THROTTLE_EVERY), "prefill batch")
        left = "were compared by ADMIT alone, which has no prefixes" if len(launching) > 1 else "went unchecked"
        tally.blind_spots.append(f"EXTENT prints 1 batch in 64 after n=400: at least {hidden} {left}.")


def _launches(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> Finding | None:
    """Pipeline stages by `fwd_ct`, which only a pass that some stages launched and others dropped can offset."""
    boot, tracks = group.boot, build.launches(lines)
    comparison = Comparison(group, tracks, failed)
    cut = not boot.from_start.issuperset(lines)

    def after_a_void(at: dict[str, int], agreed: int) -> bool:
        around = (_around(lines[rank], row) for rank, row in comparison.rows(at).items())
        newcomer = cut and not min(agreed, *at.values())
        return newcomer or (boot.has("void") and any((part["kind"] == "void").any() for part in around))

    result = comparison.run(tally, after_a_void)
    if not result.split:
        return comparison.missing(group.ranks)
    rows = comparison.rows(result.split)
    near = pl.concat(_up_to(lines[rank], row) for rank, row in rows.items())
    dropped: dict[str, set[int]] = {rank: set() for rank in rows}
    for rank, plan in near.filter("discarded").select("rank", "plan").iter_rows():
        dropped[rank].add(plan)
    planned = {rank: tracks[rank].plans[i] for rank, i in result.split.items()}
    anywhere = set[int]().union(*dropped.values())
    one_sided = any(plan in anywhere - dropped[rank] for rank, plan in planned.items())
    if boot.has("void") and (one_sided or near["stray"].any()):
        return _unless_cut_short(comparison, result)
    waiting = [rank for rank, i in result.split.items() if tracks[rank].contents[i] is None]
    if not waiting or _lived_on(comparison, rows):
        return comparison.split(result)
    # A stage that waits with a plan which a peer has dropped is only behind that peer.
    behind = {rank for rank in waiting if planned[rank] in anywhere}
    if behind and len({planned[rank] for rank in rows if rank not in behind} - {None}) < 2:
        return None
    others = {(tracks[rank].contents[i], planned[rank]) for rank, i in result.split.items() if rank not in waiting}
    throttled = any((boot.spans[rank].last_step or 0) >= THROTTLE_FROM for rank in rows)
    if len(others) < 2 and (len(waiting) == 1 or throttled):
        # The line that discards a plan may lie just past the end of the log.
        found = comparison.split(result, "The stage had not launched its plan when the log ends, and may yet drop it.")
        return None if found.detail == "rid" else found
    return comparison.split(result)


def _up_to(lines: pl.DataFrame, row: int) -> pl.DataFrame:
    return lines.head(bisect_right(lines["row"], row)).tail(2 * WINDOW)


def _around(lines: pl.DataFrame, row: int) -> pl.DataFrame:
    """As far as a pipeline of WINDOW stages can carry a pass, with two lines for each."""
    return lines.slice(max(lines["row"].search_sorted(row) - 4 * WINDOW, 0), 8 * WINDOW)


def _plans(group: Group, lines: dict[str, pl.DataFrame], failed: list[Failure], tally: Tally) -> Finding | None:
    """By EXTENT's `n`, which every discarded plan offsets, seen or not."""
    boot = group.boot
    comparison = Comparison(group, build.plans(lines), failed)
    throttled = any((boot.spans[rank].last_step or 0) >= THROTTLE_FROM for rank in lines)
    discards = {int(part["discarded"].sum()) for part in lines.values()}
    # On a pipeline stage, discards before the cut or behind the throttle go uncounted.
    uncounted = group.stages > 1 and (not boot.from_start.issuperset(lines) or throttled or not boot.has("admit"))
    result = comparison.run(tally, lambda *_: uncounted)
    group.drift += (max(discards) - min(discards)) * (group.clock == "step")
    if not result.split:
        return None if uncounted and (throttled or max(discards)) else comparison.missing(group.ranks, all_print=True)
    rows = comparison.rows(result.split)
    if uncounted and not result.compared and _after_probes(comparison, result):
        return None
    behind_throttle = max(boot.events["step"][row] for row in rows.values()) > THROTTLE_FROM
    if uncounted and behind_throttle and (max(discards) or boot.has("void", "cutover")):
        return None
    in_line = min(result.compared, *result.split.values())  # peers that agree say nothing of a newcomer's offset
    if uncounted and not boot.from_start.issuperset(lines) and in_line < RUN:
        if boot.has("void") or max(discards) or not is_one_batch([members(boot.event(row)) for row in rows.values()]):
            return _unless_cut_short(comparison, result)
        return comparison.split(result, None if in_line else VOID_BLIND_SPOT)
    piped = any(part["piped"][-1] and part["row"][-1] == rows.get(rank) for rank, part in lines.items())
    return None if piped and not _lived_on(comparison, rows) else comparison.split(result)


def _after_probes(comparison: Comparison, result: Alignment) -> bool:
    """Dynamic chunking begins with batches on the first stage alone, so its peers' first batch comes later there."""
    tracks = {rank: comparison.tracks[rank] for rank in result.split}
    first = [track.contents for rank, track in tracks.items() if axes(rank).get("PP") == 0]
    later = {track.contents[0] for rank, track in tracks.items() if axes(rank).get("PP")}
    return len(later) == 1 and bool(first) and all(later <= set(contents[1:]) for contents in first)


def _admissions(group: Group, failed: list[Failure]) -> Finding | None:
    """Behind the throttle, the trail's `alloc` lines still show a batch that only some ranks built."""
    boot = group.boot
    stations = {} if boot.has("cap", "malformed") else group.only(boot.by_rank(["station"], "time", "name", "rid"))
    tracks = build.ordered(stations, "rid", where=pl.col("name") == "alloc")
    if len(tracks) < 2 or not line_up(boot, tracks):
        return None
    comparison = Comparison(group, tracks, failed, "request's admission")
    return None if comparison.run(Tally()).split else comparison.missing(tuple(tracks))


def _lived_on(comparison: Comparison, rows: dict[str, int]) -> bool:
    boot, lag = comparison.group.boot, comparison.group.lag
    waits = (seconds(boot.events["time"][row], boot.watched_until(rank)) for rank, row in rows.items())
    return bool(comparison.failed) or max(waits) >= lag


def _unless_cut_short(comparison: Comparison, result: Alignment) -> Finding | None:
    """A difference that an offset could explain. It is a suspect if the ranks had the chance to fall back into line."""
    tracks, boot = comparison.tracks, comparison.group.boot
    room = all(len(tracks[rank].keys) - i > 2 * WINDOW for rank, i in result.split.items())
    # Stages that are only offset come to rest on the same batch.
    ends = {rank: tracks[rank].rows[-1] for rank in result.split}
    rested = all(
        seconds(boot.events["time"][row], boot.watched_until(r)) >= comparison.group.lag for r, row in ends.items()
    )
    stuck = rested and len({tracks[rank].contents[-1] for rank in ends} - {None}) > 1
    return comparison.split(result, VOID_BLIND_SPOT) if room or stuck or comparison.failed else None
