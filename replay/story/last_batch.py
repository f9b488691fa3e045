"""The batch that a recorded rank had in hand when it failed. A log names no request, and may lack that batch."""

from kvforensics.parsers.events import BatchEvent, Member
from kvforensics.parsers.formats.kinds import Kind

from ..crash.service import SAME_MOMENT
from ..findings import Crash
from ..model.boot import Boot, seconds
from ..model.wording import counted, spell_ranks

MAX_NAMED = 3
PREFILL = "extend"  # a batch's mode


def last_batch(boot: Boot, crash: Crash) -> tuple[int, str] | None:
    """Its row and its words. None if the origin was idle, or went on after the failure."""
    if not boot.traced:
        return None
    by_rank = boot.by_rank([Kind.TRACE_BATCH, Kind.TRACE_IDLE], "kind")
    rank = next((rank for rank in crash.origin if rank in by_rank), None)
    if rank is None or by_rank[rank]["kind"][-1] == Kind.TRACE_IDLE:
        return None
    *earlier, batch = (boot.at(BatchEvent, row) for row in by_rank[rank]["row"].tail(2))
    if seconds(crash.time, batch.time) > SAME_MOMENT or not batch.members:
        return None
    says = f"The last batch in {spell_ranks([rank])}'s trace is number {batch.n:,}, {_contents(batch)}"
    # With mixed chunks, a prefill and the step after it share one forward pass.
    if earlier and earlier[0].name == PREFILL and batch.name != PREFILL and earlier[0].members:
        says += f". It follows {_contents(earlier[0])}"
    return batch.row, says


def _contents(batch: BatchEvent) -> str:
    is_a_prefill = batch.name == PREFILL
    named = [_share(member) if is_a_prefill else member.rid for member in batch.members[:MAX_NAMED]]
    others = len(batch.members) - len(named)
    listed = ", ".join(named) + (f" and {others:,} more" if others else "")
    return f"{'a prefill' if is_a_prefill else 'a decode step'} for {listed}"


def _share(member: Member) -> str:
    earlier = f" after {member.start:,}" if member.start else ""
    return f"{member.rid} ({counted(member.rows or 0, 'token')}{earlier})"
