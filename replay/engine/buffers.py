"""The memory behind a pool. Each owner writes its own pattern and reads it back, so sharing shows as corruption."""

from collections.abc import Sequence

import torch

from kvforensics.replay.engine.tensors import INDEX, PATTERN, Ids, upload

QUEUE = 1 << 16


class Buffer:
    """Host ids are queued, and written and then read in one step each, until an id comes up a second time."""

    def __init__(self, ids: int, width: int, device: torch.device) -> None:
        self.device, self.width = device, width
        self.data = self._allocate(ids)
        # For each id, the reader and the writer of its first misread. The last entry takes the good reads.
        self._misread = torch.zeros((ids + 1, 2), dtype=PATTERN, device=device)
        self._touched: set[int] = set()
        self._writes: tuple[list[int], list[int]] = ([], [])
        self._reads: tuple[list[int], list[int], list[int]] = ([], [], [])

    def write(self, ids: Ids, pattern: int) -> None:
        if isinstance(ids, torch.Tensor):
            self.flush()
            self._store(ids.to(INDEX), self._filled(ids, pattern))
            return
        if len(self._touched) > QUEUE or not self._touched.isdisjoint(ids):
            self.flush()
        self._touched.update(ids)
        self._writes[0].extend(ids)
        self._writes[1].extend([pattern] * len(ids))

    def read(self, ids: Ids, expected: int, reader: int) -> None:
        if isinstance(ids, torch.Tensor):
            self.flush()
            self._compare(ids.to(INDEX), self._filled(ids, expected), self._filled(ids, reader))
            return
        self._touched.update(ids)
        self._reads[0].extend(ids)
        self._reads[1].extend([expected] * len(ids))
        self._reads[2].extend([reader] * len(ids))
        if len(self._reads[0]) > QUEUE:
            self.flush()

    def flush(self) -> None:
        if self._writes[0]:
            self._store(*(upload(column, self.device) for column in self._writes))
        if self._reads[0]:
            self._compare(*(upload(column, self.device) for column in self._reads))
        self._touched, self._writes, self._reads = set(), ([], []), ([], [], [])

    def misreads(self) -> list[tuple[int, int, int]]:
        """Each id that was read with another's pattern in it, with the reader's and the writer's."""
        self.flush()
        ids = self._misread[:-1, 0].nonzero()
        return [(id_, reader, writer) for id_, reader, writer in torch.cat((ids, self._misread[ids[:, 0]]), 1).tolist()]

    def _filled(self, ids: torch.Tensor, pattern: int) -> torch.Tensor:
        return torch.full(ids.shape, pattern, dtype=PATTERN, device=self.device)

    def _compare(self, ids: torch.Tensor, expected: torch.Tensor, readers: torch.Tensor) -> None:
        seen = self._load(ids)
        first = (seen != expected[:, None]).any(1) & (self._misread[ids, 0] == 0)
        self._misread[ids.masked_fill(~first, -1)] = torch.stack((readers.to(PATTERN), seen[:, 0]), 1)

    def _allocate(self, ids: int) -> torch.Tensor:
        return torch.zeros((ids, self.width), dtype=PATTERN, device=self.device)

    def _store(self, ids: torch.Tensor, patterns: torch.Tensor) -> None:
        self.data[ids] = patterns.to(PATTERN)[:, None]

    def _load(self, ids: torch.Tensor) -> torch.Tensor:
        return self.data[ids]


class ElasticBuffer(Buffer):
    """Memory in blocks of `block` ids, each of which exists only while the allocator has it mapped."""

    def __init__(self, ids: int, width: int, device: torch.device, block: int) -> None:
        super().__init__(ids, width, device)
        self.block = block
        self.mapped: dict[int, torch.Tensor] = {}

    def map(self, number: int) -> None:
        self.flush()
        self.mapped[number] = torch.zeros((self.block, self.width), dtype=PATTERN, device=self.device)

    def unmap(self, number: int) -> None:
        self.flush()
        del self.mapped[number]

    def _allocate(self, ids: int) -> torch.Tensor:
        return super()._allocate(0)

    def _by_block(self, ids: torch.Tensor) -> Sequence[tuple[torch.Tensor, torch.Tensor]]:
        numbers = ids // self.block
        return [(self.mapped[n], numbers == n) for n in set(numbers.tolist()) if n in self.mapped]

    def _store(self, ids: torch.Tensor, patterns: torch.Tensor) -> None:
        for memory, inside in self._by_block(ids):
            memory[ids[inside] % self.block] = patterns[inside].to(PATTERN)[:, None]

    def _load(self, ids: torch.Tensor) -> torch.Tensor:
        seen = super()._allocate(len(ids))  # unmapped memory reads as nobody's
        for memory, inside in self._by_block(ids):
            seen[inside] = memory[ids[inside] % self.block]
        return seen
