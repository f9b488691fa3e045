"""The request table: one row for each live request, holding its ids."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch

from .tensors import INDEX, ROW, Ids, count_of, joined, upload

EMPTY = 0  # no allocator hands out id 0
QUEUE = 1 << 16
Cell = tuple[int, int]  # row and column, as the table is indexed


@dataclass(slots=True, eq=False)
class LongDraw:
    """Many logged ids. They mostly leave their row as they came, so they stay one tensor until only some leave."""

    ids: Sequence[int]
    uploaded: torch.Tensor
    columns: slice
    is_stored: bool = False


@dataclass(slots=True)
class Row:
    index: int
    end: int = 0
    cells: dict[int, Cell] = field(default_factory=dict)  # by logged id
    long_draws: list[LongDraw] = field(default_factory=list)  # whose ids have no cells
    start: int = 0  # ids of the allocator's choice lie in start..end
    pieces: list[torch.Tensor] = field(default_factory=list)  # the last of them, until the next flush
    stored: int = 0  # where those begin


class RowTable:
    def __init__(self, device: torch.device, claim: Callable[[int], None]) -> None:
        self.device, self._claim = device, claim
        self.table = torch.zeros((0, 0), dtype=ROW, device=device)
        self.rows: dict[str | None, Row] = {}
        self._vacant: list[int] = []
        self._width = 0
        self._queued: dict[Cell, int] = {}

    def append(self, rid: str | None, ids: Ids) -> None:
        row, columns = self._extend(rid, count_of(ids))
        if isinstance(ids, torch.Tensor):
            row.stored = row.stored if row.pieces else columns.start
            row.pieces.append(ids)
            return
        self._give_cells(row, ids, columns)
        if len(self._queued) > QUEUE:
            self.flush()

    def append_long(self, rid: str | None, ids: Sequence[int], uploaded: torch.Tensor) -> None:
        row, columns = self._extend(rid, len(ids))
        row.long_draws.append(LongDraw(ids, uploaded, columns))

    def _extend(self, rid: str | None, count: int) -> tuple[Row, slice]:
        row = self.rows.get(rid)
        if row is None:
            row = self.rows[rid] = Row(self._vacant.pop() if self._vacant else len(self.rows))
        start, row.end = row.end, row.end + count
        if row.end > self._width:
            self._width = row.end
        return row, slice(start, row.end)

    def _give_cells(self, row: Row, ids: Sequence[int], columns: slice) -> None:
        cells = [(row.index, column) for column in range(columns.start, columns.stop)]
        row.cells.update(zip(ids, cells, strict=False))
        self._queued.update(zip(cells, ids, strict=False))

    def _cells(self, row: Row) -> dict[int, Cell]:
        """Of all its logged ids."""
        for draw in row.long_draws:
            self._give_cells(row, draw.ids, draw.columns)
        row.long_draws.clear()
        return row.cells

    def remove(self, rid: str | None, ids: Sequence[int]) -> Ids:
        """Take logged ids out of a row. Returns those that it held: as a tensor, if they are one whole long draw."""
        row = self.rows.get(rid)
        if row is None:
            return []
        whole = next((draw for draw in row.long_draws if draw.ids == ids), None) if row.long_draws else None
        held = self._remove_draw(row, whole) if whole else self._remove_cells(row, ids)
        if not (row.cells or row.long_draws):
            self._vacant.append(self.rows.pop(rid).index)
        return held

    def _remove_draw(self, row: Row, draw: LongDraw) -> torch.Tensor:
        row.long_draws.remove(draw)
        if draw.is_stored:
            self.table[row.index, draw.columns] = EMPTY
        return draw.uploaded

    def _remove_cells(self, row: Row, ids: Sequence[int]) -> list[int]:
        cells, queued = self._cells(row), self._queued
        held = [id_ for id_ in ids if id_ in cells]
        for id_ in held:
            if cell := cells.pop(id_, None):  # a faulty release may name it twice
                queued[cell] = EMPTY
        return held

    def logged(self, rid: str | None) -> Collection[int]:
        """The logged ids that a request holds."""
        return self._cells(self.rows[rid]).keys() if rid in self.rows else ()

    def pop(self, rid: str | None, count: int | None = None) -> torch.Tensor:
        """Take the first ids of the allocator's choice out of a row; all of them without `count`."""
        row = self.rows.get(rid)
        if row is None:
            return upload((), self.device)
        stop = row.end if count is None else min(row.start + count, row.end)
        if row.pieces and row.start == row.stored:  # none has reached the table
            ids = upload(row.pieces[0], self.device) if len(row.pieces) == 1 else joined(row.pieces, self.device)
            if stop < row.end:
                row.pieces, row.stored = [ids[stop - row.start :]], stop
                ids = ids[: stop - row.start]
        else:
            self.flush()
            cells = self.table[row.index, row.start : stop]
            ids = cells.to(INDEX)
            cells.zero_()
        row.start = stop
        if stop == row.end:
            self._vacant.append(self.rows.pop(rid).index)
        return ids

    def drop(self, rid: str | None) -> None:
        if logged := self.logged(rid):
            self.remove(rid, list(logged))
        elif rid in self.rows:
            self.pop(rid)

    def flush(self) -> None:
        self._grow()
        if self._queued:
            rows, columns = (upload(indices, self.device) for indices in zip(*self._queued, strict=True))
            self.table[rows, columns] = upload(self._queued.values(), self.device).to(ROW)
            self._queued = {}
        for row in self.rows.values():
            if row.pieces:
                self.table[row.index, row.stored : row.end] = joined(row.pieces, self.device)
                row.pieces = []
            for draw in row.long_draws:
                if not draw.is_stored:
                    self.table[row.index, draw.columns], draw.is_stored = draw.uploaded, True

    def _grow(self) -> None:
        """To twice what is needed, along each side that is too short."""
        height, width = self.table.shape
        rows_needed = len(self.rows) + len(self._vacant)
        new_height = 2 * rows_needed if rows_needed > height else height
        new_width = 2 * self._width if self._width > width else width
        if (new_height, new_width) != (height, width):
            self._claim((new_height * new_width - height * width) * ROW.itemsize)
            grown = torch.zeros((new_height, new_width), dtype=ROW, device=self.device)
            grown[:height, :width] = self.table
            self.table = grown

    def held(self) -> torch.Tensor:
        self.flush()
        return self.table[self.table != EMPTY].to(INDEX)

    def holders_of(self, ids: Sequence[int]) -> dict[int, list[str | None]]:
        """A request comes once for each time that its row has the id."""
        self.flush()
        is_wanted = torch.isin(self.table, upload(ids, self.device).to(ROW))
        rid_of = {row.index: rid for rid, row in self.rows.items()}
        holders: dict[int, list[str | None]] = {id_: [] for id_ in ids}
        for index, id_ in zip(is_wanted.nonzero()[:, 0].tolist(), self.table[is_wanted].tolist(), strict=True):
            holders[id_].append(rid_of.get(index))
        return holders
