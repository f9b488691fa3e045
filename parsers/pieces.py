"""A file's lines as events: a large file chunk by chunk, and small ones many at a time.

Extraction costs a tenth of a second however few the lines, since polars compiles each pattern anew.
"""

import math
from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import polars as pl

from .errors import InputError
from .extract import Extractor, copy_strings
from .frames import slices_by
from .rotation import Piece
from .text.dialect import Dialect
from .text.framing import Sieve, frame, frame_files, sift, thin
from .text.lines import ends_in_a_notice, split_lines
from .text.scan import RESTART, Scan, Shortcut
from .text.threads import threaded_map

# Extraction waits for this many lines.
LOG_BATCH = 50_000
TRACE_BATCH = 100_000
MAX_LOG_BATCH = 7 << 20  # bytes; a chunk that loses no line goes alone
# Stands between two files. It is a line of its own by every rule that mends or parts lines.
SEPARATOR = b"```\n"


class Batch(NamedTuple):
    lines: pl.DataFrame
    is_last: bool


def read_piece(scan: Scan, extractor: Extractor) -> Piece:
    # So little is left of a chunk of stock lines that they are better sifted many chunks at once.
    sifts_later = scan.dialect.is_stock and not scan.dialect.trace

    def keep(sieve: Sieve, lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
        if dialect.trace:
            return frame(lines, dialect)
        lines = thin(lines, dialect, sieve)
        return copy_strings(lines if sifts_later else sift(lines, dialect, sieve))

    def holds_a_restart(kept: pl.DataFrame) -> bool:
        return kept["raw" if sifts_later else "text"].str.contains(RESTART, literal=True).any()

    def extract(batch: Batch) -> pl.DataFrame | None:
        lines = sift(batch.lines, scan.dialect, extractor.sieve) if sifts_later else batch.lines
        if lines.is_empty():
            return None
        ends_in_mid_line = batch.is_last and not scan.source.ends_in_newline
        return extractor.extract(lines.cast({"origin": pl.Categorical}), [scan.lines] if ends_in_mid_line else [])

    midway = Shortcut(partial(keep, extractor.sieve._replace(restart=None)), holds_a_restart)
    chunks = scan.map(partial(keep, extractor.sieve), midway=midway)
    batches = _batches(chunks, TRACE_BATCH) if scan.dialect.trace else _batches(chunks, LOG_BATCH, MAX_LOG_BATCH)
    try:
        parts = [part for part in threaded_map(extract, batches) if part is not None]
    except InputError as error:
        raise InputError(f"{scan.source.name}: {error}") from None
    if not parts:
        return Piece(scan, None)
    return Piece(scan, pl.concat(parts, how="diagonal").with_columns(file=pl.lit(scan.source.name, pl.Categorical)))


def _batches(chunks: Iterator[pl.DataFrame], size: int, max_bytes: float = math.inf) -> Iterator[Batch]:
    pending: list[pl.DataFrame] = []
    for lines in chunks:
        if sum(part.height for part in pending) >= size or sum(part.estimated_size() for part in pending) >= max_bytes:
            yield Batch(pl.concat(pending), is_last=False)
            pending = []
        pending.append(lines)
    if pending:
        yield Batch(pl.concat(pending), is_last=True)


def company_of(scan: Scan) -> Hashable | None:
    """Equal for the small files that can be read together. None for a file that is read alone."""
    dialect, text = scan.dialect, scan.whole
    if not text or dialect.newest_first or dialect.width:
        return None
    last_line = text[text.rfind(b"\n", 0, -1) + 1 : -1]
    return None if dialect.continues(last_line) else (replace(dialect, prefix_width=0), ends_in_a_notice(text))


def read_together(scans: list[Scan], extractor: Extractor) -> list[Piece]:
    """What `read_piece` gives for each of these files of one company. An error does not say which file it is of."""
    texts = [scan.whole or b"" for scan in scans]
    counts = [text.count(b"\n") for text in texts]
    # The lines are numbered through at first, with one number for each separator.
    *starts, _ = accumulate((count + 1 for count in counts), initial=0)
    separators = [start + count for start, count in zip(starts, counts, strict=True)]
    cut_lines = [end - 1 for scan, end in zip(scans, separators, strict=True) if not scan.source.ends_in_newline]

    def files_of(lines: pl.DataFrame) -> pl.Series:
        return pl.Series(separators).search_sorted(lines["line"])

    dialect = scans[0].dialect
    lines, _ = split_lines(SEPARATOR.join(texts), dialect, extractor.starts_record)
    lines = lines.cast({"line": pl.Int64}).filter(~pl.col("line").is_in(separators))
    framed = frame_files(lines, files_of(lines), dialect, extractor.sieve)
    events = extractor.extract(framed.cast({"origin": pl.Categorical}), cut_lines)
    files = files_of(events)
    events = events.with_columns(
        line=pl.col("line") - pl.Series(starts).gather(files) + 1,
        file=pl.Series([scan.source.name for scan in scans], dtype=pl.Categorical).gather(files),
    )
    for scan, text, count in zip(scans, texts, counts, strict=True):
        scan.lines = count
        scan.note_losses(text)
    return [Piece(*each) for each in zip(scans, slices_by(events, files, len(scans)), strict=True)]
