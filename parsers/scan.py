"""One source as a stream of framed lines, oldest first."""

import re
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

import polars as pl

from kvforensics.parsers.dialect import SNIFF_BYTES, Dialect, sniff
from kvforensics.parsers.extract import Extractor
from kvforensics.parsers.framing import split_lines
from kvforensics.parsers.patterns import native
from kvforensics.parsers.sources import CHUNK_BYTES, MAX_LINE_BYTES, Source

WORKERS = 2  # polars releases the GIL; more workers would only hold more chunks
MAX_CHUNK_LINES = 1 << 17


class Scan:
    def __init__(self, source: Source, extractor: Extractor, chunk_bytes: int = CHUNK_BYTES) -> None:
        self.source, self.starts_record = source, extractor.starts_record
        chunks, head = source.chunks(chunk_bytes), b""
        while len(head) < SNIFF_BYTES and (chunk := next(chunks, None)):
            head += chunk
        self.dialect = sniff(head, lambda line: bool(re.match(self.starts_record, line)))
        size = min(chunk_bytes, len(head))
        self.chunks = _whole_records(chain(_pieces(head, size), chunks), self.dialect)
        self.lines = 0

    def map(
        self, work: Callable[[pl.DataFrame, Dialect], pl.DataFrame], holds: Callable[[bytes], bool] | None = None
    ) -> Iterator[pl.DataFrame]:
        """`work` on each chunk's lines, with `line` made the file's. Chunks that `holds` rejects are only counted."""

        def run(chunk: bytes) -> tuple[pl.DataFrame | None, int]:
            if b"x across cluster]" in chunk:
                self.source.notes["lossy"] = "Ray removed repeated lines; set RAY_DEDUP_LOGS=0"
            if holds and not holds(chunk):
                return None, chunk.count(b"\n")
            lines, count = split_lines(chunk, self.dialect, native(self.starts_record))
            return work(lines, self.dialect), count

        backwards = self.dialect.newest_first
        chunks = self._reversed() if backwards else self.chunks
        before = None
        for result, count in _in_order(run, chunks):
            if backwards:
                first = before = (self.lines if before is None else before) - count
            else:
                first, self.lines = self.lines, self.lines + count
            if result is not None and result.height:
                yield result.with_columns(pl.col("line").cast(pl.Int64) + first + 1)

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


def _in_order(
    run: Callable[[bytes], tuple[pl.DataFrame | None, int]], chunks: Iterator[bytes]
) -> Iterator[tuple[pl.DataFrame | None, int]]:
    with ThreadPoolExecutor(WORKERS) as pool:
        running: deque[Future[tuple[pl.DataFrame | None, int]]] = deque()
        for chunk in chunks:
            running.append(pool.submit(run, chunk))
            if len(running) > WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
