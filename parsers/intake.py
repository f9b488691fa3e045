"""Takes files in, and gives their pieces. A small file waits for others like it, and a packed trace for its peers."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing

import polars as pl

from .errors import InputError
from .extract import Extractor
from .packed.records import Record
from .packed.traces import PackedTrace, holds_inputs, is_packed
from .pieces import company_of, read_piece, read_together
from .refusals import Refusal, refusing
from .rotation import Piece
from .text.bundles import opened
from .text.chunks import CHUNK_BYTES
from .text.scan import Scan
from .text.sources import Source

Fold = Callable[[list[PackedTrace]], list[Iterator[Record]]]  # chooses what the table holds of each trace


class Intake:
    def __init__(self, extractor: Extractor, chunk_bytes: int, refusals: list[Refusal]) -> None:
        self._extractor, self._chunk_bytes, self._refusals = extractor, chunk_bytes, refusals
        self._files: list[Source] = []  # in the order of their pieces
        self._pieces: dict[Source, Piece] = {}
        self._traces: dict[Source, PackedTrace] = {}
        self._waiting: dict[Hashable, dict[Source, Scan]] = defaultdict(dict)  # by their company
        self._waiting_bytes = 0

    def take(self, source: Source) -> None:
        """A file; or a bundle's members, which get the order that they would have in a folder."""
        files = []
        for file in opened(source):
            files.append(file)
            with refusing(file, self._refusals):
                self._take_file(file)
            if self._waiting_bytes >= CHUNK_BYTES:
                self._read_those_waiting()
        self._files += sorted(files, key=lambda file: file.name)

    def _take_file(self, file: Source) -> None:
        if holds_inputs(file):
            if not file.optional:
                raise InputError(f"{file.name} holds a scheduler's inputs; give its folder to `kvforensics rerun`")
        elif is_packed(file):
            self._traces[file] = PackedTrace(file)
        else:
            self._read_or_keep(file, Scan(file, self._extractor.starts_record, self._chunk_bytes))

    def pieces(self, fold: Fold | None) -> list[Piece]:
        traces = [self._traces[file] for file in self._files if file in self._traces]
        for trace, records in zip(traces, fold(traces) if fold else map(PackedTrace.all_records, traces), strict=True):
            with closing(trace), refusing(trace.source, self._refusals):
                self._read_or_keep(trace.source, Scan(trace.as_text(records), self._extractor.starts_record))
        self._read_those_waiting()
        for file in self._pieces.keys() & self._traces.keys():
            self._pieces[file] = _numbered_by_seq(self._pieces[file])
        return [self._pieces[file] for file in self._files if file in self._pieces]

    def _read_or_keep(self, file: Source, scan: Scan) -> None:
        if company := company_of(scan):
            self._waiting[company][file] = scan
            self._waiting_bytes += len(scan.whole or b"")
        else:
            self._pieces[file] = read_piece(scan, self._extractor)

    def _read_those_waiting(self) -> None:
        for scans in self._waiting.values():
            try:
                pieces = read_together([*scans.values()], self._extractor) if len(scans) > 1 else None
            except InputError:  # read alone, each file has only its own error
                pieces = None
            if pieces:
                self._pieces.update(zip(scans, pieces, strict=True))
            else:
                self._read_one_by_one(scans)
        self._waiting.clear()
        self._waiting_bytes = 0

    def _read_one_by_one(self, scans: dict[Source, Scan]) -> None:
        for file, scan in scans.items():
            with refusing(file, self._refusals):
                self._pieces[file] = read_piece(scan, self._extractor)


def _numbered_by_seq(piece: Piece) -> Piece:
    """So an event has one line number, however much of its trace is kept."""
    if piece.events is None or "seq" not in piece.events:
        return piece
    events = piece.events.with_columns(line=pl.col("seq").forward_fill().fill_null(1))
    piece.scan.lines = events.select(pl.col("line").max()).item()
    return Piece(piece.scan, events)
