"""One rank's exact ledger, from a recorded trace.

The server's counters are in the trace at every batch. A fault stands only while the ledger reproduces them: if it
does not, something happened that the recorder did not see, and the ledger stops.
"""

from collections import defaultdict, deque
from itertools import repeat
from typing import Any

import polars as pl

from kvforensics.replay.calls import COUNTERS, DECODE, calls
from kvforensics.replay.holdings import Fault, Pool
from kvforensics.replay.ops import Do, Op
from kvforensics.replay.pagetree import ROOT, PageNode, PageTree, lineage, path

MAX_OF_A_KIND = 16
Lock = tuple[PageNode, int]  # and the row that took it


def _discard(mapping: dict[int, Any], ids: list[int]) -> None:
    deque(map(mapping.pop, ids, repeat(None)), 0)


class Ledger:
    def __init__(self, ops: list[Op] | None = None) -> None:
        self.ops = ops
        self.pools = {name: Pool() for name in ("kv", "mamba", "req")}
        self.page_size = 1
        self.whole = False  # every event since the boot was seen
        self.holes = 0
        self.faults: list[Fault] = []
        self.unlisted = 0  # faults beyond MAX_OF_A_KIND
        self.mismatch: tuple[int, dict[str, tuple[int, int]]] | None = None  # row; counter -> (ledger's, server's)
        self.tangled: int | None = None  # the row at which the tree took a page twice, so that tips name no one node
        self._confirmed = 0
        self._seq: int | None = None
        self._clear()

    def _clear(self) -> None:
        self.pools = {name: Pool(pool.size) for name, pool in self.pools.items()}
        self.tree = PageTree()
        self.states: dict[int, tuple[PageNode, int]] = {}  # Mamba slot -> its node, and the row of the insert
        self.locks: dict[str | None, list[Lock]] = defaultdict(list)
        self.lost: list[Fault] = []
        self._finished: list[tuple[str | None, int]] = []
        self._orphans: list[tuple[int, int]] = []

    def read(self, events: pl.DataFrame, rows: pl.Series) -> "Ledger":
        """Apply these rows of the table."""
        if self.mismatch or self.tangled or not len(rows):
            return self
        for kind, pool, tip, state, hole, run, rids, ids, counters in calls(events, rows, self._seq):
            row, rid = run[0], rids[0]
            if hole:
                self._hole()
            if kind == DECODE:
                self._decode(run, rids, ids)
            elif kind == "trace_draw":
                self._draw(row, pool, rid, ids)
            elif counters:
                self._check(row, counters, kind == "trace_idle")
                if self.mismatch:
                    break
            elif kind == "trace_lock" or kind == "trace_unlock":
                self._lock(row, rid, tip, kind == "trace_lock")
            elif kind == "trace_free" or kind == "trace_evict":
                self._release(row, pool, rid, ids, kind == "trace_evict")
            elif kind == "trace_insert":
                self._insert(row, rid, tip, ids, state)
                if self.tangled:
                    break
            elif kind == "trace_match" or kind == "trace_split":
                if (node := self.tree.at(tip)) and self.ops is not None:
                    self.ops.append(Op(Do.MATCH, row, key=path(node)))
            elif kind == "trace_finish":
                self._finish(row, rid)
            elif kind != "trace_alive":
                self._setting(row, kind, events.row(row, named=True))
        self._seq = events["seq"][rows[-1]]
        return self

    def _setting(self, row: int, kind: str, event: dict[str, Any]) -> None:
        if kind == "trace_begin":
            self.whole = True
        elif kind == "trace_pool" and event["pool"] in self.pools:
            page = max(event["page_size"], 1)
            self.pools[event["pool"]].size = event["total"] // page
            self.page_size = page if event["pool"] == "kv" else self.page_size
        elif kind == "trace_gap":
            self._hole()
        elif kind == "trace_flush":
            self._settle(row, idle=False)
            self._clear()
            self._emit(Op(Do.RESET, row))

    def _hole(self) -> None:
        self.whole, self.holes = False, self.holes + 1

    def _emit(self, op: Op) -> None:
        if self.ops is not None:
            self.ops.append(op)

    def _fault(self, fault: Fault) -> None:
        fault.sure = not self.holes
        pool = self.pools[fault.pool]
        echo = fault.kind in ("double_free", "aliasing") and pool.tainted.issuperset(fault.ids)
        alike = sum(other.kind == fault.kind for other in self.faults)
        if alike < (1 if echo else MAX_OF_A_KIND):
            self.faults.append(fault)
        elif not echo:
            self.unlisted += 1
        if fault.kind != "lock_leak":
            pool.tainted.update(fault.ids)

    def _cached(self, pool: str, id_: int) -> int | None:
        """The row at which the tree took an id, if it holds it."""
        if pool == "kv":
            return node.row if (node := self.tree.node_of.get(id_)) else None
        return self.states[id_][1] if pool == "mamba" and id_ in self.states else None

    def _draw(self, row: int, name: str, rid: str | None, ids: list[int]) -> None:
        pool = self.pools.get(name)
        if pool is None:
            return
        owner, mine = pool.owner, pool.held[rid]
        cached: dict[int, Any] = self.tree.node_of if name == "kv" else self.states if name == "mamba" else {}
        fresh = owner.keys().isdisjoint(ids) and cached.keys().isdisjoint(ids)
        taken = [] if fresh else [id_ for id_ in ids if id_ in owner or id_ in cached]
        if taken:
            other = owner.get(taken[0])
            since = pool.held[other].get(taken[0]) if taken[0] in owner else self._cached(name, taken[0])
            cited = [("drawn again", row), ("held since", since or row)]
            self._fault(Fault("aliasing", name, taken, [other, rid], cited, row))
        owner.update(dict.fromkeys(ids, rid))
        mine.update(dict.fromkeys(ids, row))
        pool.out += len(ids)
        if self.ops is not None:
            if unfreed := [id_ for id_ in taken if id_ not in pool.released.latest()]:
                self.ops.append(Op(Do.RELEASE, row, name, None, unfreed, invented=True))
            self.ops.append(Op(Do.DRAW, row, name, rid, ids))

    def _decode(self, rows: list[int], rids: list[str | None], pages: list[int]) -> None:
        kv, distinct = self.pools["kv"], set(pages)
        fresh = (
            len(distinct) == len(pages)
            and kv.owner.keys().isdisjoint(pages)
            and self.tree.node_of.keys().isdisjoint(pages)
        )
        if not fresh or self.ops is not None:
            for row, rid, page in zip(rows, rids, pages, strict=True):
                self._draw(row, "kv", rid, [page])
            return
        kv.owner.update(zip(pages, rids, strict=True))
        kv.out += len(pages)
        for row, rid, page in zip(rows, rids, pages, strict=True):
            kv.held[rid][page] = row

    def _release(self, row: int, name: str, rid: str | None, ids: list[int], evicting: bool) -> None:
        pool = self.pools.get(name)
        if pool is None:
            return
        pool.out -= len(ids)
        rest = self._evict(row, name, ids) if evicting else ids
        mine, owner = pool.held.get(rid) or {}, pool.owner
        foreign = []
        for id_ in rest:
            if mine.pop(id_, None) is None:
                foreign.append(id_)
            elif owner.get(id_) == rid:
                del owner[id_]
        if self.ops is not None and (own := [id_ for id_ in rest if id_ not in foreign]):
            self.ops.append(Op(Do.RELEASE, row, name, rid, own))
        if foreign:
            self._foreign(row, name, rid, foreign)
        pool.released.add(ids, row, rid)

    def _foreign(self, row: int, name: str, rid: str | None, ids: list[int]) -> None:
        """Ids that the releasing request does not hold."""
        pool = self.pools[name]
        released = pool.released.latest()
        cases: dict[tuple[str, str | None], list[int]] = defaultdict(list)
        for id_ in ids:
            again = rid is not None and released.get(id_, (0, None))[1] == rid
            if id_ in pool.owner and not again:  # the call site named no request, or another one
                holder = pool.owner.pop(id_)
                pool.held[holder].pop(id_, None)
                self._emit(Op(Do.RELEASE, row, name, holder, [id_]))
            elif id_ in pool.owner:
                cases["double_free", "recycled"].append(id_)
            elif self._cached(name, id_) is not None:
                cases["aliasing", None].append(id_)
            elif id_ in released or self.whole:
                cases["double_free", None].append(id_)
        for (kind, detail), found in cases.items():
            first, earlier = released.get(found[0], (None, None))
            cited = [("freed" if kind == "aliasing" else "again", row)]
            if kind == "aliasing":
                cited.append(("cached", self._cached(name, found[0]) or row))
            elif first is not None:
                cited.append(("released", first))
            rids = [rid or (earlier if kind == "double_free" else None)]
            if detail:
                rids.append(pool.owner[found[0]])
                cited.append(("drawn since", pool.held[rids[1]].get(found[0], row)))
            self._fault(Fault(kind, name, found, rids, cited, row, detail))
            self._emit(Op(Do.RELEASE, row, name, rid, found))

    def _evict(self, row: int, name: str, ids: list[int]) -> list[int]:
        """Take ids out of the tree. Returns those that it did not hold."""
        if name == "mamba":
            for slot in (cached := [slot for slot in ids if slot in self.states]):
                self.states.pop(slot)[0].slot = None
                self._emit(Op(Do.EVICT, row, name, ids=[slot]))
            return [slot for slot in ids if slot not in cached]
        node_of = self.tree.node_of
        pages, found = set(ids), dict.fromkeys(map(node_of.get, ids))
        rest = [page for page in ids if page not in node_of] if None in found else []
        nodes = [node for node in found if node]
        if self.ops is not None:
            for key, node in sorted(((path(node), node) for node in nodes), key=lambda pair: -len(pair[0])):
                self.ops.append(Op(Do.EVICT, row, key=key, pages=len(pages.intersection(node.pages))))
        for node in nodes:
            if node.locks > 0 and self.whole:
                rid, since = next(
                    ((r, at) for r, held in self.locks.items() for n, at in held if node in lineage(n)), (None, row)
                )
                self._fault(
                    Fault("aliasing", name, list(node.pages), [rid], [("evicted", row), ("locked", since)], row)
                )
            self.tree.remove(node, pages)
            if node.slot is not None and not node.pages:
                self._orphans.append((node.slot, row))
        return rest

    def _take(self, name: str, rid: str | None, ids: list[int]) -> str | None:
        """Ids leave a request for the tree. Returns who held them."""
        pool = self.pools[name]
        known = [pool.owner[id_] for id_ in ids if id_ in pool.owner] if not self.whole else []
        holder = rid if not ids or ids[0] in pool.held.get(rid, ()) else pool.owner.get(ids[0], next(iter(known), rid))
        for other in {holder, *known}:  # after a cut, the first ids may have been drawn unseen
            _discard(pool.held.get(other) or {}, ids)
        _discard(pool.owner, ids)
        return holder

    def _insert(self, row: int, rid: str | None, tip: int, pages: list[int], slot: int | None) -> None:
        node = self.tree.at(tip) or self._stand_in(row, tip)
        if pages:
            unseen = not self.whole and not all(page in self.pools["kv"].owner for page in pages)
            holder, before = self._take("kv", rid, pages), len(self.tree.node_of)
            node = self.tree.add(node, pages, row)
            if len(self.tree.node_of) < before + len(pages):
                self.tangled = row
            if self.ops is not None:
                self.ops.append(Op(Do.INSERT, row, "kv", holder, pages, path(node), invented=unseen))
        if slot is not None:
            if slot not in self.pools["mamba"].owner and not self.whole:
                self._emit(Op(Do.DRAW, row, "mamba", rid, [slot], invented=True))
            holder = self._take("mamba", rid, [slot])
            node.slot, self.states[slot] = slot, (node, row)
            if self.ops is not None:
                self.ops.append(Op(Do.ANCHOR, row, "mamba", holder, [slot], path(node)))

    def _stand_in(self, row: int, tip: int) -> PageNode:
        """A node from before the cut, of which only the last page is known."""
        self._emit(Op(Do.INSERT, row, "kv", self._take("kv", None, [tip]), [tip], [tip], invented=True))
        return self.tree.add(self.tree.root, [tip], row)

    def _lock(self, row: int, rid: str | None, tip: int, locking: bool) -> None:
        if tip == ROOT:
            return
        if locking:
            node = self.tree.at(tip) or self._stand_in(row, tip)
            self.locks[rid].append((node, row))
        else:
            found = self.tree.at(tip)
            # A call site that names no request may pair with any other.
            for holder in (rid, None) if rid else list(self.locks):
                held = self.locks.get(holder, ())
                if lock := next((lock for lock in held if lock[0] is found), None):
                    self.locks[holder].remove(lock)
                    if not held:
                        del self.locks[holder]
                    rid = holder
                    break
            else:
                if not self.whole and not self.holes:
                    return  # taken before the cut
                self._fault(Fault("lock_underflow", "kv", [tip], [rid], [("unlocked", row)], row))
            node = found or self._stand_in(row, tip)
        self.tree.lock(node, 1 if locking else -1)
        if self.ops is not None:
            self.ops.append(Op(Do.LOCK if locking else Do.UNLOCK, row, rid=rid, key=path(node)))

    def _finish(self, row: int, rid: str | None) -> None:
        if rid in self.locks or any(pool.held.get(rid) for pool in self.pools.values()):
            self._finished.append((rid, row))
        else:
            for pool in self.pools.values():
                pool.held.pop(rid, None)
            self._emit(Op(Do.FINISH, row, rid=rid))

    def _settle(self, row: int, idle: bool) -> None:
        """What a request still holds at the next batch after its end, or anyone at idle, is lost."""
        ended = dict(self._finished)
        if idle:
            holders = [rid for pool in self.pools.values() for rid, ids in pool.held.items() if ids]
            ended = dict.fromkeys([*holders, *self.locks], row) | ended
        for rid, end in ended.items():
            how = "idle" if end == row else "finished"
            for name, pool in self.pools.items():
                if lost := {id_: at for id_, at in pool.held.get(rid, {}).items() if at < end}:
                    self._take(name, rid, list(lost))
                    self.lost.append(
                        Fault(
                            "leak", name, list(lost), [rid], [("drawn", min(lost.values())), (how, end)], row, began=end
                        )
                    )
                    self._fault(self.lost[-1])
            for node, at in [lock for lock in self.locks.get(rid, ()) if lock[1] < end]:
                self.locks[rid].remove((node, at))
                self.lost.append(
                    Fault("lock_leak", "kv", path(node), [rid], [("locked", at), (how, end)], row, began=end)
                )
                self._fault(self.lost[-1])
            if not self.locks.get(rid):
                self.locks.pop(rid, None)
            if rid not in self.locks and not any(pool.held.get(rid) for pool in self.pools.values()):
                self._emit(Op(Do.FINISH, row, rid=rid))
        for slot, at in self._orphans:
            if slot in self.states and not self.states[slot][0].pages:
                cited = [("node evicted", at), ("cached", self.states.pop(slot)[1])]
                self._fault(Fault("leak", "mamba", [slot], [], cited, row))
        self._finished, self._orphans = [], []

    def counters(self) -> tuple[int | None, ...]:
        """In the order of COUNTERS."""
        kv, mamba, req = (None if p.size is None else p.size - p.out for p in self.pools.values())
        page, tree = self.page_size, self.tree
        cached = None if mamba is None else len(self.states)
        return (None if kv is None else kv * page, tree.evictable * page, tree.protected * page, mamba, cached, req)

    def _check(self, row: int, printed: tuple[int | None, ...], idle: bool) -> None:
        if idle or self._finished or self._orphans:
            self._settle(row, idle)
        if self.ops is not None:
            self.ops.append(Op(Do.CHECK, row, printed=printed if self.whole else ()))
        if not self.whole:
            return
        own = self.counters()
        if own != printed:
            pairs = zip(COUNTERS, own, printed, strict=True)
            if off := {name: (a, b) for name, a, b in pairs if a is not None and b is not None and a != b}:
                self.mismatch = (row, off)
                del self.faults[self._confirmed :]
                return
        self._confirmed = len(self.faults)
