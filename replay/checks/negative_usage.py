"""A batch line's usage goes below zero long before the idle check notices a surplus."""

from collections.abc import Iterator

import polars as pl

from kvforensics.parsers.formats.kinds import Kind

from ..findings import Finding, FindingKind, Role, Standing
from ..model.boot import Boot
from ..model.pools import POOLS, Pool
from ..model.queries import any_row_where
from ..model.result import Result, finding

USAGE_COLUMNS = {column for pool in POOLS.values() for column in pool.usage_columns}
_has_a_negative_line = any_row_where(pl.any_horizontal(pl.col(sorted(USAGE_COLUMNS)) < 0), Kind.PREFILL, Kind.DECODE)


def check_negative_usage(boot: Boot) -> Result:
    if boot.has(Kind.KVCACHED) or not _has_a_negative_line(boot):
        return Result()
    return Result([found for pool in POOLS.values() if pool.usage_columns for found in _first_on_each_rank(boot, pool)])


def _first_on_each_rank(boot: Boot, pool: Pool) -> Iterator[Finding]:
    lines = boot.select([Kind.PREFILL, Kind.DECODE], "rank", "row", *pool.usage_columns)
    negative = lines.filter(pl.any_horizontal(pl.col(pool.usage_columns) < 0)).drop_nulls("rank")
    for row in negative.unique("rank", keep="first", maintain_order=True)["row"]:
        used = boot.events[pool.used][row] if pool.used else None
        yield finding(
            boot,
            FindingKind.SURPLUS,
            row,
            f"Usage of the {pool.name} pool is negative: free and cached add up to more than the pool.",
            {Role.NEGATIVE: row},
            standing=Standing.SYMPTOM,
            pool=pool.name,
            amount=None if used is None else -used,
        )
