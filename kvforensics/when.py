"""WHEN as people type it, and the row at which it falls on each rank."""

import re
from dataclasses import dataclass
from datetime import datetime, time, timedelta

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.replay.analysis import Case
from kvforensics.replay.timeline import Boot

FORMS = "a time such as 21:29:28 or 2026-09-04 21:29:28, line:N, FILE:N, step:N, first or end"
TIME = r"\[?(?:(\d{4}-\d\d-\d\d)[ T])?(\d{1,2}):(\d\d)(?::(\d\d)(?:[.,](\d+))?)?(?:Z|\+00:?00)?(?: [A-Z_]+\d+)*\]?"


@dataclass(frozen=True)
class Moment:
    """A time as typed stands for the whole minute, second or millisecond that it names."""

    start: datetime
    end: datetime


def span(events: pl.DataFrame) -> tuple[datetime, datetime]:
    first, last = events.select(first=pl.col("time").min(), last=pl.col("time").max()).row(0)
    if first is None:
        raise InputError("the log has no timestamps; use line:N or step:N")
    return first, last


def moment(when: str, events: pl.DataFrame, inside: bool = True) -> Moment | None:
    """None if `when` is not a time. With `inside`, a time outside the log is an error."""
    match = re.fullmatch(TIME, when.strip())
    if not match:
        return None
    day, hour, minute, second, fraction = match.groups()
    first, last = span(events)
    try:
        clock = time(int(hour), int(minute), int(second or 0), int((fraction or "").ljust(3, "0")[:3]) * 1000)
        days = (
            [datetime.fromisoformat(day)]
            if day
            else [first + timedelta(n) for n in range(min((last.date() - first.date()).days + 1, 400))]
        )
    except ValueError as error:
        raise InputError(f"{when!r} is not a valid time: {error}") from None
    rest = timedelta(milliseconds=0 if fraction else 999 if second else 59_999)
    starts = [datetime.combine(date.date(), clock) for date in days]
    within = [start for start in starts if first <= start + rest and start <= last]
    if len(within) > 1:
        raise InputError(f"{when} occurs on {len(within)} days of the log; add the date")
    if not within and inside:
        dated = "%H:%M:%S" if first.year == 1970 else "%Y-%m-%d %H:%M:%S"
        raise InputError(f"{when} is outside the log, which runs from {first:{dated}} to {last:{dated}}")
    return Moment((within or starts)[0], (within or starts)[0] + rest)


def locate(events: pl.DataFrame, cases: list[Case], when: str) -> tuple[Case, dict[str, int]]:
    """The boot that `when` falls in (of several, the worst), and each rank's last row up to it."""
    when, case = when.strip(), cases[0]
    if when == "end":
        return case, _last_rows(case.boot, pl.lit(True))
    if when == "first":
        return case, _at_first(case)
    if at := moment(when, events):
        begun = [c for c in cases if (c.boot.events["time"] <= at.end).any()]
        if not begun:
            raise InputError(f"{when} is before the start of boot {case.boot.number}")
        running = [c for c in begun if (c.boot.events["time"] >= at.start).any()]
        case = running[0] if running else max(begun, key=lambda c: c.boot.number)
        return case, _last_rows(case.boot, pl.col("time") <= at.end)
    name, _, digits = when.rpartition(":")
    if not (name and re.fullmatch("[0-9]{1,18}", digits)):
        raise InputError(f"cannot read {when!r} as a moment; give {FORMS}")
    return _at_step(case, int(digits)) if name == "step" else _at_line(events, cases, name, int(digits))


def _last_rows(boot: Boot, wanted: pl.Expr) -> dict[str, int]:
    rows = boot.events.select("rank", "row", "file", wanted=wanted)
    if boot.traced:  # a rank's ledger and steps follow its trace, not its lines in the server's log
        traces = boot.select([kind for kind in boot.kinds if kind.startswith("trace_")], "file")["file"].unique()
        rows = rows.filter(pl.col("file").is_in(traces.implode()))
    return dict(rows.filter("wanted").drop_nulls("rank").group_by("rank").agg(pl.col("row").max()).iter_rows())


def _at_first(case: Case) -> dict[str, int]:
    if not case.findings:
        raise InputError("there is no finding, so `first` names no moment; use `end`")
    boot, anchors = case.boot, dict(case.findings[0].anchors)
    event = boot.event(max(anchors.values(), default=case.findings[0].row))
    clock = next((name for name in ("forward", "step", "time", "row") if event[name] is not None), "row")
    if boot.traced and event["kind"] == "trace_batch":  # the same instant on the other ranks: before the batch's draws
        return _last_rows(boot, (pl.col("kind") == "trace_batch") & (pl.col("n") <= event["n"])) | anchors
    return _last_rows(boot, pl.col(clock).is_null() | (pl.col(clock) <= event[clock])) | anchors


def _at_step(case: Case, step: int) -> tuple[Case, dict[str, int]]:
    first, last = case.boot.events.select(first=pl.col("step").min(), last=pl.col("step").max()).row(0)
    if first is None or not first <= step <= last:
        held = "no prefill batches" if first is None else f"steps {first} to {last}"
        raise InputError(f"step {step} is outside the log, which holds {held}")
    stepping = pl.col("step").max().over("rank").is_not_null()
    return case, _last_rows(case.boot, stepping & (pl.col("step").fill_null(0) <= step))


def _at_line(events: pl.DataFrame, cases: list[Case], name: str, line: int) -> tuple[Case, dict[str, int]]:
    lengths = dict(events.filter(kind="note", name="lines").select("file", "count").iter_rows())
    files = [file for file in lengths if name == "line" or file == name or file.endswith(f"/{name}")]
    if len(files) != 1:
        raise InputError(f"say which file: FILE:{line}, with one of {', '.join(list(lengths)[:6])}")
    if not 1 <= line <= lengths[files[0]]:
        raise InputError(f"line {line} is outside {files[0]}, which has {lengths[files[0]]} lines")
    own = events.filter(pl.col("boot").is_in([case.boot.number for case in cases]), file=files[0])
    if own.is_empty():
        raise InputError(f"{files[0]} holds nothing of boot {cases[0].boot.number}")
    # In a newest-first export, the lines before a moment have the higher numbers.
    earlier = pl.col("line") >= line if own["line"][0] > own["line"][-1] else pl.col("line") <= line
    last = (own.filter(earlier) if own.select(earlier.any()).item() else own.head(1)).row(-1, named=True)
    case = next(case for case in cases if case.boot.number == last["boot"])
    by_time = pl.col("time") <= last["time"] if last["time"] else pl.lit(False)
    return case, _last_rows(case.boot, pl.when(pl.col("file") == files[0]).then(earlier).otherwise(by_time))
