"""The lines of SGLang's web server in Rust. They have a prefix of their own, whose time is UTC and not the host's."""

import polars as pl

from .patterns import DATE, LEVEL, STAMP, native

MODULE = r"sglang_(?:server|processor)(?:::\w+)*: "
RUST_PREFIX = rf"{STAMP}Z +{LEVEL} {MODULE}"
# Whole seconds, as the schedulers print them.
RUST_LINE = native(rf"""^[^'"]*?(?P<day>{DATE})T(?P<clock>\d\d:\d\d:\d\d)\.\d+Z +{LEVEL} {MODULE}(?P<text>.*)$""")
IN_UTC = "in_utc"  # stands for such a line's tags, and names the column that marks its event
ZONE_STEP = 15 * 60_000  # milliseconds; every zone is a multiple of it
OUT_OF_ORDER = 60_000  # by so much a line may stand too late in its file
NEAREST = 20  # estimates of the zone, which changes with daylight saving time


def with_rust_prefixes(parts: pl.DataFrame) -> pl.DataFrame:
    """For lines in their parts, with the `raw` line beside them."""
    if not parts["raw"].str.contains(" sglang_", literal=True).any():
        return parts
    found = parts["raw"].str.extract_groups(RUST_LINE).struct
    is_rusts = found.field("text").is_not_null()
    own = {
        "stamp": found.field("day") + " " + found.field("clock"),
        "tags": pl.lit(IN_UTC),
        "text": found.field("text"),
        "prefixed": pl.lit(True),
    }
    return parts.with_columns(pl.when(is_rusts).then(value).otherwise(name).alias(name) for name, value in own.items())


def in_local_time(events: pl.DataFrame) -> pl.DataFrame:
    """Moves these lines into the zone of their file's other lines. Where nothing tells that zone, they get no time."""
    if IN_UTC not in events:
        return events
    lines = events.select("file", pl.col(IN_UTC).fill_null(False), pl.col("time").cast(pl.Int64))
    moved = lines.select(pl.col("time") + _zones(lines)).to_series().cast(pl.Datetime("ms"))
    return events.with_columns(time=moved.zip_with(lines[IN_UTC], events["time"])).drop(IN_UTC)


def _zones(lines: pl.DataFrame) -> pl.Series:
    """For each line, the least zone that puts the latest lines in UTC after the Python lines above them."""
    in_utc, time, above = pl.col(IN_UTC), pl.col("time"), pl.col("above")
    lines = lines.with_row_index("row").with_columns(above=pl.when(~in_utc).then(time).forward_fill().over("file"))
    # Only the first under each Python line counts. After a quiet hour even that one gives too low an estimate.
    firsts = lines.filter(in_utc).drop_nulls("above").unique(["file", "above"], keep="first", maintain_order=True)
    least = ((above - OUT_OF_ORDER - time) / ZONE_STEP).ceil().cast(pl.Int64) * ZONE_STEP
    estimates = firsts.select("row", zone=least.rolling_max(NEAREST, min_samples=1).over("file"))
    lines = lines.join(estimates, on="row", how="left", maintain_order="left")
    return lines.select(pl.col("zone").forward_fill().backward_fill().over("file")).to_series()
