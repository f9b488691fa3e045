"""One source as a stream of framed lines, oldest first."""

import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

import polars as pl

from kvforensics.parsers.dialect import SNIFF_BYTES, Dialect, sniff
from kvforensics.parsers.extract import Extractor
from kvforensics.parsers.framing import split_lines
from kvforensics.parsers.patterns import native
from kvforensics.parsers.sources import CHUNK_BYTES, MAX_LINE_BYTES, Source

WORKERS = 2  # polars releases the GIL; more workers would only hold more chunks
MAX_CHUNK_LINES = 1 << 17


A = TypeVar("A")
B = TypeVar("B")
Result = tuple[pl.DataFrame | None, int, int]  # and the chunk's lines and bytes

# For the file read last, the lines before and the offset of each chunk, so that a second look can start in the middle.
_starts: dict[tuple[str, int, int], list[tuple[int, int]]] = {}


def _identity(path: str) -> tuple[str, int, int]:
    status = os.stat(path)
    return path, status.st_ino, status.st_mtime_ns


class Scan:
    def __init__(self, source: Source, extractor: Extractor, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.source, self.starts_record = source, extractor.starts_record
        chunks, head = source.chunks(chunk_bytes), b""
        while len(head) < SNIFF_BYTES and (chunk := next(chunks, None)):
            head += chunk
        self.dialect = sniff(head, self.starts_record)
        self.chunks = _whole_records(chain(_pieces(head, chunk_bytes), chunks), self.dialect)
        self.lines = 0

    def skip_to(self, line: int) -> None:
        """Start at or before this line, if an earlier scan of the file tells where."""
        known = [start for start in _starts.get(_identity(self.source.path), ()) if start[0] < line]
        if known and known[-1][0]:
            self.lines, offset = known[-1]
            self.chunks = _whole_records(Source(self.source.path, offset=offset).chunks(), self.dialect)

    def map(
        self,
        work: Callable[[pl.DataFrame, Dialect], pl.DataFrame],
        holds: Callable[[bytes], bool] | None = None,
        until: int | None = None,
    ) -> Iterator[pl.DataFrame]:
        """`work` on each chunk's lines, with `line` made the file's. Chunks that `holds` rejects are only counted."""

        def run(chunk: bytes) -> Result:
            if self.dialect.ray and b"x across cluster]" in chunk:
                self.source.notes["lossy"] = "Ray removed repeated lines; set RAY_DEDUP_LOGS=0"
            if holds and not holds(chunk):
                return None, chunk.count(b"\n"), len(chunk)
            lines, count = split_lines(chunk, self.dialect, native(self.starts_record))
            return work(lines, self.dialect), count, len(chunk)

        backwards, starts = self.dialect.newest_first, [(self.lines, 0)]
        before = None
        for result, count, size in threaded_map(run, self._reversed() if backwards else self.chunks):
            if backwards:
                first = before = (self.lines if before is None else before) - count
            else:
                first, self.lines = self.lines, self.lines + count
                starts.append((self.lines, starts[-1][1] + size))
                if until is not None and first > until:
                    return
            if result is not None and result.height:
                yield result.with_columns(pl.col("line").cast(pl.Int64) + first + 1)
        if self.source.is_verbatim and not backwards and not starts[0][0] and os.path.isfile(self.source.path):
            _starts.clear()
            _starts[_identity(self.source.path)] = starts[:-1]

    def _reversed(self) -> Iterator[bytes]:
        with tempfile.TemporaryFile() as spool:
            spans = []
            for chunk in self.chunks:
                spans.append((spool.tell(), spool.write(chunk)))
                self.lines += chunk.count(b"\n")
            for start, size in reversed(spans):
                spool.seek(start)
                yield spool.read(size)


def _pieces(chunk: bytes, size: int) -> Iterator[bytes]:
    start = 0
    while start < len(chunk):
        end = chunk.find(b"\n", start + size - 1) + 1 or len(chunk)
        yield chunk[start:end]
        start = end


def _whole_records(chunks: Iterator[bytes], dialect: Dialect) -> Iterator[bytes]:
    """Move the start of a line that goes on in the next chunk over to it."""
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        end = len(chunk)
        while end and len(chunk) - end < MAX_LINE_BYTES:
            start = chunk.rfind(b"\n", 0, end - 1) + 1
            if not dialect.continues(chunk[start : end - 1]):
                break
            end = start
        else:
            end = end and len(chunk)
        chunk, held = chunk[:end], chunk[end:]
        # A frame costs tens of bytes a line, however short the line is.
        short_lines = chunk.count(b"\n", 0, 4096) * len(chunk) > 4096 * MAX_CHUNK_LINES
        yield from _pieces(chunk, MAX_CHUNK_LINES if short_lines else len(chunk))
    if held:
        yield held


def threaded_map(run: Callable[[A], B], items: Iterator[A]) -> Iterator[B]:
    """`map` on threads, a few items ahead at most."""
    with ThreadPoolExecutor(WORKERS) as pool:
        running: deque[Future[B]] = deque()
        for item in items:
            running.append(pool.submit(run, item))
            if len(running) > WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
