"""Turns one rank's station and EXTENT lines into operations, and invents those that the lines leave out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from kvforensics.replay.admission import new_pages
from kvforensics.replay.ops import Do, Op, holder_name
from kvforensics.replay.tenancy import HANDOVERS, RESET, SILENT, TREE, Tenancy
from kvforensics.replay.timeline import Boot
from kvforensics.replay.trail import Trail

END, START, AFTER = range(3)  # the order of the operations of one line


def slot_ops(
    trail: Trail,
    lost: Mapping[tuple[int, int], int],
    idle: list[int],
    copies: list[tuple[int, str, int]],
    guarded: list[tuple[int, int]],
) -> list[Op]:
    """`lost` maps the first row and the slot of a tenancy that leaked to the row by which its request was gone.

    `idle` are the rows of idle checks, and `copies` the (row, request, slot) of each resumed state. `guarded` is
    the (row, slot) of each double free that the allocator's guard saw and the trail shows only half of.
    """
    moves: list[tuple[int, int, int, Tenancy | Op]] = []
    for serial, x in enumerate(trail.tenancies):
        quiet = next((row for row in idle if x.since < row and (x.until is None or row < x.until)), None)
        until = (lost.get((x.since, x.slot), quiet) if x.owner != TREE else None) or x.until
        if not x.stale and not (x.giver and (x.giver.since, x.slot) in lost):
            moves.append((x.since, START, 2 * serial, x))
        if until is not None and (x.end != RESET or until != x.until):
            handing_on = x.until == until and (until == x.since or x.end in HANDOVERS)
            moves.append((until, START if handing_on else END, 2 * serial + 1, x))
    moves += [(row, END, -1, Op(Do.RESET, row)) for row in trail.resets]
    moves += [(row, AFTER, 0, Op(Do.COPY, row, "mamba", rid, [slot])) for row, rid, slot in copies]
    moves += [(row, AFTER, 0, Op(Do.RELEASE, row, "mamba", None, [slot], invented=True)) for row, slot in guarded]
    moves += [(row, AFTER, 0, Op(Do.CHECK, row, "mamba")) for row in idle]
    ops: list[Op] = []
    slots: dict[int, _Slot] = defaultdict(_Slot)
    holders: dict[Tenancy | None, str | None] = {}
    for row, _, serial, move in sorted(moves, key=lambda move: move[:3]):
        if isinstance(move, Op):
            if move.do is Do.RESET:
                slots.clear()
            elif move.do is Do.RELEASE:
                slots[move.ids[0]].free += 1
            ops += [move] if move.do is not Do.COPY or slots[move.ids[0]].cached else []
        elif serial % 2 == 0:
            holders[move] = None if move.owner == TREE else holder_name(move.owner, serial // 2)
            ops += slots[move.slot].start(move, holders.get(move.giver if move.owner == TREE else move))
        elif move.owner != TREE and ((move.since, move.slot) in lost or (row != move.until and trail.shows_loss(move))):
            ops.append(Op(Do.FINISH, row, "mamba", holders[move], invented=True))
        elif move.owner == TREE or row != move.until or move.end not in HANDOVERS or not trail.follows_tree:
            ops += slots[move.slot].end(move, holders.get(move, move.owner), row)
    return ops


@dataclass
class _Slot:
    """Where the operations so far have put a slot. After a fault it is in more than one place."""

    free: int = 1
    cached: Tenancy | None = None
    doubled: bool = False

    def start(self, x: Tenancy, holder: str | None) -> Iterator[Op]:
        row, ids = x.since, [x.slot]
        if self.cached and (x.owner == TREE or (self.doubled and not self.free)):
            yield from self.end(self.cached, None, row)
        if x.owner == TREE:
            if x.giver is None and self.free:  # a checkpoint, drawn and inserted with no line
                self.free -= 1
                yield Op(Do.DRAW, row, "mamba", None, ids, invented=True)
            self.cached = x
            yield Op(Do.ANCHOR, row, "mamba", holder, ids, invented=x.giver is None)
            return
        if self.free:
            self.free -= 1
        else:  # the allocator can only have handed it out after a release that left no line
            self.doubled = True
            yield Op(Do.RELEASE, row, "mamba", None, ids, invented=True)
        yield Op(Do.DRAW, row, "mamba", holder, ids, invented=not x.began.startswith(("alloc", "donate", "load")))

    def end(self, x: Tenancy, holder: str | None, row: int) -> Iterator[Op]:
        if x.owner != TREE:
            self.free += 1
            yield Op(
                Do.RELEASE, row, "mamba", holder, [x.slot], invented=x.end in (None, SILENT, RESET) or row != x.until
            )
        elif self.cached is x:
            self.free, self.cached = self.free + 1, None
            yield Op(Do.EVICT, row, "mamba", ids=[x.slot], invented=True)


@dataclass
class _Request:
    name: str
    prefix: list[int]
    end: int


def page_ops(boot: Boot, rank: str, tokens: int, page: int) -> Iterator[Op]:
    """The KV side from EXTENT's lengths alone. A request ends, and is cached, when no chunk of it follows."""
    serials, stand_ins = count(), 0
    running: dict[tuple[str, int], _Request] = {}
    longest: list[int] = []  # hits are taken from this path, so that they split real nodes

    def fresh(length: int) -> list[int]:
        nonlocal stand_ins
        stand_ins += length
        return list(range(stand_ins - length, stand_ins))

    extents = boot.by_rank(["extent"], "reqs").get(rank)
    for _, row, reqs in extents.iter_rows() if extents is not None else ():
        chunks = [(r["rid"], r["start"], r["rows"]) for r in reqs if None not in (r["start"], r["rows"])]
        chunks = [(rid, start, rows) for rid, start, rows in chunks if 0 <= start <= start + rows <= tokens]
        going_on = {chunk[:2]: running.pop(chunk[:2]) for chunk in chunks if chunk[:2] in running}
        for done in running.values():
            own = done.end // page - len(done.prefix)
            key = done.prefix + fresh(own)
            longest = max(longest, key, key=len)
            yield Op(Do.INSERT, row, rid=done.name, key=key, pages=own, invented=True)
            yield Op(Do.RELEASE, row, rid=done.name, invented=True)
            yield from [Op(Do.UNLOCK, row, rid=done.name, key=done.prefix, invented=True)] * bool(done.prefix)
            yield Op(Do.FINISH, row, rid=done.name, invented=True)
        running = {}
        for rid, start, rows in chunks:
            request, held = going_on.pop((rid, start), None), start
            if request is None:
                prefix = longest[: start // page] + fresh(max(start // page - len(longest), 0))
                request, held = _Request(holder_name(rid, -next(serials) - 1), prefix, start), len(prefix) * page
                yield from [Op(Do.LOCK, row, rid=request.name, key=prefix, invented=True)] * bool(prefix)
            request.end = start + rows
            yield Op(Do.DRAW, row, rid=request.name, pages=new_pages(held, request.end - held, page))
            running[rid if (rid, request.end) not in running else request.name, request.end] = request
