"""Requests that a trace shows to be lost, or released twice."""

import polars as pl

from kvforensics.parsers.formats.kinds import Kind
from kvforensics.parsers.trace_events import How, LifeEvent

from ..findings import PROVEN, SUSPECTED, Finding, FindingKind, Role
from ..model.boot import Boot
from ..model.checkpoints import checkpoint_before
from ..model.lives import GAP, lacks_events, last_retraction, life_of
from ..model.queries import rows_where
from ..model.result import Result, finding

WAS: dict[str | None, str] = {How.RETRACT: "was retracted", How.CANCEL: "was told to end"}
MAX_READ = 128  # lines of either kind
MAY_BE_PARKED = "Something that the scheduler does not count as work still held it, and might have queued it again."
_releases_that_raised = rows_where(pl.col("value").is_not_null(), Kind.TRACE_FINISH)


def check_lost_requests(boot: Boot) -> Result:
    misses = (boot.at(LifeEvent, row) for row in boot.rows(Kind.TRACE_LOST).head(MAX_READ))
    return Result([found for miss in misses if (found := _lost(boot, miss))])


def _lost(boot: Boot, miss: LifeEvent) -> Finding | None:
    life = life_of(boot, miss.rank, miss.rid)
    queued = next((line for line in reversed(life) if line.kind == Kind.TRACE_QUEUE and line.row < miss.row), None)
    if queued is None or life[-1].row != miss.row:  # it turned up again, or is missed again later
        return None
    exits = [line for line in life if line.kind == Kind.TRACE_EXIT and line.row > queued.row]
    last = exits[-1] if exits else queued
    doubt = None if miss.how == How.DESTROYED else MAY_BE_PARKED
    if lacks_events(boot, queued, miss):
        doubt = GAP
    was = WAS.get(last.how, "was queued")
    return finding(
        boot,
        FindingKind.LOST_REQUEST,
        last.row,
        f"Request {miss.rid} {was}, and then was neither finished, aborted nor queued again. "
        "Its client gets no answer.",
        {Role.QUEUED: queued.row, Role.DROPPED: last.row if exits else None, Role.MISSING: miss.row},
        doubt=doubt,
        anchors={miss.rank or "": miss.row},
        owner_certainty=SUSPECTED if doubt else PROVEN,
        rids=(miss.rid,),
        site=last.site,
    )


def check_second_releases(boot: Boot) -> Result:
    """A second release that raises before it frees anything, so that the ledger sees no id twice."""
    rows = _releases_that_raised(boot)[:MAX_READ]
    return Result([found for row in rows if (found := _second_release(boot, boot.at(LifeEvent, row)))])


def _second_release(boot: Boot, second: LifeEvent) -> Finding | None:
    life = life_of(boot, second.rank, second.rid)
    first = next((line for line in reversed(life) if line.kind == Kind.TRACE_FINISH and line.row < second.row), None)
    if first is None or first.raised or _took_anything(boot, first, second):
        return None
    checkpoint = checkpoint_before(boot, second.rank, second.row)
    may_hide_a_draw = checkpoint is not None and first.row < checkpoint.last_row
    doubt = GAP if may_hide_a_draw or lacks_events(boot, first, second) else None
    return finding(
        boot,
        FindingKind.DOUBLE_FREE,
        second.row,
        f"Request {second.rid} was released a second time, at {second.site}, when it held nothing. "
        f"That raised {second.raised}.",
        {Role.RETRACTED: last_retraction(life, first.row), Role.RELEASED: first.row, Role.AGAIN: second.row},
        doubt=doubt,
        owner_certainty=SUSPECTED if doubt else PROVEN,
        rids=(second.rid,),
        site=second.site,
    )


def _took_anything(boot: Boot, first: LifeEvent, second: LifeEvent) -> bool:
    calls = boot.select([Kind.TRACE_DRAW, Kind.TRACE_LOCK], "row", "rank", "rid")
    its_own = calls.filter(pl.col("rank") == second.rank, pl.col("rid") == second.rid)
    return bool(its_own["row"].is_between(first.row, second.row).any())
