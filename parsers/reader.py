"""Paths to the event table."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, timedelta

import polars as pl

from kvforensics.parsers.boots import assign_boots
from kvforensics.parsers.dialect import Dialect
from kvforensics.parsers.errors import InputError
from kvforensics.parsers.extract import Extractor
from kvforensics.parsers.framing import frame
from kvforensics.parsers.records import attach
from kvforensics.parsers.scan import Scan, threaded_map
from kvforensics.parsers.schema import conform, note, read_table
from kvforensics.parsers.sources import CHUNK_BYTES, Source, StrPath, find_sources
from kvforensics.parsers.table import load_formats
from kvforensics.parsers.trace import TRACE_VERSION

# Lines. Extraction has a fixed cost for each format, so it runs on several chunks at once.
LOG_BATCH, TRACE_BATCH = 25_000, 100_000
# Any Python program prints these.
NOT_SGLANGS = ["other", "error", "traceback", "chained", "abort", "shutdown"]
kind, rank = pl.col("kind"), pl.col("rank")


def read_events(
    paths: StrPath | Iterable[StrPath],
    formats: StrPath | None = None,
    *,
    on_read: Callable[[int], None] | None = None,
    chunk_bytes: int = CHUNK_BYTES,
) -> pl.DataFrame:
    """The event table of logs, traces and stored tables. `on_read` is told of the bytes as they are read."""
    extractor = Extractor(load_formats(formats))
    sources = find_sources(paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths])
    logs, notes, tables, refusals = [], [], [], []
    for source in sources:
        source.on_read = on_read
        try:
            if source.is_table():
                tables.append(read_table(source.path))
            else:
                events, about = _read_log(source, extractor, chunk_bytes)
                logs.append(events)
                notes += about
        except InputError as error:
            if not source.optional:
                raise
            refusals.append(str(error))
            notes.append(note(source.name, "skipped", f"skipped: {error}"))
    if logs:
        logs.sort(key=lambda log: log.select(pl.col("time").min()).item() or datetime.min)
        tables.insert(0, _trim(assign_boots(conform(pl.concat(logs, how="diagonal")))))
    if not tables:
        raise InputError(f"no SGLang log among {len(refusals)} file(s): {refusals[0]}")
    for i in range(1, len(tables)):
        earlier = max(table.select(pl.col("boot").max()).item() or 0 for table in tables[:i])
        tables[i] = tables[i].with_columns(pl.col("boot") + earlier)
    return conform(pl.concat([*tables, *notes], how="diagonal_relaxed"))


def _read_log(source: Source, extractor: Extractor, chunk_bytes: int) -> tuple[pl.DataFrame, list[pl.DataFrame]]:
    scan = Scan(source, extractor, chunk_bytes)

    def sieve(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
        kept = frame(lines, dialect, extractor.wanted)
        # Adding "" copies the strings, which frees the chunk that they point into.
        return kept if dialect.trace else kept.with_columns(pl.col(pl.String) + "")

    def extract(batch: tuple[pl.DataFrame, bool]) -> pl.DataFrame:
        lines, is_last = batch
        return extractor(lines, scan.lines if is_last and not source.ends_in_newline else None)

    try:
        parts = list(threaded_map(extract, _batches(scan.map(sieve), TRACE_BATCH if scan.dialect.trace else LOG_BATCH)))
    except InputError as error:
        raise InputError(f"{source.name}: {error}") from None
    events = pl.concat(parts, how="diagonal") if parts else None
    if events is None or not events.select((~kind.is_in(NOT_SGLANGS) | (rank != "")).any()).item():
        why = "is not an SGLang log: no line has its prefix or one of its messages" if scan.lines else "is empty"
        raise InputError("; ".join([f"{source.name} {why}", *source.notes.values()]))
    events, tangled = attach(events)
    if tangled:
        source.notes["interleaved"] = "tracebacks interleave, so their errors were given to the ranks in order"
    if "count" in events.columns and (events["kind"] == "trace_begin").any():
        versions = events.select(pl.col("count").filter(kind == "trace_begin"))["count"]
        if (versions > TRACE_VERSION).any():
            raise InputError(f"{source.name} is a trace of version {versions[0]}; upgrade kvforensics to read it")
    notes = [note(source.name, "lines", f"{scan.lines} lines", scan.lines)]
    notes += [note(source.name, name, f"{source.name}: {text}") for name, text in source.notes.items()]
    events = _date(events).drop("prefixed", "bare")
    return events.with_columns(file=pl.lit(source.name, pl.Categorical)), notes


def _batches(frames: Iterator[pl.DataFrame], size: int) -> Iterator[tuple[pl.DataFrame, bool]]:
    pending: list[pl.DataFrame] = []
    for lines in frames:
        if sum(part.height for part in pending) >= size:
            yield pl.concat(pending), False
            pending = []
        pending.append(lines.with_columns(pl.col("origin").cast(pl.Categorical)))
    if pending:
        yield pl.concat(pending), True


def _date(events: pl.DataFrame) -> pl.DataFrame:
    """A time without a date takes the date of the line before it, or counts days from 1970-01-01."""
    time = pl.col("time")
    undated = time < datetime(1970, 1, 2)
    if not events.select(undated.any()).item():
        return events
    day = pl.when(~undated).then(time.dt.truncate("1d")).forward_fill().backward_fill().fill_null(datetime(1970, 1, 1))
    events = events.with_columns(
        undated=undated, time=pl.when(undated).then(day.dt.combine(time.dt.time(), "ms")).otherwise(time)
    )
    step = time.forward_fill().diff()
    midnights = (step < -timedelta(hours=12)).cast(pl.Int64) - (step > timedelta(hours=23)).cast(pl.Int64)
    days = pl.when(pl.col("undated") & pl.col("undated").shift()).then(midnights).fill_null(0).cum_sum()
    shifted = time + pl.duration(days=days, time_unit="ms")
    return events.with_columns(time=pl.when("undated").then(shifted).otherwise(time)).drop("undated")


def _trim(events: pl.DataFrame) -> pl.DataFrame:
    """Of the unparsed lines, keep each rank's first and last: silence is evidence."""
    edges = (
        events.select("file", "boot", "rank")
        .with_row_index("row")
        .group_by("file", "boot", "rank")
        .agg(first=pl.col("row").min(), last=pl.col("row").max())
    )
    keep = (events["kind"] != "other").scatter(pl.concat([edges["first"], edges["last"]]).unique().sort(), True)
    return events if keep.all() else events.filter(keep)
