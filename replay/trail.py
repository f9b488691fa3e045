"""One rank's Mamba slots, followed through the lossy `#924D` trail.

The trail cannot be simulated, only believed where a line would have had to print. A holder is `tracked` while its
release could not have been hidden; a second claim on a tracked slot is a contest, which the holder's next line decides:

    alloc A [7]   alloc B [7]   free A [7]     A never let go, so the two shared the slot
    alloc A [7]   alloc B [7]   free A [3]     A was moved in silence, and nothing is wrong
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from kvforensics.replay.names import is_unique, may_be_same
from kvforensics.replay.tenancy import (
    ACTIVE,
    BUFFER,
    CACHED,
    HANDOVERS,
    PROVISIONAL,
    RESET,
    SILENT,
    TREE,
    Conflict,
    Tenancy,
)
from kvforensics.replay.timeline import THROTTLE_FROM

DRAWS = ("alloc", "alloc_pingpong")  # made while a batch is built
RELEASE_KEYS = ("free", "relinquish")  # each prints once for an id
BUFFER_KEYS = ("donate", "free_pingpong")
KINDS = ("station", "cap", "extent", "reset", "flush", "residents", "retract", "void", "rollback", "slot_kept",
         "release_failed", "malformed")  # fmt: skip
COLUMNS = ("kind", "name", "rid", "slots", "source", "buffer", "index", "new", "n", "count", "reqs", "forward")
SECOND_RELEASES: dict[tuple[str | None, str], str] = {
    ("give_back", "free"): "released_twice",
    ("relinquish", "free"): "freed_from_tree",
    ("free", "relinquish"): "cached_after_free",
}
ROLLBACK_WARNINGS = 3  # later rollbacks print nothing


@dataclass
class Trail:
    whole: bool  # the log holds every line since the boot, so the spent keys are known
    follows_tree: bool = True
    late: bool = False  # the build prints every `alloc` and ping-pong line; earlier ones print each once for an id
    tenancies: list[Tenancy] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)
    stations: set[str] = field(default_factory=set)
    capped: int | None = None
    operations: int = 0
    batches: int = 0

    def __post_init__(self) -> None:
        self.last: dict[int, Tenancy] = {}  # each slot's latest tenancy, ended or not
        self.held: dict[str, list[Tenancy]] = defaultdict(list)
        self.spent: set[tuple[str, str]] = set()
        self._waiting: list[Tenancy] = []
        self._gave_up: dict[str, Tenancy] = {}  # by cut id, until that request is planned or draws again
        self._finished = -1  # the row of the latest release after a forward pass
        self._matched = -1  # and of the latest draw at prefix match, which comes before a pass's own draws
        self._other_line = -1  # and of the latest line that is no station
        self._step: int | None = None
        self._forward: int | None = None
        self._chunk_ends: set[tuple[str, int]] = set()  # of the latest EXTENT
        self._rollbacks = 0
        self._lazy = False

    def read(self, events: pl.DataFrame) -> "Trail":
        """`events` holds one rank's KINDS, as `row` and COLUMNS."""
        handlers: dict[str, Callable[..., None]] = {
            "alloc": self._alloc,
            "alloc_cow": self._provisional,
            "load_back": self._provisional,
            "alloc_pingpong": self._alloc_pingpong,
            "alloc_component": self._named_by_tree,
            "backup": self._named_by_tree,
            "first_state": self._first_state,
            "donate": self._donate,
            "give_back": self._release,
            "free": self._release,
            "relinquish": self._release,
            "free_pingpong": self._free_pingpong,
        }
        for row, kind, name, rid, slots, source, buffer, index, new, n, count, reqs, forward in events.select(
            "row", *COLUMNS
        ).iter_rows():
            if forward != self._forward:
                self._forward, self.batches = forward, self.batches + 1
            if kind != "station":
                self._other_line = row
                self._context(row, kind, rid, n, count, reqs)
            elif handler := handlers.get(name):
                self.operations += 1
                self.stations.add(name)
                self._lazy = self._lazy or bool(buffer and -1 in buffer)
                handler(row, name, rid, [s for s in slots or () if s > 0], source, buffer, index, new)
                self.spent.add((rid, name))
                self._finished = row if name in RELEASE_KEYS else self._finished
        self._close_contests()
        return self

    def at(self, row: int) -> list[Tenancy]:
        """The tenancies that were open after a row."""
        return [t for t in self.tenancies if t.since <= row and (t.until is None or t.until > row)]

    def would_print(self, tenancy: Tenancy) -> bool:
        """Whether no line seen so far could hide the end of this tenancy."""
        if not tenancy.tracked or self.capped is not None:
            return False
        if tenancy.role == BUFFER and self._lazy:
            return False
        keys = RELEASE_KEYS if tenancy.role != BUFFER else () if self.late else BUFFER_KEYS
        return not any((tenancy.owner, key) in self.spent for key in keys) and (self.whole or is_unique(tenancy.owner))

    def shows_loss(self, tenancy: Tenancy) -> bool:
        """Whether the trail alone says that a slot was never released."""
        abandoned = tenancy.role == PROVISIONAL and tenancy.superseded and tenancy.tracked and self.late
        return tenancy.until is None and bool(abandoned or self.would_print(tenancy))

    # Lines around the trail

    def _context(self, row: int, kind: str, rid: str | None, n: int, count: int | None, reqs: list[Any]) -> None:
        if kind == "extent":
            self._extent(n, reqs)
        elif kind == "cap":
            self.capped = row if self.capped is None else self.capped
        elif kind in ("reset", "flush", "residents"):
            self._reset(row, everything=kind != "residents")
        elif kind == "rollback":
            self._rollbacks = max(self._rollbacks + 1, count or 0)
            self._untrack(lambda t: t.batches >= self.batches - 1)
        elif kind == "malformed":
            self._hole()
        else:  # a retraction, void, kept slot or failed release may move slots in silence
            self._untrack(lambda t: rid is None or may_be_same(rid, t.owner))

    def _extent(self, n: int, reqs: list[Any]) -> None:
        rids = [req["rid"] for req in reqs]
        if self._step is not None and self._step + 1 < n <= THROTTLE_FROM:
            self._hole()
        self._step, self.batches = n, self.batches + 1
        # After a cut any rollback may be a silent one. It shows as a request that is planned again, not continued.
        if not self.whole:
            anew = {req["rid"][:8] for req in reqs if (req["rid"], req["start"]) not in self._chunk_ends}
            for tenancy in (t for owner, held in self.held.items() if owner[:8] in anew for t in held):
                tenancy.tracked = tenancy.tracked and tenancy.role == PROVISIONAL
        self._chunk_ends = {(req["rid"], req["end"]) for req in reqs}
        for tenancy in self._waiting:
            tenancy.admitted = (
                tenancy.admitted or n >= THROTTLE_FROM or any(may_be_same(r, tenancy.owner) for r in rids)
            )
        self._waiting = []
        for rid in rids:
            self._gave_up.pop(rid[:8], None)

    def _hole(self) -> None:
        """Lines are missing here."""
        self.whole = False
        self._untrack(lambda _: True)

    def _untrack(self, which: Callable[[Tenancy], bool]) -> None:
        self._gave_up = {key: tenancy for key, tenancy in self._gave_up.items() if not which(tenancy)}
        for tenancies in self.held.values():
            for tenancy in tenancies:
                tenancy.tracked = tenancy.tracked and not which(tenancy)

    def _reset(self, row: int, everything: bool) -> None:
        """A flush frees all. A cutover drops the tree, and what requests still hold is no longer certain."""
        if everything:
            self._close_contests()
            self.resets.append(row)
        self._untrack(lambda _: True)
        for tenancy in [*self.last.values(), *(t for held in self.held.values() for t in held)]:
            if tenancy.until is None and (everything or tenancy.owner == TREE):
                self._end(tenancy, row, RESET if everything else SILENT)
        if everything:
            self.last.clear()

    # Stations

    def _alloc(self, row: int, name: str, rid: str, slots: list[int], *_: Any) -> None:
        self._supersede(row, rid, ())
        for slot in slots:
            self._claim(row, name, rid, slot, ACTIVE)

    def _provisional(self, row: int, name: str, rid: str, slots: list[int], *_: Any) -> None:
        self._matched = row
        for slot in slots:
            if name == "alloc_cow" or not self._own(rid, slot):
                self._waiting.append(self._claim(row, name, rid, slot, PROVISIONAL))

    def _alloc_pingpong(self, row: int, name: str, rid: str, slots: list[int], *_: Any) -> None:
        for tenancy in list(self.held.get(rid, ())) if is_unique(rid) else ():
            if tenancy.role == BUFFER:
                self._end(tenancy, row, SILENT)
        for slot in slots:
            self._claim(row, name, rid, slot, BUFFER)

    def _named_by_tree(self, row: int, name: str, _: str, slots: list[int], *__: Any) -> None:
        for slot in slots if self.follows_tree else ():
            holder = self.last.get(slot)
            if holder is None or holder.until is not None or holder.owner != TREE:
                self._claim(row, name, TREE, slot, CACHED)
            else:
                holder.seen = row

    def _first_state(self, row: int, name: str, rid: str, slots: list[int], source: list[int] | None, *_: Any) -> None:
        self._supersede(row, rid, slots)
        for slot in slots:
            tenancy = self._own(rid, slot)
            if tenancy is None or (tenancy.role == PROVISIONAL and self.last.get(slot) is not tenancy):
                tenancy = self._claim(row, name, rid, slot, ACTIVE)
            tenancy.role, tenancy.seen, tenancy.admitted = ACTIVE, row, True
        for slot in source or ():
            holder = self.last.get(slot)
            # The source was the tree's at match time, and may have been evicted for this very batch.
            if slot > 0 and not (holder and holder.until is None and holder.owner != TREE and self._just(holder)):
                self._named_by_tree(row, "cow_src", rid, [slot])

    def _donate(self, row: int, name: str, rid: str, slots: list[int], *extra: Any) -> None:
        for slot in slots:
            self._let_go(row, name, rid, slot, BUFFER)
        if (new := extra[-1]) and new > 0:
            self._claim(row, name, rid, new, BUFFER)

    def _release(self, row: int, name: str, rid: str, slots: list[int], *_: Any) -> None:
        for slot in slots:
            self._let_go(row, name, rid, slot, PROVISIONAL if name == "give_back" else ACTIVE)
        if name != "give_back":
            self._supersede(row, rid, ())

    def _free_pingpong(self, row: int, name: str, rid: str, slots: list[int], *extra: Any) -> None:
        _, buffer, index, _ = extra
        for slot in slots:
            self._let_go(row, name, rid, slot, BUFFER)
        if buffer and index is not None and 0 <= index < len(buffer) and buffer[index] > 0:
            self._let_go(row, "keep", rid, buffer[index], BUFFER)
        for tenancy in list(self.held.get(rid, ())) if is_unique(rid) else ():
            if tenancy.role == BUFFER and self.would_print(tenancy):
                tenancy.superseded, tenancy.tracked = row, False
            elif tenancy.role != PROVISIONAL:  # the `free` before this line was hidden
                self._end(tenancy, row, SILENT)

    # Ownership

    def _own(self, rid: str, slot: int) -> Tenancy | None:
        return next((t for t in self.held.get(rid, ()) if t.slot == slot), None)

    def _just(self, tenancy: Tenancy) -> bool:
        """Whether it began in this pass. Where EXTENT is throttled, other requests' lines show that a pass is over."""
        over = max(self._finished, self._matched if tenancy.began in DRAWS else -1)
        return tenancy.batches == self.batches and tenancy.since > over

    def _one_batch(self, first: Tenancy, second: Tenancy) -> bool:
        """Whether the latest EXTENT names both, and they drew with no other kind of line in between."""
        drawn = {first.began, second.began} <= set(DRAWS) and first.since > self._other_line
        named = all(any(may_be_same(rid, t.owner) for rid, _ in self._chunk_ends) for t in (first, second))
        return drawn and named and self._just(first) and (self._step or 0) < THROTTLE_FROM

    def _supersede(self, row: int, rid: str, keep: Any) -> None:
        """A request has one active slot, so any other that it seemed to hold was released or lost."""
        for tenancy in list(self.held.get(rid, ())) if is_unique(rid) else ():
            if tenancy.role == PROVISIONAL and tenancy.slot not in keep:
                tenancy.superseded = tenancy.superseded or row
            elif tenancy.role == ACTIVE and tenancy.slot not in keep:
                self._end(tenancy, row, SILENT)

    def _claim(self, row: int, station: str, owner: str, slot: int, role: str) -> Tenancy:
        tenancy = Tenancy(slot, owner, role, row, station, self.batches, row)
        tenancy.tracked = self._rollbacks < ROLLBACK_WARNINGS or station in ("first_state", "donate", "alloc_cow")
        holder = self.last.get(slot)
        if holder is not None and holder.until is None:
            doubled = holder.role == ACTIVE and station == "donate"  # a request's active slot as its new buffer
            redrawn = holder.owner == owner and is_unique(owner) and not doubled
            if holder.role in (ACTIVE, BUFFER) and not redrawn and self.would_print(holder):
                holder.rival = holder.rival or tenancy
            else:
                if holder.owner != owner and self._one_batch(holder, tenancy):
                    doubt = "A rollback between the two draws would explain it, and only the first three print."
                    self.conflicts.append(Conflict("contested", holder, tenancy, None, doubt))
                self._end(holder, row, SILENT)
        self.last[slot] = tenancy
        self.tenancies.append(tenancy)
        if owner != TREE:
            self.held[owner].append(tenancy)
            self._gave_up.pop(owner[:8], None)
        return tenancy

    def _let_go(self, row: int, station: str, rid: str, slot: int, role: str) -> None:
        tenancy = self._own(rid, slot)
        if tenancy is None:
            if self._second_release(row, station, rid, slot):
                return
            tenancy = self._claim(row, station, rid, slot, role)
        elif tenancy.rival:
            self._decide(tenancy, tenancy.rival, row, station)
        tenancy.seen = row
        self._end(tenancy, row, station)
        if role != BUFFER and self._step is not None and self._step < THROTTLE_FROM:
            self._gave_up[rid[:8]] = tenancy
        if station in HANDOVERS and self.follows_tree:
            cached = Tenancy(slot, TREE, CACHED, row, station, self.batches, row, giver=tenancy)
            self.tenancies.append(cached)
            if self.last[slot].until is not None or self.last[slot].owner == TREE:
                self._end(self.last[slot], row, SILENT)
                self.last[slot] = cached

    def _second_release(self, row: int, station: str, rid: str, slot: int) -> bool:
        """A request needs a batch to get a slot back, so letting it go again before one is a fault."""
        first = self._gave_up.get(rid[:8])
        if first is None or (first.owner, first.slot) != (rid, slot) or (self._step or 0) >= THROTTLE_FROM:
            return False
        now = self.last[slot]
        kind = SECOND_RELEASES.get((first.end, station))
        if kind is None or (kind == "cached_after_free" and now is not first):
            return False
        again = Tenancy(slot, rid, ACTIVE, row, station, self.batches, row, row, station, stale=True)
        self.tenancies.append(again)
        if kind == "cached_after_free":
            self.last[slot] = Tenancy(slot, TREE, CACHED, row, station, self.batches, row, giver=again)
            self.tenancies.append(self.last[slot])
        elif kind == "freed_from_tree" and not (now.giver is first and now.until is None):
            kind = "released_twice"  # the tree has let go of it since
        victim = now if now.until is None and now.role == ACTIVE and self.would_print(now) else None
        self.conflicts.append(Conflict(kind, first, again, row, victim=victim))
        return True

    def _decide(self, holder: Tenancy, rival: Tenancy, row: int, station: str) -> None:
        """The holder is seen with the slot after its rival claimed it."""
        # The tree backs a state up while inserting it, before the line of the handover prints.
        in_passing = rival.began == "backup" and station in HANDOVERS and self._just(rival)
        if not holder.tracked or in_passing or self._lazy and holder.role == BUFFER:  # noqa: RUF021
            self._dismiss(holder, redrawn_at=None if in_passing else row)
            return
        # Before the cut, a `free` may have spent its key, and rollbacks their warnings.
        hideable = (holder.role == ACTIVE and station != "free") or not self.late
        # The rival must have let go too, and a rollback behind the throttle does that in silence.
        let_go = rival.until is not None or rival.role in (CACHED, PROVISIONAL) or (self._step or 0) >= THROTTLE_FROM
        doubt = None
        if not self.whole and hideable and let_go:
            doubt = "The log starts in mid-run, so this request may have lost and redrawn the slot without a line."
        self.conflicts.append(Conflict("shared", holder, rival, row, doubt))
        holder.rival = None

    def _dismiss(self, holder: Tenancy, redrawn_at: int | None) -> None:
        rival, holder.rival = holder.rival, None
        assert rival
        if redrawn_at is None:
            self.tenancies.remove(rival)
            self.last[holder.slot] = holder
        else:
            earlier = Tenancy(
                holder.slot, holder.owner, holder.role, holder.since, holder.began, holder.batches, holder.seen
            )
            earlier.until, earlier.end = rival.since, SILENT
            self.tenancies.append(earlier)
            holder.since = redrawn_at
            if self.last[holder.slot].until is None:
                self._end(self.last[holder.slot], redrawn_at, SILENT)
            self.last[holder.slot] = holder

    def _end(self, tenancy: Tenancy, row: int, how: str) -> None:
        if tenancy.until is not None:
            return
        tenancy.until, tenancy.end = tenancy.rival.since if tenancy.rival else row, SILENT if tenancy.rival else how
        if tenancy.owner != TREE:
            self.held[tenancy.owner].remove(tenancy)
            if not self.held[tenancy.owner]:
                del self.held[tenancy.owner]

    def _close_contests(self) -> None:
        """Holders that never spoke again. Silent releases exist, so these are suspects at most."""
        for holder in [t for held in self.held.values() for t in held if t.rival]:
            rival = holder.rival
            assert rival
            in_passing = rival.began == "backup" and self._just(rival)
            if self.whole and holder.tracked and not in_passing and not (self._lazy and holder.role == BUFFER):
                doubt = "The first holder is not seen again, and a few kinds of release print no line."
                self.conflicts.append(Conflict("contested", holder, rival, None, doubt))
                holder.rival = None
            else:
                self._end(holder, rival.since, SILENT)
