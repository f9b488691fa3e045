"""The lines of SGLang's web server in Rust. They have a prefix of their own, whose time is UTC and not the host's."""

import polars as pl

from .dialect import ERROR_LEAD
from .patterns import DATE, LEVEL, STAMP, native

MODULE = r"sglang_(?:server|processor)(?:::\w+)*: "
RUST_PREFIX = rf"{STAMP}Z +{LEVEL} {MODULE}"
# Whole seconds, as the schedulers print them.
RUST_LINE = native(
    rf"""^(?P<lead>[^'"]*?)(?P<day>{DATE})T(?P<clock>\d\d:\d\d:\d\d)\.\d+Z +{LEVEL} {MODULE}(?P<text>.*)$"""
)
IN_UTC = "in_utc"  # stands for such a line's tags, and names the column that marks its event
ZONE_STEP = 15 * 60_000  # milliseconds; every zone is a multiple of it
OUT_OF_ORDER = 60_000  # by so much a line may stand out of its place


def with_rust_prefixes(parts: pl.DataFrame) -> pl.DataFrame:
    """For lines in their parts, with the `raw` line beside them."""
    if not parts["raw"].str.contains(" sglang_", literal=True).any():
        return parts
    found = parts["raw"].str.extract_groups(RUST_LINE).struct
    is_quoted = found.field("lead").str.contains(native(ERROR_LEAD))
    is_rusts = (~parts["prefixed"] & ~is_quoted).fill_null(False)
    own = {
        "stamp": found.field("day") + " " + found.field("clock"),
        "tags": pl.lit(IN_UTC),
        "text": found.field("text"),
        "prefixed": pl.lit(True),
    }
    return parts.with_columns(pl.when(is_rusts).then(value).otherwise(name).alias(name) for name, value in own.items())


def in_local_time(events: pl.DataFrame, log: str) -> pl.DataFrame:
    """Moves these lines into the zone of their `log`'s other lines. Where nothing proves the zone, they get no time."""
    if IN_UTC not in events:
        return events
    lines = events.select(pl.col(IN_UTC).fill_null(False), pl.col("time").cast(pl.Int64), log=log)
    moved = (lines["time"] + _zones(lines) * ZONE_STEP).cast(pl.Datetime("ms"))
    return events.with_columns(time=moved.zip_with(lines[IN_UTC], events["time"])).drop(IN_UTC)


def _zones(lines: pl.DataFrame) -> pl.Series:
    """A line lies between the Python lines around it. Where these are close, only one zone fits."""
    in_utc, time, least, most = (pl.col(name) for name in (IN_UTC, "time", "least", "most"))
    local = pl.when(~in_utc).then(time)
    lines = lines.with_columns(
        least=((local.forward_fill().over("log") - OUT_OF_ORDER - time) / ZONE_STEP).ceil(),
        most=((local.backward_fill().over("log") + OUT_OF_ORDER - time) / ZONE_STEP).floor(),
    )
    nearest = pl.when(in_utc & (least == most)).then(least).forward_fill().backward_fill().over("log")
    does_not_fit = ((nearest < least) | (nearest > most)).fill_null(False)  # as once the clocks were changed
    return lines.select(pl.when(~does_not_fit).then(nearest).cast(pl.Int64)).to_series()
