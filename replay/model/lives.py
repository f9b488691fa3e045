"""What a trace says became of each request."""

from itertools import takewhile

import polars as pl

from kvforensics.parsers.events import Event
from kvforensics.parsers.formats.kinds import Kind
from kvforensics.parsers.trace_events import How, LifeEvent

from .boot import Boot
from .checkpoints import checkpoint_before

GAP = "The trace has gaps, and the missing events may explain it."
ENDS = (How.FINISH, How.ABORT)
LIFE = (Kind.TRACE_QUEUE, Kind.TRACE_EXIT, Kind.TRACE_LOST, Kind.TRACE_FINISH)


def life_of(boot: Boot, rank: str | None, rid: str) -> list[LifeEvent]:
    """In order. A client may give several requests one id, one after the other."""
    lines = boot.select(LIFE, "row", "rank", "rid", "seq").filter(pl.col("rank") == rank, pl.col("rid") == rid)
    once_each = lines.unique("seq", keep="first", maintain_order=True)  # checkpoints say lines again
    return [boot.at(LifeEvent, row) for row in once_each["row"]]


def lacks_events(boot: Boot, first: LifeEvent, last: LifeEvent) -> bool:
    """Whether a rank's trace has a gap before the last of two lines, or has lost a line between them."""
    checkpoint = checkpoint_before(boot, last.rank, last.row)
    if checkpoint and first.row < checkpoint.last_row:  # it has every line of a life that matters, or a gap
        first = boot.at(LifeEvent, checkpoint.last_row)
    between = boot.events.slice(first.row, max(last.row - first.row, 0)).select("rank", "seq")
    count = between.filter(pl.col("rank") == last.rank, pl.col("seq").is_not_null()).height
    gaps = boot.of(Event, Kind.TRACE_GAP)
    return count != last.seq - first.seq or any(gap.rank == last.rank and gap.row < last.row for gap in gaps)


def last_retraction(life: list[LifeEvent], row: int) -> int | None:
    """Before a row, of the request that then had the id. A batch that was in flight may have kept it."""
    exits = [line for line in life if line.kind == Kind.TRACE_EXIT and line.row < row]
    if exits and exits[-1].how in ENDS and not any(_is_queued(line, exits[-1].row, row) for line in life):
        exits.pop()  # its own end
    return next((line.row for line in takewhile(_is_no_end, reversed(exits)) if line.how == How.RETRACT), None)


def _is_queued(line: LifeEvent, after: int, before: int) -> bool:
    return line.kind == Kind.TRACE_QUEUE and after < line.row < before


def _is_no_end(line: LifeEvent) -> bool:
    return line.how not in ENDS
