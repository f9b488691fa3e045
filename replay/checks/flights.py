"""A request that was released while a batch still had its slots, and then took that batch's result."""

import polars as pl

from kvforensics.parsers.formats.kinds import Kind
from kvforensics.parsers.trace_events import How, StaleEvent

from ..findings import PROVEN, Detail, Finding, FindingKind, Role
from ..model.boot import Boot
from ..model.lives import life_of
from ..model.result import Result, finding

MAX_READ = 64  # lines


def check_releases_in_flight(boot: Boot) -> Result:
    return Result([_in_flight(boot, boot.at(StaleEvent, row)) for row in boot.rows(Kind.TRACE_STALE).head(MAX_READ)])


def _in_flight(boot: Boot, stale: StaleEvent) -> Finding:
    """The recorder's line is the proof. The others tell how it came about, if the trace holds them."""
    batches = boot.select([Kind.TRACE_BATCH], "row", "rank", "n").filter(pl.col("rank") == stale.rank, n=stale.n)
    launch = next(iter(batches["row"]), None)
    since = [line for line in life_of(boot, stale.rank, stale.rid) if launch and launch < line.row < stale.row]
    release = next((line for line in since if line.kind == Kind.TRACE_FINISH), None)
    retraction = next((line.row for line in since if line.how == How.RETRACT), None)
    return finding(
        boot,
        FindingKind.ALIASING,
        (release or stale).row,
        f"Request {stale.rid} was released while batch {stale.n} still had its slots in flight. It was admitted anew, "
        "and then took a token from that batch, so two batches ran it at once.",
        {
            Role.IN_FLIGHT: launch,
            Role.RELEASED: release.row if release else None,
            Role.RETRACTED: retraction,
            Role.STALE_RESULT: stale.row,
        },
        detail=Detail.IN_FLIGHT,
        anchors={stale.rank or "": stale.row},
        owner_certainty=PROVEN,
        rids=(stale.rid,),
        site=(release or stale).site,
    )
