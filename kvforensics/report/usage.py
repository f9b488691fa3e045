"""Pool usage over time."""

from datetime import UTC
from typing import Any

import polars as pl

from kvforensics.render import words
from kvforensics.replay.analysis import Case
from kvforensics.replay.tenancy import TREE
from kvforensics.report.grid import Grid, bad_row

BUCKETS = 80


def usage_charts(case: Case, grid: Grid) -> list[dict[str, Any]]:
    """One chart for each pool. Each bucket of time keeps its lowest and its highest point."""
    boot, charts = case.boot, []
    sizes = dict(boot.select(["trace_pool"], "pool", "total").iter_rows())
    figures = {"KV": pl.col("usage"), "SWA": pl.col("swa_usage"), "Mamba": pl.col("mamba_usage")}
    if sizes:
        figures = {"KV": 1 - (pl.col("available") + pl.col("evictable")) / max(sizes.get("kv", 1), 1)}
        figures["Mamba"] = 1 - (pl.col("mamba_available") + pl.col("mamba_cached")) / max(sizes.get("mamba", 1), 1)
    kinds = ["trace_batch", "trace_idle"] if sizes else ["prefill", "decode"]
    columns = (
        "rank",
        "time",
        "usage",
        "swa_usage",
        "mamba_usage",
        "available",
        "evictable",
        "mamba_available",
        "mamba_cached",
    )
    lines = boot.select(kinds, *columns).filter(pl.col("rank").is_in(grid.ranks))
    sources = {f"{pool} pool in use": lines.select("rank", "time", value=figure) for pool, figure in figures.items()}
    if all(points["value"].null_count() == points.height for points in sources.values()):
        sources = {"Mamba slots seen with requests": _held(case, grid)}
    finding, t, value = case.first, pl.col("t"), pl.col("value")
    for title, points in sources.items():
        # Lines of one second are spread over it, in their order.
        within = (pl.int_range(pl.len()) * (1 if sizes else 1000) // pl.len()).over("rank", "time")
        points = points.drop_nulls().with_columns(t=pl.col("time").dt.epoch("ms") + within).with_row_index()
        if points.height < 2:
            continue
        bucket = (t - t.min()) * BUCKETS // (t.max() - t.min() + 1)
        extremes = points.group_by("rank", bucket).agg(
            pl.col("index").get(value.arg_min()).alias("low"), pl.col("index").get(value.arg_max()).alias("high")
        )
        kept = points[pl.concat([extremes["low"], extremes["high"]]).unique().sort()]
        series = kept.group_by("rank", maintain_order=True).agg(t, value.round(4))
        marks = {
            "finding": finding and boot.events["time"][bad_row(case, finding)],
            "crash": case.crash and case.crash.time,
        }
        charts.append(
            {
                "title": title,
                "share": title.endswith("in use"),
                "series": [{"rank": words.safe(rank), "t": ts, "v": vs} for rank, ts, vs in series.iter_rows()],
                "marks": {name: at.replace(tzinfo=UTC).timestamp() * 1000 for name, at in marks.items() if at},
            }
        )
    return charts


def _held(case: Case, grid: Grid) -> pl.DataFrame:
    """For a trail with no batch lines."""
    changes = [
        (rank, row, change)
        for rank in grid.ranks
        for x in (case.trails[rank].tenancies if rank in case.trails else ())
        for row, change in ((x.since, 1), (x.until, -1))
        if row is not None and x.owner != TREE
    ]
    frame = pl.DataFrame(changes, {"rank": pl.String, "row": pl.Int64, "change": pl.Int64}, orient="row").sort(
        "row", "change"
    )
    return frame.select(
        "rank", time=case.boot.events["time"].gather(frame["row"]), value=pl.col("change").cum_sum().over("rank")
    )
