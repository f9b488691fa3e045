"""Stamps to times."""

from datetime import datetime, timedelta

import polars as pl

NO_DATE = datetime(1970, 1, 1)  # the day of a stamp that names none
TO_SECONDS = len("2026-09-04 21:00:00")
TO_MILLISECONDS = len("2026-09-04 21:00:00.000")


def parse_stamps(stamps: pl.Series) -> pl.Series:
    times = _parse_stock_stamps(stamps)
    if times.null_count() == stamps.null_count():
        return times
    stamps = stamps.str.replace_many({"T": " ", ",": "."})
    is_undated = (stamps.str.slice(2, 1) == ":").fill_null(False)
    dated = (f"{NO_DATE:%Y-%m-%d} " + stamps).zip_with(is_undated, stamps)
    return dated.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="ms", strict=False)


def _parse_stock_stamps(stamps: pl.Series) -> pl.Series:
    """Whole seconds repeat, so apart from the milliseconds most come from polars' cache. It saves a trace 9%."""
    stamp = pl.col("stamp").str
    second = stamp.head(TO_SECONDS).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="ms", strict=False)
    milliseconds = (
        pl.when(stamp.len_bytes() == TO_SECONDS)
        .then(0)
        .when(stamp.len_bytes() == TO_MILLISECONDS)
        .then(stamp.tail(3).cast(pl.Int64, strict=False))
    )
    time = (second.cast(pl.Int64) + milliseconds).cast(pl.Datetime("ms"))
    return stamps.to_frame("stamp").select(time).to_series()


def fill_dates(events: pl.DataFrame, log: str) -> pl.DataFrame:
    """A time without a date takes the date of the line before it in its `log`, or counts days from NO_DATE."""
    time, undated = pl.col("time"), pl.col("undated")
    is_undated = time < NO_DATE + timedelta(days=1)
    if not events.select(is_undated.any()).item():
        return events
    day = pl.when(~is_undated).then(time.dt.truncate("1d")).forward_fill().backward_fill().over(log)
    on_that_day = day.fill_null(NO_DATE).dt.combine(time.dt.time(), "ms")
    events = events.with_columns(undated=is_undated, time=pl.when(is_undated).then(on_that_day).otherwise(time))

    # A clock that falls by hours has passed midnight. A rank that lags may print from before it once more.
    change = time.forward_fill().diff()
    midnights = (change < -timedelta(hours=12)).cast(pl.Int64) - (change > timedelta(hours=23)).cast(pl.Int64)
    days = pl.when(undated & undated.shift()).then(midnights).fill_null(0).cum_sum().over(log)
    later = time + pl.duration(days=days, time_unit="ms")
    return events.with_columns(time=pl.when(undated).then(later).otherwise(time)).drop("undated")
