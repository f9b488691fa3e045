"""What an exact ledger keeps for each pool, and the faults that it finds there."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Fault:
    kind: str
    pool: str
    ids: list[int]
    rids: list[str | None]
    cited: list[tuple[str, int]]  # the first is where the bad state began, unless `began` says otherwise
    row: int  # where it shows
    detail: str | None = None
    began: int | None = None
    sure: bool = True


class Releases:
    """Each id's latest release, as its row and request. Few traces ever ask, so the index is built on demand."""

    def __init__(self) -> None:
        self._index: dict[int, tuple[int, str | None]] = {}
        self._pending: list[tuple[array[int], int, str | None]] = []

    def add(self, ids: list[int], row: int, rid: str | None) -> None:
        self._pending.append((array("i", ids), row, rid))

    def latest(self) -> dict[int, tuple[int, str | None]]:
        for ids, row, rid in self._pending:
            self._index.update(dict.fromkeys(ids, (row, rid)))
        self._pending.clear()
        return self._index


@dataclass
class Pool:
    size: int | None = None  # in ids
    out: int = 0  # draws less releases, as the allocator counts them
    owner: dict[int, str | None] = field(default_factory=dict)
    held: dict[str | None, dict[int, int]] = field(default_factory=lambda: defaultdict(dict))  # id -> row of the draw
    released: Releases = field(default_factory=Releases)
    tainted: set[int] = field(default_factory=set)  # already part of a fault
