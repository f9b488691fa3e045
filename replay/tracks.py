"""The sequences that ranks are compared on, built from the event table."""

from typing import Any

import polars as pl

from kvforensics.replay.align import Track
from kvforensics.replay.timeline import Boot

kind = pl.col("kind")
NOTHING = pl.lit(None, pl.UInt64)
member = pl.element().struct


def digest(*columns: str | pl.Expr) -> pl.Expr:
    return pl.struct(*columns).hash()


def track(
    steps: pl.DataFrame, key: pl.Expr, content: pl.Expr, plan: pl.Expr = NOTHING, seat: pl.Expr = NOTHING
) -> Track:
    columns = steps.select(
        keys=key, rows="row", times=pl.col("time").dt.epoch("ms"), contents=content, plans=plan, seats=seat
    )
    lists: dict[str, Any] = columns.to_dict(as_series=False)
    return Track(**lists)


def ordered(steps: pl.DataFrame, *columns: str) -> Track:
    """Lines with no counter of their own."""
    return track(steps, pl.int_range(pl.len()), digest(*columns))


def batch_lines(boot: Boot) -> dict[str, pl.DataFrame]:
    """Each rank's EXTENT, ADMIT and void lines, with each ADMIT joined to the EXTENT that planned it.

    `piped` marks the lines of the pipeline loop, the only one that prints ADMIT. `discarded` marks an EXTENT that
    was followed by something other than its launch, and `stray` a void that followed no such EXTENT.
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
        "stray": (kind == "void") & (kind.shift() == "admit"),
    }
    parts = lines.partition_by("rank", as_dict=True).items()
    return {rank: part.with_columns(**derived) for (rank,), part in parts if rank}


def launches(lines: pl.DataFrame) -> tuple[Track, list[int | None]]:
    """A pipeline stage's batches by `fwd_ct`, and the row of each one's EXTENT.

    An EXTENT counts where it was launched, so a discarded plan offsets nothing. The last may still be waiting.
    """
    # `fwd_ct` goes on counting outside the pipeline loop, so a cutover leaves the next one unknown.
    following = pl.when(kind == "cutover").then(-1).otherwise(pl.col("fwd_ct") + 1).forward_fill()
    waiting = (kind == "extent") & kind.shift(-1).is_null() & (following > 0)
    steps = lines.with_columns(key=pl.coalesce("fwd_ct", following)).filter((kind == "admit") | waiting)
    content = pl.when(kind == "admit").then("content")
    return track(steps, pl.col("key"), content, pl.col("plan"), pl.col("microbatch")), steps["plan_row"].to_list()


def plans(lines: pl.DataFrame) -> Track:
    """A rank's EXTENT lines by `n`, less the plans that it discarded."""
    steps = lines.with_columns(key=pl.col("n") - pl.col("discarded").cum_sum())
    return track(steps.filter(kind == "extent", ~pl.col("discarded")), pl.col("key"), pl.col("plan"))
