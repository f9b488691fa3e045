"""Five generations of allocator. None reports misuse, and each fails under a double free in its own way."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence

import torch

from .buffers import Buffer, ElasticBuffer
from .tensors import INDEX, ROW, Ids, count_of, joined, upload


class Allocator(ABC):
    """Hands out `size` ids, from 1. An id is a page, a token where a page holds one, or a slot."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.forced = 0  # calls of `take` that overrode the allocator's choice; final after `free_ids`

    def buffer(self, width: int) -> Buffer:
        return Buffer(self.size + 1, width, self.device)

    def _count_if_forced(self, ids: Sequence[int], own_choice: list[int]) -> None:
        if sorted(ids) != sorted(own_choice):
            self.forced += 1

    @abstractmethod
    def available(self) -> int:
        """What the allocator believes to be free."""

    @abstractmethod
    def alloc(self, count: int) -> torch.Tensor | None:
        """Its own choice of ids, or None if it has too few."""

    @abstractmethod
    def take(self, ids: Sequence[int]) -> None:
        """Allocate exactly these ids, as a log says it did."""

    def take_long(self, ids: Sequence[int], uploaded: torch.Tensor) -> None:
        """`take`, for ids that are on the device too."""
        self.take(ids)

    @abstractmethod
    def free(self, ids: Ids) -> None: ...

    @abstractmethod
    def free_ids(self) -> torch.Tensor:
        """Every id that it could hand out, as often as it could."""


class FreeList(Allocator):
    """First in, first out. An id freed twice is listed twice.

    The list is kept in segments, so that a release copies nothing. Steered draws are queued, and cut out of it on
    the device in one step.
    """

    last_in_first_out = False

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self._segments: deque[Ids] = deque([torch.arange(1, size + 1, dtype=INDEX, device=device)])
        self._available = size
        self._pushed = 0  # ids freed since the queue was last applied
        self._taken: list[Ids] = []
        self._lengths: list[int] = []  # of each queued draw
        self._pushed_before: list[int] = []  # `_pushed` at the time of each

    def available(self) -> int:
        return self._available

    def alloc(self, count: int) -> torch.Tensor | None:
        self._settle()
        if count > self._available:
            return None
        self._available -= count
        parts = [self._segments.popleft()]
        length = count_of(parts[0])
        # Joining all of a FIFO list pays, since the whole is then used up before the next join.
        while length < count or (len(parts) > 1 and self._segments and not self.last_in_first_out):
            parts.append(self._segments.popleft())
            length += count_of(parts[-1])
        head = upload(parts[0], self.device) if len(parts) == 1 else joined(parts, self.device)
        drawn, rest = head.split_with_sizes((count, length - count))
        self._segments.appendleft(rest)
        return drawn

    def take(self, ids: Ids) -> None:
        count = count_of(ids)
        self._taken.append(ids)
        self._lengths.append(count)
        self._pushed_before.append(self._pushed)
        self._available -= count

    def take_long(self, ids: Sequence[int], uploaded: torch.Tensor) -> None:
        self.take(uploaded)

    def free(self, ids: Ids) -> None:
        if self.last_in_first_out:
            self._segments.appendleft(ids)
        else:
            self._segments.append(ids)
        count = count_of(ids)
        self._available += count
        self._pushed += count

    def free_ids(self) -> torch.Tensor:
        self._settle()
        queue = joined(self._segments, self.device)
        self._segments = deque([queue])
        return queue

    def _settle(self) -> None:
        """Applies the queued draws."""
        if not self._taken:
            return
        queue, taken = joined(self._segments, self.device), joined(self._taken, self.device)
        is_its_own_choice = not self.last_in_first_out and torch.equal(queue[: len(taken)], taken)
        self._segments = deque([queue[len(taken) :].clone() if is_its_own_choice else self._cut_out(taken, queue)])
        self._available = len(self._segments[0])
        self._pushed = 0
        self._taken, self._lengths, self._pushed_before = [], [], []

    def _cut_out(self, taken: torch.Tensor, queue: torch.Tensor) -> torch.Tensor:
        """The list without the queued draws. Counts those that were forced."""
        draws = torch.arange(len(self._lengths), dtype=INDEX, device=self.device)
        draw_of_id = draws.repeat_interleave(upload(self._lengths, self.device), output_size=len(taken))
        found, places = self._find(taken, queue)
        never = len(draws)
        drawn_by = torch.full_like(queue, never).index_put_((places,), draw_of_id[found])

        # A draw was the allocator's own choice if nothing that stood ahead of it in the list outlived it.
        front = torch.zeros_like(draws)
        if self.last_in_first_out:  # what was freed after it was not yet ahead of it
            front = self._pushed - upload(self._pushed_before, self.device)
        back = torch.full_like(draws, -1).scatter_reduce_(0, draw_of_id[found], places, "amax")
        self.forced += int(((_range_max(drawn_by, front, back) > draws) | (back < front)).sum())
        return queue[drawn_by == never]

    def _find(self, taken: torch.Tensor, queue: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The indexes of the taken ids that the list has, and their places in it.

        The nth draw of an id takes the nth copy of it to have entered the list.
        """
        oldest_first = queue.flip(0) if self.last_in_first_out else queue
        listed, places = oldest_first.sort(stable=True)
        if self.last_in_first_out:
            places = len(queue) - 1 - places
        wanted, indexes = taken.sort(stable=True)
        nth = torch.arange(len(wanted), dtype=INDEX, device=self.device) - torch.searchsorted(wanted, wanted)
        copy = torch.searchsorted(listed, wanted) + nth
        found = (copy < len(listed)).nonzero()[:, 0]
        found = found[listed[copy[found]] == wanted[found]]
        return indexes[found], places[copy[found]]


def _range_max(values: torch.Tensor, first: torch.Tensor, last: torch.Tensor) -> torch.Tensor:
    """The largest of values[first..last] for each pair, by windows that double."""
    result, span = torch.full_like(first, -1), 1
    while len(values):
        edge = len(values) - 1
        ends = torch.maximum(values[first.clamp(0, edge)], values[(last - span + 1).clamp(0, edge)])
        result = torch.where(last - first + 1 >= span, ends, result)
        values, span = torch.maximum(values[:-span], values[span:]), 2 * span
    return result


class Paged(FreeList):
    """Last in, first out between calls. One call sorts and de-duplicates; a page freed by two is listed twice."""

    last_in_first_out = True

    def free(self, ids: Ids) -> None:
        # Device ids come from `alloc`, so they are distinct, and `unique` would wait for the device.
        super().free(ids.sort().values if isinstance(ids, torch.Tensor) else sorted(set(ids)))


class RefCount(Allocator):
    """A count for each id, lowest free id first. A double free takes the count to -1, and the id is lost."""

    def __init__(self, size: int, device: torch.device, first_id: int = 1) -> None:
        super().__init__(size, device)
        self.first_id = first_id  # the original reserves no id, and starts at 0
        self.counts = torch.zeros(size, dtype=torch.int16, device=device)

    def available(self) -> int:
        return int((self.counts == 0).sum())

    def alloc(self, count: int) -> torch.Tensor | None:
        ids = self.free_ids()[:count]
        if len(ids) < count:
            return None
        self.counts[ids - self.first_id] += 1
        return ids.to(ROW)

    def take(self, ids: Sequence[int]) -> None:
        self._count_if_forced(ids, self.free_ids()[: len(ids)].tolist())
        self.counts[upload(ids, self.device) - self.first_id] += 1

    def free(self, ids: Ids) -> None:
        self.counts[upload(ids, self.device) - self.first_id] -= 1

    def free_ids(self) -> torch.Tensor:
        return (self.counts == 0).nonzero()[:, 0] + self.first_id


class Bitmap(Allocator):
    """A flag for each id, a counter, and a prefetch buffer. A double free inflates the counter and nothing else."""

    PREFETCH = 512

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self.flags = torch.arange(size + 1, dtype=INDEX, device=device) > 0
        self.counter = size
        self.prefetched = torch.empty(0, dtype=ROW, device=device)

    def available(self) -> int:
        return self.counter + len(self.prefetched)

    def alloc(self, count: int) -> torch.Tensor | None:
        if (lacking := count - len(self.prefetched)) > 0:
            more = self.flags.nonzero()[: max(lacking, self.PREFETCH), 0]
            if len(more) < lacking:
                return None
            self.flags[more] = False
            self.counter -= len(more)
            self.prefetched = torch.cat((self.prefetched, more.to(ROW)))
        ids, self.prefetched = self.prefetched[:count], self.prefetched[count:]
        return ids

    def take(self, ids: Sequence[int]) -> None:
        self._count_if_forced(ids, self.free_ids()[: len(ids)].tolist())
        wanted = upload(ids, self.device)
        self.prefetched = self.prefetched[~torch.isin(self.prefetched, wanted)]
        self.counter -= int(self.flags[wanted].sum())
        self.flags[wanted] = False

    def free(self, ids: Ids) -> None:
        self.flags[upload(ids, self.device)] = True
        self.counter += len(ids)

    def free_ids(self) -> torch.Tensor:
        return torch.cat((self.prefetched.to(INDEX), self.flags.nonzero()[:, 0]))


class Elastic(Allocator):
    """After kvcached: bookkeeping on the host, and memory only behind the blocks in use.

    A double free lists an id twice, so its block may be unmapped under a live owner. One into a block that is
    already unmapped is dropped.
    """

    BLOCK = 256

    def __init__(self, size: int, device: torch.device) -> None:
        super().__init__(size, device)
        self.memory = ElasticBuffer(0, 1, device, self.BLOCK)
        self._open: dict[int, list[int]] = {}  # mapped block -> its free ids
        self._unmapped = dict.fromkeys(range(size // self.BLOCK + 1))
        self._available = size

    def buffer(self, width: int) -> Buffer:
        self.memory = ElasticBuffer(self.size + 1, width, self.device, self.BLOCK)
        return self.memory

    def _ids(self, block: int) -> range:
        return range(max(block * self.BLOCK, 1), min((block + 1) * self.BLOCK, self.size + 1))

    def _next(self, count: int) -> list[int]:
        """Mapped blocks are filled before another is mapped."""
        ids: list[int] = []
        for free in (*self._open.values(), *map(self._ids, self._unmapped)):
            if len(ids) >= count:
                break
            ids += free[: count - len(ids)]
        return ids

    def available(self) -> int:
        return self._available

    def alloc(self, count: int) -> torch.Tensor | None:
        if count > self._available:
            return None
        ids = self._next(count)
        self.take(ids)
        return upload(ids, self.device)

    def take(self, ids: Sequence[int]) -> None:
        self._count_if_forced(ids, self._next(len(ids)))
        for id_ in ids:
            if (block := id_ // self.BLOCK) not in self._open:
                del self._unmapped[block]
                self._open[block] = list(self._ids(block))
                self.memory.map(block)
            if id_ in self._open[block]:
                self._open[block].remove(id_)
                self._available -= 1

    def free(self, ids: Ids) -> None:
        for id_ in dict.fromkeys(ids.tolist() if isinstance(ids, torch.Tensor) else ids):
            if (block := id_ // self.BLOCK) in self._open:
                self._open[block].append(id_)
                self._available += 1
                if len(self._open[block]) >= len(self._ids(block)):
                    del self._open[block]
                    self._unmapped[block] = None
                    self.memory.unmap(block)

    def free_ids(self) -> torch.Tensor:
        return upload(self._next(2 * self.size), self.device)


ALLOCATORS: dict[str, Callable[[int, torch.device], Allocator]] = {
    "refcount": RefCount,
    "bitmap": Bitmap,
    "freelist": FreeList,
    "paged": Paged,
    "elastic": Elastic,
}
