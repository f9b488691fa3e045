"""The event table's columns, and its stored form."""

from itertools import accumulate, pairwise
from typing import IO, Any

import polars as pl

from kvforensics.parsers.errors import InputError

TABLE_VERSION = 1
VERSION_KEY = "kvforensics.table"
MAIN = "main"  # the rank of a scheduler whose lines carry no tag
MAX_ID = 2**31 - 1  # request rows hold int32 locations
CUTS = (8, 12, 16)  # the lengths at which line formats cut a request id
SLICE = 1 << 17
MEMBER = pl.Struct({"rid": pl.String, "start": pl.Int64, "end": pl.Int64, "prefix": pl.Int64, "rows": pl.Int64})


def _typed(dtype: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), dtype)


BASE: dict[str, Any] = {
    "file": pl.Categorical,
    "line": pl.Int64,
    "time": pl.Datetime("ms"),
    "boot": pl.Int32,
    "rank": pl.Categorical,
    "kind": pl.Categorical,
}
# docs/formats.md says what each one holds.
FIELDS: dict[str, Any] = {
    **_typed(pl.Categorical, "name pool site error rid"),
    **_typed(pl.String, "key value"),
    "rids": pl.List(pl.String),
    "reqs": pl.List(MEMBER),
    **_typed(pl.List(pl.Int64), "slots source buffer"),
    **_typed(pl.Int64, "n fwd_ct microbatch bs width prefix local node index new count seq tip state page_size"),
    **_typed(pl.Int64, "total available evictable protected session_held uncached withheld"),
    **_typed(pl.Int64, "double_owned duplicates free_and_cached tokens running queued"),
    **_typed(pl.Int64, "mamba_used mamba_available mamba_cached rows_available"),
    **_typed(pl.Float64, "usage swa_usage mamba_usage"),
    **_typed(pl.Boolean, "ok fractional"),
}
COLUMNS: dict[str, Any] = {**BASE, **FIELDS, "text": pl.String}
BOOT_LINES = ("server_args", "pool_size", "trace_begin")
# Rows that describe the input, or only show that a rank was alive.
NOT_EVENTS = ("note", "other")


def conform(frame: pl.DataFrame) -> pl.DataFrame:
    """All standard columns in their order, then those of users' own formats."""
    missing = [pl.lit(None, dtype).alias(name) for name, dtype in COLUMNS.items() if name not in frame.columns]
    return frame.with_columns(missing).select(*COLUMNS, pl.exclude(*COLUMNS))


def with_series(frame: pl.DataFrame, **columns: pl.Series) -> pl.DataFrame:
    """`with_columns` for a large table: it would copy every column to line their chunks up with the new ones."""
    ends = list(accumulate(frame.to_series(1).chunk_lengths(), initial=0))
    pieces = {name: [column.slice(a, b - a) for a, b in pairwise(ends)] for name, column in columns.items()}
    return frame.with_columns(pl.concat(parts, rechunk=False).alias(name) for name, parts in pieces.items())


def take(frame: pl.DataFrame, rows: pl.Series) -> pl.DataFrame:
    """These rows, which must ascend. Indexing a large table would first copy it into one chunk."""
    if len(rows) and rows[-1] - rows[0] + 1 == len(rows):
        return frame.slice(rows[0], len(rows))
    if frame.height <= SLICE:
        return frame[rows]
    starts = range(0, frame.height, SLICE)
    ends = [0, *rows.search_sorted(pl.Series([start + SLICE for start in starts], dtype=rows.dtype))]
    parts = (rows.slice(a, b - a) for a, b in pairwise(ends) if b > a)
    taken = [frame.slice(own[0], own[-1] - own[0] + 1)[own - own[0]] for own in parts]
    return pl.concat(taken, rechunk=True) if taken else frame.clear()


def note(file: str, name: str, text: str, count: int | None = None) -> pl.DataFrame:
    """A row about an input as a whole. It travels with the table, so a stored table keeps its blind spots."""
    row = {"file": file, "kind": "note", "name": name, "count": count, "text": text}
    return pl.DataFrame([row], schema={column: COLUMNS[column] for column in row})


def write_table(events: pl.DataFrame, file: IO[bytes]) -> None:
    events.write_parquet(file, metadata={VERSION_KEY: str(TABLE_VERSION)})


def read_table(path: str) -> pl.DataFrame:
    try:
        with open(path, "rb") as file:
            version = pl.read_parquet_metadata(file).get(VERSION_KEY)
            if version is None:
                raise InputError(f"{path} is a Parquet file, but not an event table written by `kvforensics events`")
            if version != str(TABLE_VERSION):
                raise InputError(f"{path} is an event table of version {version}; upgrade kvforensics to read it")
            file.seek(0)
            return pl.read_parquet(file)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file: {error}") from None
