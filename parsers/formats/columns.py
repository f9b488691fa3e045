"""The event table's columns."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import polars as pl

from .kinds import Kind

MAIN = "main"  # the rank of a scheduler whose lines carry no tag
MAX_ID = 2**31 - 1  # request rows hold int32 locations
CUTS = (8, 12, 16)  # the lengths at which line formats cut a request id
MEMBER = pl.Struct({"rid": pl.String, "start": pl.Int64, "end": pl.Int64, "prefix": pl.Int64, "rows": pl.Int64})
FRAME = pl.Struct({"file": pl.String, "line": pl.Int64, "function": pl.String})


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
ROTATION_OF = "rotation_of"
LOG = "#log"  # while several logs are one frame, the number of each row's. No user's field can have this name
DEATH_ELSEWHERE = "death_elsewhere"  # the name of a note: a file that was skipped tells of a death
FOLDED = "folded"  # a trace's middle is held as a checkpoint
UNEXAMINED = "unexamined"  # and something is wrong in there
# docs/formats.md says what each one holds.
FIELDS: dict[str, Any] = {
    **_typed(pl.Categorical, "name pool site error rid"),
    **_typed(pl.String, "key value more"),
    "rids": pl.List(pl.String),
    "reqs": pl.List(MEMBER),
    "frames": pl.List(FRAME),
    **_typed(pl.List(pl.Int64), "slots source buffer"),
    **_typed(pl.Int64, "n fwd_ct microbatch bs width prefix local node index new count seq tip state page_size"),
    "stack": pl.Int32,
    **_typed(pl.Int64, "total available evictable protected session_held uncached withheld"),
    **_typed(pl.Int64, "double_owned duplicates free_and_cached tokens running queued"),
    **_typed(pl.Int64, "mamba_used mamba_available mamba_cached rows_available"),
    **_typed(pl.Float64, "usage swa_usage mamba_usage free_memory"),
    **_typed(pl.Boolean, "ok fractional"),
}
COLUMNS: dict[str, Any] = {**BASE, **FIELDS, "text": pl.String, ROTATION_OF: pl.Categorical}


def conform(frame: pl.DataFrame) -> pl.DataFrame:
    """All standard columns in their order, then those of users' own formats."""
    missing = [pl.lit(None, dtype).alias(name) for name, dtype in COLUMNS.items() if name not in frame.columns]
    return frame.with_columns(missing).select(*COLUMNS, pl.exclude(*COLUMNS))


class Note(NamedTuple):
    """About an input as a whole. It travels with the table, so a stored table keeps its blind spots."""

    file: str
    name: str
    text: str
    lines: int | None = None


def note_rows(notes: Iterable[Note]) -> pl.DataFrame:
    rows = [(file, Kind.NOTE.value, name, lines, text) for file, name, text, lines in notes]
    schema = {column: COLUMNS[column] for column in ("file", "kind", "name", "count", "text")}
    return pl.DataFrame(rows, schema, orient="row")


def note(file: str, name: str, text: str, count: int | None = None) -> pl.DataFrame:
    return note_rows([Note(file, name, text, count)])
