"""One rank's pools, request table and tree: operations in, and an audit of their own tensors out."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvforensics.parsers.errors import InputError

from ..model.pools import FOLLOWED, KV, MAMBA, Counts, InTree
from ..ownership.operations import Do, Holder, Op
from .allocators import Allocator
from .audit import Audit, spell_holder
from .backends import Backend
from .buffers import Buffer
from .failures import TooLittleMemoryError
from .layout import Layout
from .radix import Key
from .rows import RowTable
from .tensors import INDEX, Ids, count_of, joined, upload

# Each owner writes a pattern of its own. These two are taken.
NOBODY, TREE = 0, 1
LONG_DRAW = 64  # logged ids, from which a tensor is quicker than a queue
MAX_BATCH = 1 << 24
MAX_MISREADS = 8  # reported for a pool
NAME_MODULUS = 2**61 - 1  # a prime, to fit a request id into an index


@dataclass
class DevicePool:
    allocator: Allocator
    buffer: Buffer
    table: RowTable


@dataclass
class Budget:
    """Apart from its engine: tables that pointed back at one would keep every rank's tensors until a collection."""

    device: torch.device
    free: int | None  # bytes
    claimed: int = 0

    def claim(self, size: int) -> None:
        self.claimed += size
        if self.free is not None and self.claimed > self.free:
            raise TooLittleMemoryError(self.claimed, self.device, self.free)


class State(NamedTuple):
    node: Any  # that holds it
    slot: torch.Tensor


class Lock(NamedTuple):
    key: Key
    node: Any


@dataclass
class Slips:
    """Who made the calls that no sound server makes. The tensors keep the effect of these, and not the caller."""

    releases: dict[tuple[str, int], list[Holder]] = field(default_factory=lambda: defaultdict(list))  # by pool and id
    unlocks: dict[int, list[Holder]] = field(default_factory=lambda: defaultdict(list))  # by the path's last page
    locks: dict[int, list[Holder]] = field(default_factory=lambda: defaultdict(list))  # left at a request's end


class Engine:
    def __init__(
        self,
        layout: Layout,
        device: str | torch.device = "cpu",
        backend: Backend | None = None,
        memory: int | None = None,
    ) -> None:
        """`memory` is how many bytes the device has free."""
        self.layout = layout
        self.device = torch.device(device)
        self.backend = backend or Backend()
        self._memory = memory
        self._writers = {NOBODY: "nobody", TREE: "the tree"}  # by pattern
        self._patterns: dict[str | None, int] = {}
        self._forced = 0
        self.pools: dict[str, DevicePool] = {}
        self.reset()

    def reset(self) -> None:
        self._forced = self.forced
        self.pools = {}
        budget = Budget(self.device, self._memory)
        budget.claim(self.layout.bytes_needed)
        for name, (size, width) in self.layout.shapes.items():
            allocator = self.backend.allocator(name, self.layout.allocator, size, self.layout.page_size, self.device)
            self.pools[name] = DevicePool(allocator, allocator.buffer(width), RowTable(self.device, budget.claim))
        self.tree = self.backend.tree(self.layout.page_size, self.device)
        self.states: dict[int, State] = {}  # by Mamba slot
        self.locks: dict[Holder, list[Lock]] = {}
        self.slips = Slips()

    def _pattern(self, rid: str | None) -> int:
        if rid not in self._patterns:
            self._patterns[rid] = len(self._writers)
            self._writers[self._patterns[rid]] = spell_holder(rid)
        return self._patterns[rid]

    def writers(self, pool: str, ids: torch.Tensor) -> list[Holder]:
        """The request whose pattern each id holds, or None."""
        holders = {pattern: holder for holder, pattern in self._patterns.items()}
        return [holders.get(pattern) for pattern in self.pools[pool].buffer.patterns(ids)]

    @property
    def forced(self) -> int:
        """How many operations overrode an allocator's or the tree's own choice."""
        for pool in self.pools.values():
            pool.allocator.free_ids()  # applies the queued ones
        return self._forced + sum(pool.allocator.forced for pool in self.pools.values())

    def apply(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if action := ACTIONS.get(op.do):
                action(self, op)

    def draw(self, pool: str, rid: str | None, ids: Sequence[int] | int) -> None:
        """These ids, or this many of the allocator's choice, evicting as the scheduler would."""
        own = self.pools[pool]
        drawn: Ids | None
        if isinstance(ids, int):
            drawn = self._let_it_choose(pool, ids)
            if drawn is None:
                return
            own.table.append(rid, drawn)
        elif len(ids) >= LONG_DRAW:
            drawn = upload(ids, self.device)
            own.allocator.take_long(ids, drawn)
            own.table.append_long(rid, ids, drawn)
        else:
            drawn = ids
            own.allocator.take(ids)
            own.table.append(rid, ids)
        own.buffer.write(drawn, self._pattern(rid))

    def _let_it_choose(self, pool: str, count: int) -> torch.Tensor | None:
        allocator = self.pools[pool].allocator
        if FOLLOWED[pool].in_tree is InTree.AS_PATH and (lacking := count - allocator.available()) > 0:
            self._free_evicted(self.tree.evict(lacking))
        return allocator.alloc(count) if count else None

    def release(self, pool: str, rid: str | None, ids: Sequence[int] | None = None) -> None:
        """Free these ids whether or not the request holds them, or else all that the allocator chose for it."""
        own = self.pools[pool]
        held = own.table.pop(rid) if ids is None else own.table.remove(rid, ids)
        pattern = self._pattern(rid)
        own.buffer.read(held, pattern, pattern)
        freed = held
        if ids is not None and not isinstance(held, torch.Tensor):
            freed = ids
            if len(ids) > len(distinct := set(held)):
                for id_ in Counter(ids) - Counter(distinct):  # not held, or named twice
                    self.slips.releases[pool, id_].append(rid)
        if count_of(freed):
            own.allocator.free(freed)

    def insert(self, rid: str | None, key: Key, ids: Sequence[int] | int, unseen: bool = False) -> None:
        """Hand pages to the tree as the end of a path: these, or the first so many that the request holds.

        `unseen` first draws those of them whose draw lies before the start of the log.
        """
        kv, pattern = self.pools[KV.name], self._pattern(rid)
        held: Ids
        if isinstance(ids, int):
            held = pages = kv.table.pop(rid, ids)
            key = key[: len(key) - ids + len(pages)]  # a full pool may have given it fewer
        else:
            if unseen and (undrawn := [id_ for id_ in ids if id_ not in kv.table.logged(rid)]):
                self.draw(KV.name, rid, undrawn)
            held = kv.table.remove(rid, ids)
            pages = held if isinstance(held, torch.Tensor) else upload(ids, self.device)
        kv.buffer.read(held, pattern, pattern)
        kv.buffer.write(held, TREE)
        if len(pages):
            duplicates = self.tree.insert(key, pages) - (len(key) - len(pages))
            if duplicates > 0:
                kv.allocator.free(pages[:duplicates])

    def lock(self, rid: str | None, key: Key, fill: bool = False) -> None:
        """`fill` first caches whatever the tree lacks of the prefix, for a hit whose history was not logged."""
        node, length = self.tree.match(key)
        if fill and length < len(key):
            self.tree.lock(node)
            self.draw(KV.name, rid, len(key) - length)
            self.insert(rid, key, len(key) - length)
            self.tree.unlock(node)
            node, _ = self.tree.match(key)
        elif not fill:
            self.pools[KV.name].buffer.read(key[:length], TREE, self._pattern(rid))
        self.tree.lock(node)
        self.locks.setdefault(rid, []).append(Lock(key, node))

    def unlock(self, rid: str | None, key: Key) -> None:
        own = self.locks.get(rid, [])
        if lock := next((lock for lock in own if lock.key[-1] == key[-1]), None):
            own.remove(lock)
            node = lock.node
        else:
            node, _ = self.tree.match(key)
            self.slips.unlocks[key[-1]].append(rid)
        self.tree.unlock(node)

    def evict(self, key: Key, count: int) -> None:
        evicted, was_forced = self.tree.evict_path(key, count)
        if was_forced:
            self._forced += 1
        self._free_evicted(evicted)

    def _free_evicted(self, evicted: list[torch.Tensor]) -> None:
        for pages in evicted:
            self.pools[KV.name].buffer.read(pages, TREE, TREE)
            self.pools[KV.name].allocator.free(pages)

    def anchor(self, rid: str | None, slot: int, key: Key = ()) -> None:
        """A node takes a Mamba slot. Without a key, as in the slot trail, the root stands for the unknown node."""
        mamba, pattern = self.pools[MAMBA.name], self._pattern(rid)
        if held := mamba.table.remove(rid, [slot]):
            mamba.buffer.read(held, pattern, pattern)
            mamba.buffer.write(held, TREE)
        self.states[slot] = State(self.tree.find(key), upload([slot], self.device))

    def evict_state(self, slot: int) -> None:
        if self.states.pop(slot, None):
            self.pools[MAMBA.name].buffer.read([slot], TREE, TREE)
            self.pools[MAMBA.name].allocator.free([slot])

    def copy(self, rid: str | None, slot: int) -> None:
        """A request resumes from the tree's state in a slot."""
        self.pools[MAMBA.name].buffer.read([slot], TREE, self._pattern(rid))

    def finish(self, rid: str | None) -> None:
        """The request is gone. Whatever it still held or locked stays as it is, with nobody to release it."""
        for pool in self.pools.values():
            pool.table.drop(rid)
        for lock in self.locks.pop(rid, ()):
            self.slips.locks[lock.key[-1]].append(rid)

    def batch(self, members: Sequence[tuple[str, int, int]]) -> torch.Tensor:
        """The index tensor of a forward pass: one row of (request, position) for each token."""
        if sum(abs(rows) for _, _, rows in members) > MAX_BATCH:
            raise InputError(f"a batch of more than {MAX_BATCH:,} rows cannot be replayed")
        parts = [torch.empty((0, 2), dtype=INDEX, device=self.device)]
        for rid, start, rows in members:
            positions = torch.arange(start, start + max(rows, 0), dtype=INDEX, device=self.device)
            name = int.from_bytes(rid.encode(errors="replace"), "big") % NAME_MODULUS
            parts.append(torch.stack((torch.full_like(positions, name), positions), 1))
        return torch.cat(parts)

    def figures(self) -> dict[str, int]:
        """What the server's counters would say of this state."""
        evictable, protected = self.tree.sizes()
        figures = {}
        for name, pool in FOLLOWED.items():
            ids = {
                Counts.FREE: self.pools[name].allocator.available(),
                Counts.EVICTABLE: evictable,
                Counts.PROTECTED: protected,
                Counts.CACHED: len(self.states),
            }
            for counter, counts in pool.counters.items():
                figures[counter] = ids[counts] * pool.page_size(self.layout.page_size)
        return figures

    def counters(self) -> tuple[int, ...]:
        """The `figures`, in the order of the pool table."""
        return tuple(self.figures().values())

    def cached(self, in_tree: InTree | None) -> torch.Tensor:
        if in_tree is InTree.AS_PATH:
            return joined(map(self.tree.pages, self.tree.nodes()), self.device)
        attached = {self.tree.root, *self.tree.nodes()} if in_tree is InTree.AS_STATE else set()
        return joined((state.slot for state in self.states.values() if state.node in attached), self.device)

    def audit(self, pools: Iterable[str] = FOLLOWED) -> Audit:
        audit = Audit()
        for name in pools:
            pool, own = FOLLOWED[name], self.pools[name]
            audit.add_pool(pool, own.allocator, own.table, self.cached(pool.in_tree))
        audit.add_locks(self.tree, (lock.node for held in self.locks.values() for lock in held), self.device)
        return audit

    def corruption(self) -> list[str]:
        """Reads that found another owner's pattern, once every live request has read its own back."""
        lines = []
        for name, own in self.pools.items():
            for rid in own.table.rows:
                own.buffer.read(list(own.table.logged(rid)), self._pattern(rid), self._pattern(rid))
            pool = FOLLOWED[name]
            what = "state" if pool.in_tree is InTree.AS_STATE else "data"
            for misread in own.buffer.misreads()[:MAX_MISREADS]:
                reader, writer = self._writers[misread.reader], self._writers[misread.writer]
                lines.append(f"{reader} read the {what} that {writer} wrote in {name} {pool.id_noun} {misread.id}")
        return lines


def _evict(engine: Engine, op: Op) -> None:
    if FOLLOWED[op.pool].in_tree is InTree.AS_STATE:
        engine.evict_state(op.ids[0])
    else:
        engine.evict(op.key, op.pages)


ACTIONS: dict[Do, Callable[[Engine, Op], object]] = {
    Do.DRAW: lambda engine, op: engine.draw(op.pool, op.rid, op.ids or op.pages),
    Do.RELEASE: lambda engine, op: engine.release(op.pool, op.rid, op.ids or None),
    Do.INSERT: lambda engine, op: engine.insert(op.rid, op.key, op.ids or op.pages, unseen=op.invented),
    Do.ANCHOR: lambda engine, op: engine.anchor(op.rid, op.ids[0], op.key),
    Do.MATCH: lambda engine, op: engine.tree.match(op.key),
    Do.LOCK: lambda engine, op: engine.lock(op.rid, op.key, fill=op.invented),
    Do.UNLOCK: lambda engine, op: engine.unlock(op.rid, op.key),
    Do.EVICT: _evict,
    Do.COPY: lambda engine, op: engine.copy(op.rid, op.ids[0]),
    Do.FINISH: lambda engine, op: engine.finish(op.rid),
    Do.RESET: lambda engine, _: engine.reset(),
}
