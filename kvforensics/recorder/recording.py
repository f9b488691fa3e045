"""One scheduler's recording. Each method wraps one call of SGLang's, runs it exactly once, and queues what it did.

A method gets the call, then its arguments, the named ones last.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from . import host, lines, swaps
from .batches import Batch
from .callers import Caller, caller, caller_for, token
from .census import Census
from .guard import Call, Guard
from .holders import row_of
from .lives import Lives
from .pools import Pools
from .setups import Scope, unknown_holders
from .snapshots import Snapshot
from .trees import Tips
from .writer import Entry, Writer, line, report


class Recording:
    def __init__(self, scheduler: Any, writer: Writer) -> None:
        self.writer, self.guard = writer, Guard(self._failed)
        self.scope = Scope.LEDGER
        self.pools = Pools(scheduler)
        self.watched = {*self.pools.names, id(self.pools.tree)}
        self.page = self.pools.page_size("kv")
        self.tips = Tips(self.pools.tree, self.page)
        self.lives = Lives(
            self.put, self.gap, writer.hurry, knows_all_holders=not unknown_holders(scheduler, self.pools)
        )
        self.census = Census(scheduler, self.pools, self.put)
        self._batches = 0
        self._busy = True  # something has happened since the last idle line
        self._inside: set[int] = set()  # objects on which a recorded call is running, whose inner calls would repeat it
        self._batch: Batch | None = None  # that is being prepared
        self._groups: dict[int, set[int]] = {}  # the pages that each allocator's open free group has freed
        swaps.watch(scheduler, lambda name: self._swapped(scheduler, name))

    def put(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._busy = self.census.is_wanted = True
        entry = Entry(time.time(), make, arguments)
        if self._batch is None:
            self.writer.put(entry)
        else:
            self._batch.entries.append(entry)

    def gap(self, why: str) -> None:
        report(why)
        self.put(line, "gap", f" why={' '.join(why.split())}")

    def keep_to_a_census(self, why: str) -> None:
        if self.scope > Scope.CENSUS:
            self.scope = Scope.CENSUS
            self.put(line, "scope", f" why={why}")

    def keep_to_batches(self, why: str) -> None:
        if self.scope > Scope.BATCHES:
            self.scope, self.lives.is_on = Scope.BATCHES, False
            self.gap(f"{why}, so only batches are recorded")

    def _failed(self, error: BaseException) -> None:
        self.keep_to_batches(f"a hook failed with {type(error).__name__} at {caller().site}")

    def _swapped(self, scheduler: Any, name: str) -> None:
        with self.guard:
            self.keep_to_batches(f"the server replaced its {name}")
            self.pools = Pools(scheduler)  # for the batches' counters

    def describe_pools(self) -> None:
        for name, leaf in self.pools.leaves.items():
            size = f"size={int(leaf.available_size())} page_size={self.pools.page_size(name)}"
            self.put(line, "pool", f" pool={name} {size}")

    # Allocators

    def quietly(self, call: Call, owner: Any, *_: Any) -> Any:
        """Run a call whose inner calls repeat what was recorded, or only move the allocator's own reserve."""
        if id(owner) in self._inside:
            return call()
        self._inside.add(id(owner))
        try:
            return call()
        finally:
            self._inside.discard(id(owner))

    def alloc(self, call: Call, allocator: Any, *arguments: Any) -> Any:
        if id(allocator) in self._inside:
            return call()
        result = self.quietly(call, allocator)
        with self.guard:
            pool, who, batch = self.pools.names[id(allocator)], caller(), self._batch
            if pool == host.NAME:  # the tree draws there for a node, whichever request is at hand
                who, batch = who._replace(rid=None), None
            if result is None:
                self._refused(pool, who, arguments)
            elif self.pools.holds_tokens(pool):
                shares = batch.shares if batch else [(who.rid, len(result))]
                make = lines.drawn_in_a_step if batch and batch.is_a_step else lines.drawn
                self.put(make, pool, Snapshot(result), shares, self.pools.page_size(pool), who)
            elif batch and who.rid is None:
                self.put(lines.shared_out, pool, Snapshot(result), batch.slot_holders(), who)
            else:
                self.put(lines.moved, "draw", pool, who, Snapshot(result))
        return result

    def _refused(self, pool: str, who: Caller, arguments: tuple[Any, ...]) -> None:
        wanted = arguments[0] if arguments and isinstance(arguments[0], int) else 0
        pages = math.ceil(wanted / self.pools.page_size(pool))
        self.put(line, "refused", f" pool={pool}{who.fields} pages={pages} at={who.site}")

    def free(self, call: Call, allocator: Any, *arguments: Any) -> Any:
        return self._free(call, allocator, arguments[:1], getattr(allocator, "page_size", 1))

    def free_pages(self, call: Call, allocator: Any, *arguments: Any) -> Any:
        return self._free(call, allocator, arguments, 1)

    def _free(self, call: Call, allocator: Any, tensors: tuple[Any, ...], page: int) -> Any:
        with self.guard:
            for ids in tensors:
                if id(allocator) not in self._inside and ids.numel():
                    pool, who = self.pools.names[id(allocator)], caller()
                    op = "evict" if who.evicting else "free"
                    self.put(lines.moved, op, pool, who, Snapshot(ids), page, self._groups.get(id(allocator)))
        return self.quietly(call, allocator)

    def group_begin(self, call: Call, allocator: Any, *_: Any) -> Any:
        self._groups[id(allocator)] = set()
        return call()

    def group_end(self, call: Call, allocator: Any, *_: Any) -> Any:
        self._groups.pop(id(allocator), None)
        return self.quietly(call, allocator)

    def clear(self, call: Call, allocator: Any, *_: Any) -> Any:
        with self.guard:
            if allocator is self.pools.leaves["kv"] and id(allocator) not in self._inside:
                self.tips.known.clear()
                self.census.forget()
                self.put(line, "flush", f" at={caller().site}")
        return self.quietly(call, allocator)

    # Request rows

    def alloc_rows(self, call: Call, rows: Any, reqs: Any, *_: Any) -> Any:
        new = []
        with self.guard:
            new = [req for req in reqs if row_of(req) is None and id(rows) not in self._inside]
        result = self.quietly(call, rows)
        if result is None:  # too few rows were free
            return None
        with self.guard:
            for req in new:
                self.put(lines.moved, "draw", "req", caller_for(req.rid), [row_of(req)])
        return result

    def free_row(self, call: Call, rows: Any, req: Any, *_: Any) -> Any:
        with self.guard:
            if row_of(req) is not None and id(rows) not in self._inside:
                self.put(lines.moved, "free", "req", caller_for(req.rid), [row_of(req)])
        return self.quietly(call, rows)

    def alloc_bare_rows(self, call: Call, rows: Any, *_: Any) -> Any:
        result = call()
        self._bare_rows("draw", rows, result)
        return result

    def free_bare_rows(self, call: Call, rows: Any, ids: list[int], *_: Any) -> Any:
        self._bare_rows("free", rows, ids)
        return call()

    def _bare_rows(self, op: str, rows: Any, ids: list[int] | None) -> None:
        """Such as a beam's, which shares its pages with other beams."""
        with self.guard:
            if ids and id(rows) not in self._inside:
                self.keep_to_a_census("rows of no request, as in a beam search")
                self.put(lines.moved, op, "req", caller(), list(ids))

    # The tree

    def match(self, call: Call, _: Any, params: Any, *__: Any) -> Any:
        result = call()
        with self.guard:
            who = caller_for(params.req.rid) if hasattr(params.req, "rid") else caller()
            node = result.last_device_node
            length = result.device_prefix_len if hasattr(result, "device_prefix_len") else len(result.device_indices)
            # The Rust core cannot be hooked, but only a split makes a node that no insert returned.
            if length and self.tips.is_new(node):
                self.put(lines.at_node, "split", who, self.tips.of(node), self.page)
            self.put(lines.at_node, "match", who, self.tips.of(node), self.page, f" length={length}")
        return result

    def split(self, call: Call, *_: Any) -> Any:
        node = call()
        with self.guard:
            self.put(lines.at_node, "split", caller(), self.tips.of(node), self.page)
        return node

    def insert(self, call: Call, cache: Any, params: Any, *__: Any) -> Any:
        result = call()
        with self.guard:
            if not cache.disable:
                taken = params.mamba_value is not None and not result.mamba_exist
                state = Snapshot(params.mamba_value) if taken else None
                self.put(lines.inserted, caller(), *self.tips.after_insert(params, result), state, self.page)
        return result

    def lock(self, call: Call, cache: Any, *arguments: Any) -> Any:
        return self._at_node("lock", call, cache, arguments[0])

    def unlock(self, call: Call, cache: Any, *arguments: Any) -> Any:
        return self._at_node("unlock", call, cache, arguments[0])

    def _at_node(self, op: str, call: Call, cache: Any, node: Any) -> Any:
        with self.guard:  # before the call, which may raise on an underflow
            is_a_lock = node is not None and not cache.disable and id(cache) not in self._inside
            if is_a_lock and self.scope is Scope.LEDGER:
                if tip := self.tips.of(node):  # the root has no lock
                    self.put(lines.at_node, op, caller(), tip, self.page)
            elif is_a_lock:
                (self.census.locked if op == "lock" else self.census.unlocked)(node, caller())
        return self.quietly(call, cache)

    # The scheduler

    def finish(self, call: Call, *arguments: Any) -> Any:
        raised = ""
        try:
            return call()
        except Exception as error:
            raised = f" raised={token(type(error).__name__)}"
            raise
        finally:
            with self.guard:
                self.put(lines.called, "finish", caller_for(arguments[0].rid), raised)

    def extend(self, call: Call, batch: Any, *_: Any) -> Any:
        return self._prepare(call, batch, decoding=False)

    def decode(self, call: Call, batch: Any, *_: Any) -> Any:
        return self._prepare(call, batch, decoding=True)

    def _prepare(self, call: Call, batch: Any, decoding: bool) -> Any:
        """A batch's line goes before its draws, but its lengths are known only after them."""
        if self._batch is not None:
            return call()
        with self.guard:
            self._batch = Batch(batch, decoding, self.pools.counters())
        try:
            return call()
        finally:
            prepared, self._batch, self._busy = self._batch, None, True
            self._batches += 1
            if prepared:
                with self.guard:
                    self.writer.put(prepared.complete(self._batches))
                for entry in prepared.entries:
                    self.writer.put(entry)
            self.lives.after_a_batch(batch, self._batches, is_a_prefill=not decoding)

    def idle(self, call: Call, scheduler: Any, *_: Any) -> Any:
        with self.guard:
            counts = self.scope is Scope.CENSUS and self.census.is_due
            if (self._busy or counts) and scheduler.is_fully_idle():
                if counts:
                    self.census.take()
                self.lives.at_idle()
                self.writer.put(Entry(time.time(), lines.idle, (self.pools.counters(),)))
                self._busy = False
        try:
            return call()
        except Exception:  # the server's own check has failed, and this is the last chance
            with self.guard:
                if self.scope is Scope.CENSUS and self.census.is_wanted and scheduler.is_fully_idle():
                    self.census.take()
            raise
