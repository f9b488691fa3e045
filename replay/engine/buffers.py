"""The memory behind a pool. Each owner writes its own pattern and reads it back, so sharing shows as corruption."""

from collections.abc import Sequence

import torch

from kvforensics.replay.engine.tensors import INDEX, PATTERN, Ids, upload

QUEUE = 1 << 16
SHIFT, NO_MISREAD = 32, 2**63 - 1


class Buffer:
    """Host ids are queued, and written and then read in one step each, until an id comes up a second time.

    Device ids are written and read at once. What was read is compared in batches.
    """

    def __init__(self, ids: int, width: int, device: torch.device) -> None:
        self.device, self.width = device, width
        self.data = self._allocate(ids)
        self._firsts = self.data[:, 0]
        # For each id, its oldest misreader, shifted, and the writer that it found.
        self._misread = torch.full((ids,), NO_MISREAD, dtype=INDEX, device=device)
        self._touched: set[int] = set()
        self._writes: tuple[list[int], list[int]] = ([], [])
        self._reads: tuple[list[int], list[int], list[int]] = ([], [], [])
        self._loaded: list[tuple[torch.Tensor, torch.Tensor, int, int, int]] = []
        self._unchecked = 0

    def write(self, ids: Ids, pattern: int) -> None:
        if isinstance(ids, torch.Tensor):
            self._apply_queued()
            self._fill(upload(ids, self.device), pattern)
            return
        if len(self._touched) > QUEUE or not self._touched.isdisjoint(ids):
            self._apply_queued()
        self._touched.update(ids)
        self._writes[0].extend(ids)
        self._writes[1].extend([pattern] * len(ids))

    def read(self, ids: Ids, expected: int, reader: int) -> None:
        if isinstance(ids, torch.Tensor):
            self._apply_queued()
            ids, count = upload(ids, self.device), ids.numel()
            self._loaded.append((ids, self._load(ids), count, expected, reader))
            self._unchecked += count + 1
        else:
            self._touched.update(ids)
            self._reads[0].extend(ids)
            self._reads[1].extend([expected] * len(ids))
            self._reads[2].extend([reader] * len(ids))
        if self._unchecked + len(self._reads[0]) > QUEUE:
            self.flush()

    def flush(self) -> None:
        self._apply_queued()
        if self._loaded:
            ids, seen, counts, *patterns = zip(*self._loaded, strict=True)
            read = torch.repeat_interleave(upload(counts, self.device), output_size=sum(counts))
            expected, readers = (upload(column, self.device).index_select(0, read) for column in patterns)
            self._compare(torch.cat(ids), torch.cat(seen), expected, readers)
            self._loaded, self._unchecked = [], 0

    def _apply_queued(self) -> None:
        if not self._touched:
            return
        if self._writes[0]:
            self._store(*(upload(column, self.device) for column in self._writes))
        if self._reads[0]:
            ids, expected, readers = (upload(column, self.device) for column in self._reads)
            self._compare(ids, self._load(ids), expected, readers)
        self._touched, self._writes, self._reads = set(), ([], []), ([], [], [])

    def misreads(self) -> list[tuple[int, int, int]]:
        """Each id that was read with another's pattern in it, with the reader's and the writer's."""
        self.flush()
        ids = (self._misread != NO_MISREAD).nonzero()
        return [(id_, *divmod(both, 1 << SHIFT)) for id_, both in torch.cat((ids, self._misread[ids]), 1).tolist()]

    def _compare(self, ids: torch.Tensor, seen: torch.Tensor, expected: torch.Tensor, readers: torch.Tensor) -> None:
        both = (readers << SHIFT).add_(seen).masked_fill_(seen == expected, NO_MISREAD)
        self._misread.scatter_reduce_(0, ids, both, "amin")

    def _fill(self, ids: torch.Tensor, pattern: int) -> None:
        self.data.index_fill_(0, ids, pattern)

    def _allocate(self, ids: int) -> torch.Tensor:
        return torch.zeros((ids, self.width), dtype=PATTERN, device=self.device)

    def _store(self, ids: torch.Tensor, patterns: torch.Tensor) -> None:
        self.data[ids] = patterns.to(PATTERN)[:, None]

    def _load(self, ids: torch.Tensor) -> torch.Tensor:
        """An owner always writes the whole of an id, so its first value tells."""
        return self._firsts.index_select(0, ids)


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

    def _fill(self, ids: torch.Tensor, pattern: int) -> None:
        self._store(ids, torch.full_like(ids, pattern))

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
        return seen[:, 0]
