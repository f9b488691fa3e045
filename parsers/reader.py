"""Paths to the event table."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import partial
from typing import NamedTuple

import polars as pl

from .boots import assign_boots
from .chatter import drop_chatter
from .errors import InputError
from .extract import Extractor, copy_strings
from .formats.columns import DEATH_ELSEWHERE, conform, note
from .formats.kinds import Kind, is_kind
from .formats.table import load_formats
from .packed.records import VERSION, Record
from .packed.traces import PackedTrace, holds_inputs, is_packed
from .recognition import first_death, is_sglangs
from .records import attach
from .repeats import drop_repeats
from .rotation import Piece, join, rotations
from .sorting import SORTED, WAS_SORTED, was_sorted
from .stored import read_table
from .text.bundles import opened
from .text.chunks import CHUNK_BYTES
from .text.dialect import Dialect
from .text.framing import Sieve, frame
from .text.scan import Scan
from .text.sources import Source, StrPath, find_sources
from .text.threads import threaded_map
from .text.times import fill_dates

# Extraction has a fixed cost for each format, so it waits for this many lines.
LOG_BATCH = 25_000
TRACE_BATCH = 100_000
Fold = Callable[[list[PackedTrace]], list[Iterator[Record]]]  # chooses what the table holds of each trace


class Batch(NamedTuple):
    lines: pl.DataFrame
    is_last: bool


class Refusal(NamedTuple):
    file: str
    why: str
    is_unread: bool  # so it may hold a log
    note: str = "skipped"


class EmptyError(InputError):
    """Among other files, an empty one is only noted."""


class NoticeError(InputError):
    """So is a supervisor's file that tells of a death. Nothing in it says whose."""


def read_events(
    paths: StrPath | Iterable[StrPath],
    formats: StrPath | None = None,
    *,
    on_read: Callable[[int], None] | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    fold: Fold | None = None,
) -> pl.DataFrame:
    """The event table of logs, traces and stored tables. `on_read` is told of the bytes as they are read."""
    extractor = Extractor(load_formats(formats))
    if isinstance(paths, str) or not isinstance(paths, Iterable):
        paths = [paths]
    parts: list[Piece | PackedTrace] = []
    tables: list[pl.DataFrame] = []
    refusals: list[Refusal] = []
    for source in find_sources(paths):
        source.on_read = on_read
        with _refusing(source, refusals):
            if source.is_table():
                tables.append(conform(read_table(source.path)))
            else:
                parts += _read_parts(source, extractor, chunk_bytes, refusals)
    pieces = _unpacked(parts, fold, extractor, refusals)
    logs, notes = [], []
    for rotation in rotations(pieces):
        with _refusing(rotation[-1].scan.source, refusals):
            logs.append(_read_log(rotation))
            notes += [row for piece in rotation for row in _notes(piece.scan)]
    if logs:
        tables.insert(0, _join_logs(logs))
    if not tables and not refusals:
        raise InputError("these files hold a scheduler's inputs, and no log or trace; add the .kvt files beside them")
    if not tables:
        why = max(refusals, key=lambda refusal: refusal.is_unread).why
        raise InputError(why if len(refusals) == 1 else f"no SGLang log among {len(refusals)} file(s): {why}")
    notes += [note(refusal.file, refusal.note, f"skipped: {refusal.why}") for refusal in refusals]
    return conform(pl.concat([*_number_boots_through(tables), *notes], how="diagonal_relaxed"))


@contextmanager
def _refusing(source: Source, refusals: list[Refusal]) -> Iterator[None]:
    """A file that was only found in a folder or a bundle need not be a log."""
    try:
        yield
    except NoticeError as error:
        refusals.append(Refusal(source.name, str(error), is_unread=False, note=DEATH_ELSEWHERE))
    except InputError as error:
        if not source.optional and not isinstance(error, EmptyError):
            raise
        refusals.append(Refusal(source.name, str(error), is_unread=source.refusal is not None))


def _read_parts(
    source: Source, extractor: Extractor, chunk_bytes: int, refusals: list[Refusal]
) -> list[Piece | PackedTrace]:
    """One for a file. For a bundle, one for each member, in the order that they would have in a folder."""
    parts: dict[str, Piece | PackedTrace] = {}
    for file in opened(source):
        with _refusing(file, refusals):
            if holds_inputs(file):
                if not file.optional:
                    raise InputError(f"{file.name} holds a scheduler's inputs; give its folder to `kvforensics rerun`")
            elif is_packed(file):
                parts[file.name] = PackedTrace(file)
            else:
                parts[file.name] = _read_piece(Scan(file, extractor.starts_record, chunk_bytes), extractor)
    return [parts[name] for name in sorted(parts)]


def _unpacked(
    parts: list[Piece | PackedTrace], fold: Fold | None, extractor: Extractor, refusals: list[Refusal]
) -> list[Piece]:
    """Packed traces are read last, since what is kept of one depends on its peers."""
    traces = [part for part in parts if isinstance(part, PackedTrace)]
    records = dict(zip(traces, fold(traces) if fold else map(PackedTrace.all_records, traces), strict=True))
    pieces = []
    for part in parts:
        if isinstance(part, Piece):
            pieces.append(part)
            continue
        with closing(part), _refusing(part.source, refusals):
            scan = Scan(part.as_text(records[part]), extractor.starts_record)
            pieces.append(_numbered_by_seq(_read_piece(scan, extractor)))
    return pieces


def _numbered_by_seq(piece: Piece) -> Piece:
    """So an event has one line number, however much of its trace is kept."""
    if piece.events is None or "seq" not in piece.events:
        return piece
    events = piece.events.with_columns(line=pl.col("seq").forward_fill().fill_null(1))
    piece.scan.lines = events.select(pl.col("line").max()).item()
    return Piece(piece.scan, events)


def _read_piece(scan: Scan, extractor: Extractor) -> Piece:
    parts = _extract(scan, extractor)
    if not parts:
        return Piece(scan, None)
    return Piece(scan, pl.concat(parts, how="diagonal").with_columns(file=pl.lit(scan.source.name, pl.Categorical)))


def _read_log(rotation: list[Piece]) -> pl.DataFrame:
    scan = rotation[-1].scan
    source, events = scan.source, join(rotation)
    if not any(piece.scan.lines for piece in rotation):
        raise EmptyError("; ".join([f"{source.name} is empty", *source.notes.values()]))
    if events is None or not is_sglangs(events, scan.excerpt if len(rotation) == 1 else None):
        why = "is not an SGLang log: no line has its prefix or one of its messages"
        if events is not None and (line := first_death(events)):
            raise NoticeError(f"{source.name} {why}; but its line {line} tells of a death, which may be the server's")
        raise InputError("; ".join([f"{source.name} {why}", *source.notes.values()]))
    events, repeats = drop_repeats(events)
    if repeats:
        source.notes["repeats"] = f"{repeats:,} line(s) came twice, and count once"
    if was_sorted(events):
        source.notes[SORTED] = WAS_SORTED
    events, interleaved = attach(events)
    if interleaved:
        source.notes["interleaved"] = "tracebacks interleave, so their errors were given to the ranks in order"
    _refuse_newer_trace(events, source)
    return fill_dates(events).drop("bare")


def _extract(scan: Scan, extractor: Extractor) -> list[pl.DataFrame]:
    def sift(sieve: Sieve, lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
        kept = frame(lines, dialect, sieve)
        return kept if dialect.trace else copy_strings(kept)

    def extract(batch: Batch) -> pl.DataFrame:
        ends_in_mid_line = batch.is_last and not scan.source.ends_in_newline
        return extractor.extract(batch.lines, scan.lines if ends_in_mid_line else None)

    midway = extractor.sieve._replace(restart=None)
    chunks = scan.map(partial(sift, extractor.sieve), work_midway=partial(sift, midway))
    batches = _batches(chunks, TRACE_BATCH if scan.dialect.trace else LOG_BATCH)
    try:
        return list(threaded_map(extract, batches))
    except InputError as error:
        raise InputError(f"{scan.source.name}: {error}") from None


def _batches(chunks: Iterator[pl.DataFrame], size: int) -> Iterator[Batch]:
    pending: list[pl.DataFrame] = []
    for lines in chunks:
        if sum(part.height for part in pending) >= size:
            yield Batch(pl.concat(pending), is_last=False)
            pending = []
        pending.append(lines.with_columns(pl.col("origin").cast(pl.Categorical)))
    if pending:
        yield Batch(pl.concat(pending), is_last=True)


def _refuse_newer_trace(events: pl.DataFrame, source: Source) -> None:
    if "count" not in events:
        return
    versions = events.select(pl.col("count").filter(is_kind(Kind.TRACE_BEGIN)))["count"]
    if (versions > VERSION).any():
        raise InputError(f"{source.name} is a trace of version {versions[0]}; upgrade kvforensics to read it")


def _notes(scan: Scan) -> list[pl.DataFrame]:
    file = scan.source.name
    troubles = [note(file, name, f"{file}: {text}") for name, text in scan.source.notes.items()]
    return [note(file, "lines", f"{scan.lines} lines", scan.lines), *troubles]


def _join_logs(logs: list[pl.DataFrame]) -> pl.DataFrame:
    logs = sorted(logs, key=lambda log: log.select(pl.col("time").min()).item() or datetime.min)
    return drop_chatter(assign_boots(conform(pl.concat(logs, how="diagonal"))))


def _number_boots_through(tables: list[pl.DataFrame]) -> list[pl.DataFrame]:
    """Each table counts its own boots from 1."""
    numbered = tables[:1]
    for table in tables[1:]:
        boots_before = max(earlier.select(pl.col("boot").max()).item() or 0 for earlier in numbered)
        numbered.append(table.with_columns(pl.col("boot") + boots_before))
    return numbered
