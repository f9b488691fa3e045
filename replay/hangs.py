"""A server that stopped making progress while nothing failed or timed out."""

from kvforensics.replay.findings import PROVEN, Crash
from kvforensics.replay.names import spell_duration, spell_ranks
from kvforensics.replay.timeline import HEALTHY_LAG, SERVING, Boot, Tally, seconds

MIN_HEARTBEATS, MIN_FAILED_CHECKS = 10, 3


def find_hang(boot: Boot, tally: Tally) -> Crash | None:
    return None if boot.has("shutdown") or boot.lossy else _silence(boot, tally) or _unresponsive(boot)


def _silence(boot: Boot, tally: Tally) -> Crash | None:
    """A rank fell silent while its peers went on printing what it owed too."""
    beats = boot.by_rank(["heartbeat"], "time")
    for group in boot.groups:
        splits = [f for f in tally.findings if f.kind == "divergence" and set(f.ranks) & set(group.ranks)]
        stuck = any(f.detail == "missing_batch" and f.certainty != PROVEN for f in splits)
        silent = []
        for rank in group.ranks:
            since = boot.spans[rank].last_time
            if since is None or seconds(since, boot.watched_until(rank)) < group.lag:
                continue
            peers = (beats[peer]["time"] for peer in group.ranks if peer in beats)
            beating = any(
                (times > since).sum() >= MIN_HEARTBEATS and seconds(since, times[-1]) >= group.lag for times in peers
            )
            if boot.spans[rank].last_step is not None and (beating or stuck):
                silent.append(rank)
        if silent:
            last = boot.event(min((boot.spans[rank].last_time, boot.spans[rank].last) for rank in silent)[1])
            length = spell_duration(seconds(last["time"], boot.watched_until(last["rank"])))
            # After a divergence, the silent rank may only be waiting for the one that went wrong.
            ahead = max(group.reach(rank)[1] or 0 for rank in group.ranks)
            unexplained = all(f.detail == "missing_batch" for f in splits)
            origin = tuple(r for r in silent if unexplained and (not stuck or (group.reach(r)[1] or 0) < ahead))
            return Crash(
                cause="hang",
                origin=origin,
                victims=tuple(rank for rank in silent if rank not in origin),
                file=last["file"],
                line=last["line"],
                time=last["time"],
                error=f"{spell_ranks(silent)} printed nothing in the last {length} of the log",
                explanation="Nothing timed out, and other lines went on.",
                row=last["row"],
            )
    return None


def _unresponsive(boot: Boot) -> Crash | None:
    """The server's health checks kept failing after its last batch."""
    served = boot.select([*SERVING, "trace_batch"], "time")["time"].max() if boot.has("unhealthy") else None
    checks = [event for event in boot.of("unhealthy") if served and event["time"] and event["time"] > served]
    length = seconds(checks[0]["time"], checks[-1]["time"]) if checks else 0
    if length < HEALTHY_LAG or len(checks) < MIN_FAILED_CHECKS:
        return None
    if seconds(checks[-1]["time"], boot.file_ends[checks[-1]["file"]]) > length:  # it may have recovered
        return None
    return Crash(
        cause="hang",
        origin=(),
        victims=(),
        error=f"{len(checks)} health checks failed in {spell_duration(length)}, with no batch line after the first",
        explanation="The server stopped answering, and nothing timed out. The log does not say which rank is stuck.",
        **{key: checks[0][key] for key in ("file", "line", "time", "row")},
    )
