"""The sequences that ranks are compared on, built from the event table."""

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
    columns = steps.select(k=key, r="row", t=pl.col("time").dt.epoch("ms"), c=content, p=plan, s=seat)
    return Track(*(column.to_list() for column in columns.get_columns()))


def ordered(steps: pl.DataFrame, *columns: str) -> Track:
    """Lines with no counter of their own."""
    return track(steps, pl.int_range(pl.len()), digest(*columns))


def batch_lines(boot: Boot) -> dict[str, pl.DataFrame]:
    """Each rank's EXTENT and ADMIT lines, with each ADMIT joined to the EXTENT that planned it.

    `fate` of an EXTENT is the kind of the rank's next such line: admit, void, extent, or null at the end.
    """
    columns = ("rank", "row", "kind", "time", "n", "fwd_ct", "microbatch", "bs", "width", "tokens", "rids", "reqs")
    lines = boot.select(["extent", "admit", "void"], *columns)
    plans = lines.filter(kind == "extent").select(
        "row",
        plan=pl.col("reqs").list.eval(pl.element().hash()).cast(pl.List(pl.String)).list.join(" ").hash(),
        rows=pl.col("reqs").list.eval(member.field("rows")).list.sum(),
        members=pl.col("reqs").list.len(),
    )
    lines = lines.drop("reqs").join(plans, on="row", how="left", maintain_order="left")
    before = {name: pl.col(name).shift().over("rank") for name in ("row", "plan", "rows", "members")}
    # A decode batch counts its input ids, and its `extend` is left over from an earlier batch.
    width = pl.when(pl.col("tokens").is_null()).then("width")
    launches = (kind == "admit") & (before["rows"] == width) & (before["members"] == pl.col("bs"))
    lines = lines.with_columns(
        content=digest("bs", width, pl.col("rids").list.join(",")),
        plan=pl.when(launches).then(before["plan"]).otherwise("plan"),
        plan_row=pl.when(launches).then(before["row"]).when(kind == "extent").then("row"),
        fate=kind.shift(-1).over("rank"),
    )
    return {rank: part for (rank,), part in lines.partition_by("rank", as_dict=True).items() if rank}


def launches(lines: pl.DataFrame) -> tuple[Track, list[int | None]]:
    """A pipeline stage's batches by `fwd_ct`, and the row of each one's EXTENT.

    An EXTENT counts where it was launched, so a discarded plan offsets nothing. The last may still be waiting.
    """
    next_count = pl.col("fwd_ct").forward_fill() + 1
    waiting = (kind == "extent") & pl.col("fate").is_null() & (kind.shift() != "extent")
    steps = lines.with_columns(key=pl.coalesce("fwd_ct", next_count)).filter((kind == "admit") | waiting)
    steps = steps.drop_nulls("key")
    content = pl.when(kind == "admit").then("content")
    return track(steps, pl.col("key"), content, pl.col("plan"), pl.col("microbatch")), steps["plan_row"].to_list()


def plans(lines: pl.DataFrame) -> Track:
    """A rank's EXTENT lines by `n`, less the plans that it discarded."""
    steps = lines.filter((kind == "extent") & pl.col("fate").ne_missing("void"))
    return track(steps, pl.col("n"), pl.col("plan"))
