"""Reads the fields of lines that share one format."""

import re
from typing import Any

import polars as pl

from .errors import InputError
from .formats.columns import FIELDS, MAX_ID, MEMBER
from .formats.kinds import Kind, Occasion
from .formats.row import Format
from .text.patterns import native

POOL_SPELLINGS = {"full": "kv", "mamba-active": "mamba", "window": "swa"}
OCCASION_SPELLINGS = {"leak detected": Occasion.IDLE, "Leak Detected": Occasion.BUSY, "BUSY": Occasion.PROBE}
FALSE_SPELLINGS = ["false", "0", "no", "off"]
MEMBER_TUPLE = r"\('([^']*)', ([^,]+), ([^,]+), ([^,]+), ([^)]+)\)"
# Columns whose numbers would size a pool, and what an error calls them.
BOUNDED = {
    "slots": "slot id",
    "source": "slot id",
    "buffer": "slot id",
    "new": "slot id",
    "state": "slot id",
    "tip": "page id",
    "total": "pool size",
}
TRACE_IDS = ("slots", "tip", "state")
MARKER_WORDS = 2  # `#KVT draw`
MAX_WORDS = 30


def read_fields(lines: pl.DataFrame, form: Format) -> pl.DataFrame:
    """The lines with a column for each field of `body`, and `parsed`: whether the line is well-formed."""
    printed = _split_words(lines["body"], form) if form.words else None
    if printed is None:
        body = pl.col("body").str
        printed = lines.select(body.extract(native(pattern)).alias(name) for name, pattern in form.fields.items())
    _refuse_absurd_numbers(printed, lines["line"])
    types = FIELDS | dict(form.types)
    events = lines.hstack(printed.select(_typed(name, types[name], form) for name in printed.columns))
    constants = [pl.lit(str(value), FIELDS[name]).alias(name) for name, value in form.constants.items()]
    events = events.with_columns(*constants, parsed=_is_well_formed(events, printed, form))
    if form.agree_on:
        statement = [pl.format(name + "={}", printed[name].fill_null("?")) for name in printed.columns]
        events = events.with_columns(key=printed[form.agree_on], value=pl.concat_str(statement, separator=" "))
    return events


def _split_words(bodies: pl.Series, form: Format) -> pl.DataFrame | None:
    """The fields by position, if all lines have the same keys in one order. Saves a sixth of the time on a trace."""
    first_words = bodies[0].split(" ", MARKER_WORDS + MAX_WORDS)[MARKER_WORDS:]
    keys = [word.partition("=")[0] for word in first_words]
    are_distinct_names = len(set(keys)) == len(keys) and all(key.isidentifier() for key in keys)
    if not (are_distinct_names and 0 < len(keys) < MAX_WORDS):
        return None
    split = bodies.str.split(" ")
    if split.list.len().max() != MARKER_WORDS + len(keys):
        return None
    values = {}
    for position, key in enumerate(keys, MARKER_WORDS):
        words = split.list.get(position, null_on_oob=True)
        if not words.str.starts_with(f"{key}=").all(ignore_nulls=False):
            return None
        values[key] = words.str.strip_prefix(f"{key}=")
    absent = bodies.clear(len(bodies))
    return pl.DataFrame({column: values.get(key, absent) for column, key in form.words.items()})


def _typed(name: str, dtype: Any, form: Format) -> pl.Expr:
    value = pl.col(name)
    if name == "pool":
        value = value.replace(POOL_SPELLINGS)
    if name == "site" and form.kind == Kind.LEDGER:
        value = value.replace({printed: str(occasion) for printed, occasion in OCCASION_SPELLINGS.items()})
    if name == "reqs":
        member = pl.element().str.extract_groups(MEMBER_TUPLE).struct.rename_fields([f.name for f in MEMBER.fields])
        return value.str.extract_all(MEMBER_TUPLE).list.eval(member.cast(MEMBER, strict=False))
    if dtype == pl.List(pl.Int64):
        value = value.str.split(",") if form.words else value.str.extract_all("-?[0-9]+")
    if dtype == pl.List(pl.String):
        return value.str.extract_all("[^', ]+")
    if dtype == pl.Boolean:
        return ~value.str.to_lowercase().is_in(FALSE_SPELLINGS)
    return value.cast(dtype, strict=False)


def _is_well_formed(events: pl.DataFrame, printed: pl.DataFrame, form: Format) -> pl.Expr:
    """It has the required fields, and in a trace every id is a number that an allocator could hand out."""
    tests = [pl.col(name).is_not_null() for name in form.required.split()]
    if "slots" in form.words and events["slots"].explode(empty_as_null=False, keep_nulls=False).has_nulls():
        slots = pl.col("slots").list
        tests.append((slots.drop_nulls().list.len() == slots.len()).fill_null(True))
    for name in TRACE_IDS:
        if name in form.words:
            ids = printed[name]
            if form.kind in (Kind.TRACE_FREE, Kind.TRACE_STRAY):  # a server may release its own mark for "no id"
                ids = ids.str.replace_all(r"-1\b", "1")
            tests.append(pl.lit(~ids.str.contains("-", literal=True).fill_null(False)))
    return pl.all_horizontal(True, *tests)


def _refuse_absurd_numbers(printed: pl.DataFrame, line_numbers: pl.Series) -> None:
    for column in BOUNDED.keys() & set(printed.columns):
        for row in printed[column].str.contains("[0-9]{10}").arg_true():
            for digits in re.findall(r"\d{10,}", printed[column][row]):
                if len(digits) > 10 or int(digits) > MAX_ID:
                    what = f"the {BOUNDED[column]} {digits[:24]}"
                    raise InputError(f"line {line_numbers[row]}: {what} is beyond the limit of {MAX_ID}")
