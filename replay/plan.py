"""Turns one rank's station and EXTENT lines into operations, and invents those that the lines leave out."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import count

from kvforensics.replay.admission import new_pages
from kvforensics.replay.ops import Do, Op, holder_name
from kvforensics.replay.timeline import Boot
from kvforensics.replay.trail import HANDOVERS, RESET, SILENT, TREE, Tenancy, Trail

END, START, AFTER = range(3)  # the order of the operations of one line


def slot_ops(trail: Trail, lost: Mapping[int, int], idle: list[int], copies: list[tuple[int, str, int]]) -> list[Op]:
    """`lost` maps the first row of a tenancy that leaked to the row by which its request was gone.

    `idle` are the rows of idle checks, and `copies` the (row, request, slot) of each resumed state.
    """
    moves: list[tuple[int, int, int, Tenancy | Op]] = []
    for serial, x in enumerate(trail.tenancies):
        quiet = next((row for row in idle if x.since < row and (x.until is None or row < x.until)), None)
        until = lost.get(x.since) or (quiet if x.owner != TREE else None) or x.until
        if not x.stale:
            moves.append((x.since, START, 2 * serial, x))
        if until is not None and (x.end != RESET or until != x.until):
            handing_on = x.until == until and (until == x.since or x.end in HANDOVERS)
            moves.append((until, START if handing_on else END, 2 * serial + 1, x))
    moves += [(row, END, -1, Op(Do.RESET, row)) for row in trail.resets]
    moves += [(row, AFTER, 0, Op(Do.COPY, row, "mamba", rid, [slot])) for row, rid, slot in copies]
    moves += [(row, AFTER, 0, Op(Do.CHECK, row, "mamba")) for row in idle]
    ops: list[Op] = []
    free: dict[int, int] = defaultdict(lambda: 1)
    holders: dict[Tenancy, str | None] = {}
    cached: Counter[int] = Counter()
    for row, _, serial, x in sorted(moves, key=lambda move: move[:3]):
        if isinstance(x, Op):
            if x.do is Do.RESET:
                free.clear()
                cached.clear()
            ops += [x] if x.do is not Do.COPY or cached[x.ids[0]] else []
        elif serial % 2 == 0:
            holders[x] = None if x.owner == TREE else holder_name(x.owner, serial // 2)
            ops += _start(x, holders, free, cached)
        else:
            silent = x.end in (None, SILENT, RESET) or row != x.until
            if x.owner == TREE:
                cached[x.slot] -= 1
                ops += [] if cached[x.slot] else [Op(Do.EVICT, row, "mamba", ids=[x.slot], invented=True)]
                free[x.slot] += not cached[x.slot]
            elif x.since in lost or (row != x.until and x.until is None and trail.would_print(x)):
                ops.append(Op(Do.FINISH, row, "mamba", holders[x], invented=True))
            elif silent or x.end not in HANDOVERS or not trail.follows_tree:
                ops.append(Op(Do.RELEASE, row, "mamba", holders.get(x, x.owner), [x.slot], invented=silent))
                free[x.slot] += 1
    return ops


def _start(x: Tenancy, holders: dict[Tenancy, str | None], free: dict[int, int], cached: Counter[int]) -> Iterator[Op]:
    row, ids = x.since, [x.slot]
    if x.owner == TREE:
        cached[x.slot] += 1
        if x.giver is None and free[x.slot]:  # a checkpoint, drawn and inserted with no line
            free[x.slot] -= 1
            yield Op(Do.DRAW, row, "mamba", None, ids, invented=True)
        if x.giver and cached[x.slot] > 1:  # the tree had it already, so the request's copy has nowhere to go
            free[x.slot] += 1
            yield Op(Do.RELEASE, row, "mamba", holders.get(x.giver), ids, invented=True)
        else:
            yield Op(Do.ANCHOR, row, "mamba", holders.get(x.giver) if x.giver else None, ids, invented=not x.giver)
        return
    if free[x.slot]:
        free[x.slot] -= 1
    else:  # the allocator can only have handed it out after a release that left no line
        yield Op(Do.RELEASE, row, "mamba", None, ids, invented=True)
    yield Op(Do.DRAW, row, "mamba", holders[x], ids, invented=not x.began.startswith(("alloc", "donate", "load")))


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
            yield Op(Do.INSERT, row, rid=done.name, key=key, count=own, invented=True)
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
            yield Op(Do.DRAW, row, rid=request.name, count=new_pages(held, request.end - held, page))
            running[rid if (rid, request.end) not in running else request.name, request.end] = request
