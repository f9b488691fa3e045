"""The trace's lines. These functions run on the writer's thread, where reading a tensor costs the server nothing."""

from collections.abc import Iterator

from kvforensics.parsers.packed.records import Each, Line, Step, pack_ids, words_of

from .callers import Caller, token
from .snapshots import Snapshot
from .writer import UNSTAMPED, Draft

Lines = Iterator[Draft]
Shares = list[tuple[str | None, int]]  # each request's count of new tokens


def _draft(event: str, fields: str, who: Caller) -> Draft:
    return Draft(Line(*UNSTAMPED, event, f"{fields} at={who.site}"), who.stack)


def _tip(location: Snapshot | None, page: int) -> int:
    return location.values()[-1] // page if location else 0


def called(event: str, who: Caller, fields: str = "") -> Lines:
    yield _draft(event, f"{who.fields}{fields}", who)


def moved(
    op: str, pool: str, who: Caller, ids: Snapshot | list[int], page: int = 1, seen: set[int] | None = None
) -> Lines:
    """A draw or release. `page` turns token locations into pages; `seen` holds those that this free group has freed."""
    values = ids if isinstance(ids, list) else ids.values()
    if page > 1:
        values = [p for p in dict.fromkeys(value // page for value in values) if seen is None or p not in seen]
        if seen is not None:
            seen.update(values)
    if values:
        yield _draft(op, f" pool={pool}{who.fields} ids={pack_ids(values)}", who)


def drawn(pool: str, locations: Snapshot, shares: Shares, page: int, who: Caller) -> Lines:
    """One call's token locations, by request. A page is new where its first location is handed out."""
    values, start = locations.values(), 0
    if sum(count for _, count in shares) != len(values):
        shares = [(None, len(values))]
    for rid, count in shares:
        pages = [value // page for value in values[start : start + count] if value % page == 0]
        yield from moved("draw", pool, who._replace(rid=rid), pages)
        start += count


def drawn_in_a_step(pool: str, locations: Snapshot, shares: Shares, page: int, who: Caller) -> Lines:
    """As `drawn`, for a batch that has a Step."""
    values = locations.values()
    if len(values) != len(shares):
        yield from drawn(pool, locations, shares, page, who)
        return
    pages = [None if value % page else value // page for value in values]
    if pages.count(None) < len(pages):
        rids = [token(rid) for rid, _ in shares]
        yield Draft(Each(*UNSTAMPED, pool, rids, pages, f" at={who.site}"), who.stack)


def shared_out(pool: str, slots: Snapshot, holders: list[tuple[str, Snapshot]], who: Caller) -> Lines:
    """Mamba slots that were drawn together, by the request that ended up with each."""
    owner = {slot: rid for rid, held in holders for slot in held.values()}
    for slot in slots.values():
        yield from moved("draw", pool, who._replace(rid=owner.get(slot)), [slot])


def batch(n: int, mode: str, counters: str, rids: list[str], starts: Snapshot | list[int], counts: list[int]) -> Lines:
    begins = starts if isinstance(starts, list) else starts.values()
    members = ",".join(f"{token(rid)}:{a}:{a + count}" for rid, a, count in zip(rids, begins, counts, strict=False))
    reqs = f" reqs={members}" if members else ""
    yield Draft(Line(*UNSTAMPED, "batch", f" n={n} mode={mode}{counters}{reqs}"))


def step(n: int, counters: str, rids: list[str], starts: Snapshot) -> Lines:
    if len(starts.values()) != len(rids):
        yield from batch(n, "decode", counters, rids, starts, [1] * len(rids))
        return
    figures = {"n": n} | {name: int(value) for name, value in words_of(counters).items()}
    yield Draft(Step(*UNSTAMPED, figures, list(map(token, rids)), starts.values()))


def at_node(op: str, who: Caller, tip: Snapshot | None, page: int, extra: str = "") -> Lines:
    return called(op, who, f" tip={_tip(tip, page)}{extra}")


def inserted(who: Caller, tip: Snapshot | None, new: Snapshot | None, state: Snapshot | None, page: int) -> Lines:
    extra = f" state={state.values()[0]}" if state else ""
    extra += f" ids={pack_ids([value // page for value in new.values()])}" if new else ""
    return at_node("insert", who, tip, page, extra)
