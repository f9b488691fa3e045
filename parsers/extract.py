"""Framed lines to typed events, by the format table."""

import re
from collections.abc import Sequence
from typing import Any

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.formats import Format
from kvforensics.parsers.patterns import TAG, native
from kvforensics.parsers.redact import redact
from kvforensics.parsers.schema import FIELDS, MAX_ID, MEMBER

MAX_TEXT = 2000  # characters of a line that the table keeps; fields are read from all of it
CLASS = r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*[a-z\d][A-Z]\w*|\w*(?:Error|Exception))|(?:[a-z_]\w*\.)+[A-Z][a-z]\w*"
ERROR = rf"({CLASS})(?:: |:?$)"
WARNING = r"\S+:\d+: \w*Warning: "
POOLS = {"full": "kv", "mamba-active": "mamba"}
SITES = {"leak detected": "idle", "Leak Detected": "busy", "BUSY": "probe"}
text = pl.col("text")


class Extractor:
    def __init__(self, formats: Sequence[Format]) -> None:
        self.formats = formats
        markers = "|".join(dict.fromkeys(f.marker for f in formats))
        self.marker = native(f"^(?:{markers})")
        self.wanted = native(f"^(?:{markers}|{ERROR}|{WARNING}(?:{markers}))")
        bare = "|".join(f.marker for f in formats if f.bare)
        self.starts_record = rf"^(?:{bare}|{ERROR}|{WARNING}|  |\s*$|```|(?:self|scheduler)\.\w+[.=]|KV cache pool)"
        self._by_marker: dict[str, int] = {}

    def __call__(self, lines: pl.DataFrame, cut_line: int | None) -> pl.DataFrame:
        """One row for each line, in order. `cut_line` is the number of a line that has no line end."""
        lines = lines.with_row_index("row").with_columns(
            text.str.strip_chars_end(), time=_time(pl.col("stamp")), rank=_rank(lines["tags"])
        )
        body = text
        if not lines["prefixed"].all():
            bare = ~pl.col("prefixed")
            error = pl.when(bare).then(text).str.extract(native(f"^{ERROR}")).str.extract(r"([^.]+)$")
            lines = lines.with_columns(error=pl.when(~error.str.ends_with("Warning")).then(error).cast(pl.Categorical))
            body = pl.when(bare).then(text.str.replace(native(f"^(?:{WARNING}|(?:{CLASS}): )"), "")).otherwise(text)
        lines = lines.drop("stamp", "tags").with_columns(body=body)
        marker = lines["body"].str.extract(self.marker, 0)
        found = {seen: self._format_of(seen) for seen in marker.unique().drop_nulls()}
        lines = lines.with_columns(marker=marker.replace_strict(found, default=-1, return_dtype=pl.Int32).fill_null(-1))
        parts = [
            self._fields(part, self.formats[index], cut_line) if index >= 0 else _unparsed(part)
            for (index,), part in lines.partition_by("marker", as_dict=True).items()
        ]
        events = pl.concat(parts, how="diagonal").sort("row").drop("row", "marker", "body")
        # Concatenating copies the text, so that the table does not keep the whole chunk alive.
        return events.with_columns(redact(events["text"]).str.slice(0, MAX_TEXT) + "")

    def _format_of(self, marker: str) -> int:
        if marker not in self._by_marker:
            # The marker's first characters rule out most rows, which saves compiling their patterns.
            matching = (i for i, f in enumerate(self.formats) if _may_match(f, marker) and re.match(f.marker, marker))
            self._by_marker[marker] = next(matching, -1)
        return self._by_marker[marker]

    def _fields(self, lines: pl.DataFrame, form: Format, cut_line: int | None) -> pl.DataFrame:
        types = FIELDS | dict(form.types)
        found = lines.select(pl.col("body").str.extract(native(p)).alias(name) for name, p in form.fields.items())
        _refuse_absurd(lines, found)
        events = lines.hstack(found.select(_typed(name, types[name]) for name in found.columns)).with_columns(
            pl.lit(value, FIELDS[name]).alias(name) for name, value in form.constants.items()
        )
        if form.kind == "ledger" and "site" in form.fields:
            events = events.with_columns(pl.col("site").cast(pl.String).replace(SITES).cast(pl.Categorical))
        if form.agree_on:
            others = [pl.format(name + "={}", found[name].fill_null("?")) for name in found.columns]
            events = events.with_columns(key=found[form.agree_on], value=pl.concat_str(others, separator=" "))
        parsed = pl.all_horizontal(True, *(pl.col(name).is_not_null() for name in form.required.split()))
        kind = pl.when(parsed).then(pl.lit(form.kind)).otherwise(pl.lit("malformed"))
        if cut_line is not None:
            whole = parsed & text.str.contains(native(form.whole)) if form.whole is not None else pl.lit(False)
            kind = pl.when((pl.col("line") != cut_line) | whole).then(kind).otherwise(_plain_kind(events))
        return events.with_columns(kind=kind.cast(pl.Categorical), bare=pl.lit(form.bare))


def _may_match(form: Format, marker: str) -> bool:
    return "|" in form.marker or not form.marker[:4].replace("#", "").isalnum() or marker.startswith(form.marker[:3])


def _plain_kind(lines: pl.DataFrame) -> pl.Expr:
    is_error = pl.col("error").is_not_null() if "error" in lines.columns else pl.lit(False)
    return pl.when(is_error).then(pl.lit("error")).otherwise(pl.lit("other"))


def _unparsed(lines: pl.DataFrame) -> pl.DataFrame:
    return lines.with_columns(kind=_plain_kind(lines).cast(pl.Categorical), bare=pl.lit(True))


def _typed(name: str, dtype: Any) -> pl.Expr:
    value = pl.col(name)
    if name == "pool":
        value = value.replace(POOLS)
    if name == "reqs":
        member = r"\('([^']*)', ([^,]+), ([^,]+), ([^,]+), ([^)]+)\)"
        fields = pl.element().str.extract_groups(member).struct.rename_fields([f.name for f in MEMBER.fields])
        return value.str.extract_all(member).list.eval(fields.cast(MEMBER, strict=False))
    if dtype == pl.List(pl.Int64):
        return value.str.extract_all("-?[0-9]+").cast(dtype, strict=False)
    if dtype == pl.List(pl.String):
        return value.str.extract_all("[^', ]+")
    if dtype == pl.Boolean:
        return value != "False"
    return value.cast(dtype, strict=False)


def _refuse_absurd(lines: pl.DataFrame, found: pl.DataFrame) -> None:
    names = {"slots": "slot id", "source": "slot id", "buffer": "slot id", "new": "slot id", "total": "pool size"}
    for column in names.keys() & set(found.columns):
        for row in found[column].str.contains("[0-9]{10}").arg_true():
            for digits in re.findall(r"\d{10,}", found[column][row]):
                if len(digits) > 10 or int(digits) > MAX_ID:
                    raise InputError(
                        f"line {lines['line'][row]}: the {names[column]} {digits[:24]} is beyond the limit of {MAX_ID}"
                    )


def _time(stamp: pl.Expr) -> pl.Expr:
    stamp = stamp.str.replace("T", " ", literal=True).str.replace(",", ".", literal=True)
    dated = pl.when(stamp.str.slice(2, 1) == ":").then("1970-01-01 " + stamp).otherwise(stamp)
    return dated.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="ms", strict=False)


def _rank(tags: pl.Series) -> pl.Series:
    """The tags less PID; empty for a line whose prefix has none."""

    def label(found: str) -> str:
        names = re.findall(TAG, found) or [f"GPU{n}" for n in re.findall(r"gpu(?:_id)?=(\d+)", found)]
        return " ".join(name for name in names if not name.startswith("PID"))

    labels = {found: label(found) for found in tags.unique().drop_nulls()}
    return tags.replace_strict(labels, default=None, return_dtype=pl.String).cast(pl.Categorical)
