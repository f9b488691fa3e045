"""The format table: the built-in rows, and those that users add in a TOML file."""

import tomllib
from typing import Any

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.fork import FORK
from kvforensics.parsers.formats import Format, keyed
from kvforensics.parsers.patterns import literal, native
from kvforensics.parsers.schema import COLUMNS, FIELDS, NOT_EVENTS
from kvforensics.parsers.sources import StrPath
from kvforensics.parsers.stock import STOCK
from kvforensics.parsers.trace import TRACE

BUILT_IN = (*TRACE, *FORK, *STOCK)  # the first row whose marker matches wins
SCAFFOLDING = ("frame", "chained")  # read only to put records together
KINDS = (*dict.fromkeys(f.kind for f in BUILT_IN if f.kind not in SCAFFOLDING), "error", "malformed", *NOT_EVENTS)
TYPES: dict[str, Any] = {
    "int": pl.Int64,
    "float": pl.Float64,
    "bool": pl.Boolean,
    "str": pl.String,
    "ints": pl.List(pl.Int64),
    "strs": pl.List(pl.String),
}
RESERVED = {*COLUMNS, "origin", "prefixed", "marker", "raw", "row", "step", "forward"} - set(FIELDS) | {"key", "value"}


def load_formats(path: StrPath | None) -> tuple[Format, ...]:
    """The user's rows, then the built-in ones."""
    if path is None:
        return BUILT_IN
    try:
        with open(path, "rb") as file:
            rows = tomllib.loads(file.read().decode("utf-8-sig")).get("format")
        if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
            raise ValueError("it has no [[format]] table")
        types: dict[str, Any] = {name: pl.String if t == pl.Categorical else t for name, t in FIELDS.items()}
        return (*(_user_format(row, types) for row in rows), *BUILT_IN)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _user_format(row: dict[str, Any], types: dict[str, Any]) -> Format:
    kind, marker, specs, agree_on = row.get("kind"), row.get("marker"), row.get("fields", {}), row.get("agree_on")
    if unknown := set(row) - {"kind", "marker", "fields", "agree_on"}:
        raise ValueError(f"unknown key {min(unknown)!r}; a format has kind, marker, fields and agree_on")
    if not (isinstance(kind, str) and isinstance(marker, str) and kind and marker and isinstance(specs, dict)):
        raise ValueError("each format needs a kind, a marker and a table of fields")
    if kind in (*KINDS, *SCAFFOLDING) or kind.startswith("trace_"):
        raise ValueError(f"the kind {kind!r} is built in; choose another name")
    if agree_on is not None and (not isinstance(agree_on, str) or agree_on not in specs):
        raise ValueError(f"{kind}: agree_on names {agree_on!r}, which is not one of its fields")
    fields = {name: _user_field(name, spec, types) for name, spec in specs.items()}
    own = {name: types[name] for name in specs if name not in FIELDS}
    return Format(kind, literal(marker), marker, fields, agree_on or "", types=own, agree_on=agree_on)


def _user_field(name: str, spec: Any, types: dict[str, Any]) -> str:
    spec = spec if isinstance(spec, dict) else {"type": spec}
    dtype = TYPES.get(str(spec.get("type")))
    if dtype is None:
        raise ValueError(f"field {name!r}: the type must be one of {', '.join(TYPES)}")
    if name in RESERVED or not name.isidentifier() or types.setdefault(name, dtype) != dtype:
        raise ValueError(f"field {name!r}: the name is taken or no identifier; rename it and set key = {name!r}")
    pattern = str(spec.get("pattern") or keyed(literal(str(spec.get("key", name))), dtype))
    try:
        groups = pl.Series([""]).str.extract_groups(native(pattern)).struct.fields
    except pl.exceptions.PolarsError:
        groups = []
    if len(groups) != 1:
        raise ValueError(f"field {name!r}: the pattern must be a regular expression with one group")
    return pattern
