"""The sequences that ranks are compared on, built from the event table.

A query has a fixed cost, so each one here runs on all ranks at once.
"""

from collections.abc import Mapping
from typing import Any

import polars as pl

from kvforensics.replay.align import Track
from kvforensics.replay.timeline import Boot

kind = pl.col("kind")
NOTHING = pl.lit(None, pl.UInt64)
Lines = Mapping[str, pl.DataFrame]  # by rank
member = pl.element().struct


def digest(*columns: str | pl.Expr) -> pl.Expr:
    return pl.struct(*columns).hash()


def tracks(
    lines: Lines,
    key: pl.Expr,
    content: pl.Expr,
    plan: pl.Expr = NOTHING,
    seat: pl.Expr = NOTHING,
    plan_row: pl.Expr = NOTHING,
    *,
    where: pl.Expr | bool = True,
) -> dict[str, Track]:
    """Each rank's lines that meet `where`. `key` is computed before that, within the rank."""
    if not lines:
        return {}
    steps = pl.concat(lines.values()).with_columns(key=key.over("rank")).filter(where)
    columns = steps.select(
        "rank",
        keys="key",
        rows="row",
        times=pl.col("time").dt.epoch("ms"),
        contents=content,
        plans=plan,
        seats=seat,
        plan_rows=plan_row,
    )
    parts, empty = columns.partition_by("rank", as_dict=True, include_key=False), columns.drop("rank").clear()
    own: dict[str, dict[str, Any]] = {rank: parts.get((rank,), empty).to_dict(as_series=False) for rank in lines}
    return {rank: Track(**lists) for rank, lists in own.items()}


def ordered(lines: Lines, *columns: str, where: pl.Expr | None = None) -> dict[str, Track]:
    """Lines with no counter of their own."""
    where = pl.col("row").is_not_null() if where is None else where.fill_null(False)
    return tracks(lines, where.cum_sum().cast(pl.Int64) - 1, digest(*columns), where=where)


def batch_lines(boot: Boot) -> dict[str, pl.DataFrame]:
    """Each rank's EXTENT, ADMIT and void lines, with each ADMIT joined to the EXTENT that planned it.

    `piped` marks the lines of the pipeline loop, the only one that prints ADMIT. `discarded` marks an EXTENT that
    was followed by something other than its launch, and `stray` an ADMIT that a void followed.
    """
    columns = ("rank", "row", "kind", "name", "time", "n", "fwd_ct", "microbatch", "bs", "width", "tokens", "rids")
    lines = boot.select(["extent", "admit", "void", "cutover"], *columns)
    plans = boot.select(["extent"], "row", "reqs").select(
        "row",
        plan=pl.col("reqs").list.eval(pl.element().hash()).cast(pl.List(pl.String)).list.join(" ").hash(),
        rows=pl.col("reqs").list.eval(member.field("rows")).list.sum(),
        members=pl.col("reqs").list.len(),
    )
    lines = lines.join(plans, on="row", how="left", maintain_order="left")
    # A decode batch counts its input ids, and its `extend` is left over from an earlier batch.
    width = pl.when(pl.col("tokens").is_null()).then("width")
    lines = lines.with_columns(content=digest("bs", width, pl.col("rids").list.join(",")))
    launches = (kind == "admit") & (pl.col("rows").shift() == width) & (pl.col("members").shift() == pl.col("bs"))
    to_pipeline = pl.when(kind == "cutover").then(pl.col("name") == "pp")
    piped = to_pipeline.forward_fill().fill_null(~to_pipeline.backward_fill()).fill_null(True) & (kind == "admit").any()
    fate = kind.shift(-1)
    derived = {
        "plan": pl.when(launches).then(pl.col("plan").shift()).otherwise("plan"),
        "plan_row": pl.when(launches).then(pl.col("row").shift()).when(kind == "extent").then("row"),
        "piped": piped,
        "discarded": ((kind == "extent") & ((fate == "void") | (piped & (fate != "admit")))).fill_null(False),
        "stray": (kind == "admit") & (fate == "void"),
    }
    lines = lines.with_columns(**{name: value.over("rank") for name, value in derived.items()})
    return {rank: part for (rank,), part in lines.partition_by("rank", as_dict=True).items() if rank}


def launches(lines: Lines) -> dict[str, Track]:
    """Pipeline stages' batches by `fwd_ct`.

    An EXTENT counts where it was launched, so a discarded plan offsets nothing. The last may still be waiting.
    """
    # `fwd_ct` goes on counting outside the pipeline loop, so a cutover leaves the next one unknown.
    following = pl.when(kind == "cutover").then(-1).otherwise(pl.col("fwd_ct") + 1).forward_fill()
    waiting = (kind == "extent") & pl.col("rank").is_last_distinct() & (pl.col("key") > 0)
    key, content = pl.coalesce("fwd_ct", following), pl.when(kind == "admit").then("content")
    facts = map(pl.col, ("plan", "microbatch", "plan_row"))
    return tracks(lines, key, content, *facts, where=(kind == "admit") | waiting)


def plans(lines: Lines) -> dict[str, Track]:
    """EXTENT lines by `n`, less the plans that a rank discarded."""
    discarded = pl.col("discarded")
    return tracks(lines, pl.col("n") - discarded.cum_sum(), pl.col("plan"), where=(kind == "extent") & ~discarded)
