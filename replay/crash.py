"""Crash triage: the first failure on a rank's own account, and its victims."""

from dataclasses import dataclass
from datetime import datetime, time, timedelta

import polars as pl

from kvforensics.replay.findings import Crash
from kvforensics.replay.hangs import find_hang
from kvforensics.replay.names import in_order
from kvforensics.replay.timeline import HEALTHY_LAG, SERVING, Boot, Event, Tally, seconds

SAME_MOMENT = 5.0  # seconds; clocks of nodes and buffered output blur the order
WAITING = "waiting"
BY_KIND = {
    "ledger": "ledger_check",
    "leak_notice": "ledger_check",
    "double_free": "ledger_check",
    "rebind_refused": "ledger_check",
    "alloc_failed": "pool_exhausted",
    "consensus": "collective",
    "collective_timeout": WAITING,
    "watchdog": "watchdog",
}
BY_TEXT = {
    "device_oom": ("OutOfMemoryError", "error: out of memory", "CUDA out of memory", "HIP out of memory",
                   "NPU out of memory", "XPU out of memory"),
    "ledger_check": ("leak detected",),
    "peer_lost": ("closed by peer", "reset by peer", "Broken pipe", "remote process exited", "ncclRemoteError",
                  "Connection was likely closed", "Read error ["),
    WAITING: ("never arrived", "Timed out waiting", "RING COMMIT TIMEOUT", "collective operation timeout"),
    "exception": ("CUDA error", "HIP error"),  # NCCL's watchdog thread is often the first to see one
    "collective": ("op.preamble.length", "EnforceNotMet", "NCCL error", "DistBackendError", "CollectiveAborted"),
}  # fmt: skip
EXPLANATIONS = {
    "ledger_check": "The server's own accounting check stopped it.",
    "pool_exhausted": "A pool of the cache had no room for an allocation.",
    "device_oom": "Device memory ran out, not the KV pool. Lower --mem-fraction-static or the chunk size.",
    "collective": "A collective failed, as it does when ranks run different batches.",
    WAITING: "A collective timed out. The ranks that report it were waiting for another.",
    "watchdog": "A watchdog ended a rank that made no progress. Ranks that report it may only have been waiting.",
    "exception": "The first failure is an error of its own, not a pool check or a lost peer.",
    "peer_lost": "These files hold only victims. The origin is on another node, or was killed: add the other logs.",
}
KILLED = "A child process died without a word, as after a kill for host memory or a native crash."
CUT_SHORT = "The traceback lacks its error line, so this failure may be a cause or a consequence."
OWN_AT_ANY_TIME = ("ledger_check", "device_oom", "pool_exhausted")


@dataclass(frozen=True)
class Failure:
    event: Event  # the line that says what failed
    rank: str | None
    time: datetime | None
    start: int  # the row at which its record begins
    cause: str

    @property
    def is_own(self) -> bool:
        return self.cause != "peer_lost" and not self.is_timeout

    @property
    def is_timeout(self) -> bool:
        return self.cause in (WAITING, "watchdog")

    @property
    def may_follow(self) -> bool:
        """A collective also fails when its peer dies, a parent with its child, and NCCL's thread with its rank."""
        relayed = self.event["kind"] in ("exception", "error") or "thread terminated" in self.event["text"]
        return self.cause == "collective" or (self.rank is None and relayed)


def _cause(*events: Event) -> str:
    text = " ".join(event["text"] for event in events)
    by_text = (cause for cause, signs in BY_TEXT.items() if any(sign in text for sign in signs))
    return next((BY_KIND[e["kind"]] for e in events if e["kind"] in BY_KIND), None) or next(by_text, "exception")


def failures(boot: Boot) -> list[Failure]:
    """Everything that ended a process, earliest first, less the noise after a clean stop."""
    found = [*_exceptions(boot), *_aborts(boot)]
    for event in boot.of("watchdog", "collective_timeout", "consensus"):
        if not event["ok"]:  # a soft watchdog does not kill
            found.append(Failure(event, event["rank"], _own_time(event), event["row"], _cause(event)))
    if not any(failure.is_own for failure in found):
        for event in boot.of("child_died"):
            killed = event["count"] not in (None, 0, -15)
            if event["count"] is None or (killed and not any(f.cause != "peer_lost" for f in found)):
                cause = "exception" if killed else "peer_lost"
                found.append(Failure(event, None, event["time"], event["row"], cause))
    found.sort(key=lambda failure: (failure.time or datetime.min, failure.start))
    stop = next(iter(boot.of("shutdown")), None)
    if stop and found and (stop["time"] or datetime.min, stop["row"]) < (found[0].time or datetime.min, found[0].start):
        return [failure for failure in found if failure.cause in OWN_AT_ANY_TIME]
    return found


def _own_time(event: Event) -> datetime | None:
    """torch stamps a timeout itself, and in a hung group that is long after the line before it."""
    before: datetime | None = event["time"]
    if not (before and event["value"]):
        return before
    ahead = (datetime.combine(before, time.fromisoformat(event["value"])) - before) % timedelta(days=1)
    return before + ahead if ahead < timedelta(hours=12) else before


def _exceptions(boot: Boot) -> list[Failure]:
    if boot.events["error"].null_count() == boot.events.height and not boot.has("exception"):
        return []
    rows = boot.events.filter(pl.col("error").is_not_null() | pl.col("kind").is_in(["exception", "traceback"]))
    serving = boot.select(SERVING, "rank", "row").group_by("rank").agg(pl.col("row").max())
    served: dict[str | None, int] = dict(serving.iter_rows())
    records: list[list[Event]] = []
    latest: dict[tuple[str, str | None], list[Event]] = {}
    for event in rows.iter_rows(named=True):
        record = latest.get((event["file"], event["rank"]))
        if event["error"] and record and record[0]["time"] == event["time"]:
            record.append(event)
        elif event["kind"] != "traceback" or event["rank"] or not (record and record[0]["kind"] == "exception"):
            records.append([event])
            if not event["error"]:
                latest[event["file"], event["rank"]] = records[-1]
    found = []
    for record in records:
        head, errors = record[0], [event for event in record if event["error"]]
        cause = _cause(*errors)
        if head["kind"] != "exception":
            # A bare traceback is fatal only if it is SGLang's own and nothing was served afterwards.
            own = served.get(head["rank"], -1) if head["rank"] else max(served.values(), default=-1)
            ours = head["rank"] or cause in OWN_AT_ANY_TIME or any(event["site"] for event in errors)
            handled = not head["rank"] and cause == "exception" and served
            if not errors or not ours or own > head["row"] or handled:
                continue
        telling = next((e for e in errors if _cause(e) == cause), head)
        found.append(Failure(telling, head["rank"], head["time"], head["row"], cause))
    return found


def _aborts(boot: Boot) -> list[Failure]:
    """Native aborts have neither rank nor time. They take the time of the next line, the latest they can have."""
    records: list[list[Event]] = []
    for event in boot.of("abort"):
        if records and event["row"] == records[-1][-1]["row"] + 1 and not event["text"].startswith("terminate"):
            records[-1].append(event)
        else:
            records.append([event])
    found = []
    for record in records:
        after = boot.event(min(record[-1]["row"] + 1, boot.events.height - 1))
        latest = after["time"] if after["file"] == record[0]["file"] else record[0]["time"]
        telling = next((event for event in record if "what()" in event["text"]), record[0])
        found.append(Failure(telling, None, latest, record[0]["row"], _cause(*record)))
    return found


def triage(boot: Boot, failed: list[Failure], tally: Tally) -> Crash | None:
    if not failed:
        return find_hang(boot, tally)
    near = [f for f in failed if seconds(failed[0].time, f.time) <= SAME_MOMENT]
    # A killed rank prints nothing, so its parent's notice may come well after the victims' errors.
    killed = [f for f in failed if f.event["kind"] == "child_died" and f.is_own]
    timeouts = [f for f in near if f.is_timeout]
    if timeouts and timeouts[0] is failed[0]:
        near = [f for f in near if f.event["kind"] != "abort"]  # a timeout ends in an abort
    own = sorted((f for f in near if f.is_own), key=lambda f: f.may_follow)
    # A lost peer was not the first to fail, whatever the nodes' clocks say.
    lost = {f.rank for f in near}
    later = [f for f in failed if f.is_own and f.rank and f.rank not in lost and not f.may_follow]
    later = [f for f in later if f.cause in OWN_AT_ANY_TIME or seconds(failed[0].time, f.time) <= HEALTHY_LAG]
    first = next(iter(own + killed + timeouts + later), failed[0])
    cut_short = [f for f in near if f.event["kind"] == "exception"]  # its error is missing, so it may be either
    origin = in_order(f.rank for f in failed if first.is_own and _alike(first, f))
    return Crash(
        cause="collective" if first.cause == WAITING else first.cause,
        origin=origin,
        victims=in_order(f.rank for f in failed if f.rank not in origin and f not in cut_short),
        file=first.event["file"],
        line=first.event["line"],
        time=first.time,
        error=first.event["text"].strip(),
        explanation=KILLED if first in killed else CUT_SHORT if first in cut_short else EXPLANATIONS[first.cause],
        row=first.event["row"],
    )


def _alike(first: Failure, other: Failure) -> bool:
    if first.cause != other.cause or first.cause in OWN_AT_ANY_TIME:
        return first.cause == other.cause and seconds(first.time, other.time) <= 2 * HEALTHY_LAG
    same_error = (first.event["error"], first.event["site"]) == (other.event["error"], other.event["site"])
    return same_error and first.rank is not None and seconds(first.time, other.time) <= SAME_MOMENT
