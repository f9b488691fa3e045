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
from kvforensics.parsers.trace import MAX_TRACE_TEXT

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
            text.str.strip_chars_end(), time=_time(lines["stamp"]), rank=_rank(lines["tags"])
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
            _keep_text(self._fields(part, self.formats[index], cut_line) if index >= 0 else _unparsed(part))
            for (index,), part in lines.partition_by("marker", as_dict=True).items()
        ]
        return pl.concat(parts, how="diagonal").sort("row").drop("row")

    def _format_of(self, marker: str) -> int:
        if marker not in self._by_marker:
            # The marker's first characters rule out most rows, which saves compiling their patterns.
            matching = (i for i, f in enumerate(self.formats) if _may_match(f, marker) and re.match(f.marker, marker))
            self._by_marker[marker] = next(matching, -1)
        return self._by_marker[marker]

    def _fields(self, lines: pl.DataFrame, form: Format, cut_line: int | None) -> pl.DataFrame:
        types = FIELDS | dict(form.types)
        found = _words(lines["body"], form)
        if found is None:
            found = lines.select(pl.col("body").str.extract(native(p)).alias(name) for name, p in form.fields.items())
        _refuse_absurd(lines, found)
        events = lines.hstack(
            found.select(_typed(name, types[name], bool(form.words)) for name in found.columns)
        ).with_columns(pl.lit(value, FIELDS[name]).alias(name) for name, value in form.constants.items())
        if form.kind == "ledger" and "site" in form.fields:
            events = events.with_columns(pl.col("site").cast(pl.String).replace(SITES).cast(pl.Categorical))
        if form.agree_on:
            others = [pl.format(name + "={}", found[name].fill_null("?")) for name in found.columns]
            events = events.with_columns(key=found[form.agree_on], value=pl.concat_str(others, separator=" "))
        parsed = pl.all_horizontal(True, *(pl.col(name).is_not_null() for name in form.required.split()))
        if "slots" in form.words and events["slots"].explode(empty_as_null=False, keep_nulls=False).has_nulls():
            parsed &= (pl.col("slots").list.drop_nulls().list.len() == pl.col("slots").list.len()).fill_null(True)
        for name in (name for name in ("slots", "tip", "state") if name in form.words):
            parsed &= pl.lit(~found[name].str.contains("-", literal=True).fill_null(False))
        kind = pl.when(parsed).then(pl.lit(form.kind)).otherwise(pl.lit("malformed"))
        if cut_line is not None:
            whole = parsed & text.str.contains(native(form.whole)) if form.whole is not None else pl.lit(False)
            kind = pl.when((pl.col("line") != cut_line) | whole).then(kind).otherwise(_plain_kind(events))
        return events.with_columns(kind=kind.cast(pl.Categorical), bare=pl.lit(form.bare))


def _words(bodies: pl.Series, form: Format) -> pl.DataFrame | None:
    """Splitting is several times quicker than matching, and works if all lines have the same keys in one order."""
    keys = [word.partition("=")[0] for word in bodies[0].split(" ", 32)[2:]]
    if not form.words or not 0 < len(set(keys)) == len(keys) < 30 or not all(map(str.isidentifier, keys)):
        return None
    words = bodies.str.split(" ").to_frame("all")
    whole = pl.col("all").list
    words = words.select(whole.len(), *(whole.get(i, null_on_oob=True).alias(f"{k}=") for i, k in enumerate(keys, 2)))
    alike = (pl.col(f"{key}=").str.starts_with(f"{key}=").all(ignore_nulls=False) for key in keys)
    if not all(words.select(pl.col("all").max() == len(keys) + 2, *alike).row(0)):
        return None
    values = {key: pl.col(f"{key}=").str.strip_prefix(f"{key}=") for key in keys}
    absent = pl.lit(None, pl.String)
    return words.with_columns(values.get(key, absent).alias(name) for name, key in form.words.items())[list(form.words)]


def _keep_text(events: pl.DataFrame) -> pl.DataFrame:
    """Adding "" copies a string, so that the table does not keep the lines that it points into alive."""
    kinds = events["kind"].unique().to_list()
    kept = text.str.slice(0, MAX_TRACE_TEXT) if all(kind.startswith("trace_") for kind in kinds) else None
    if kept is None:
        kept = pl.lit(redact(events["text"])).str.slice(0, MAX_TEXT)
    kept = pl.when(pl.col("kind") != "trace_draw").then(kept).cast(pl.String)
    empty = [name for name in FIELDS if name in events.columns and not events[name].count()]
    return events.drop("marker", "body", *empty).with_columns(text=kept).with_columns(pl.col(pl.String) + "")


def _may_match(form: Format, marker: str) -> bool:
    return "|" in form.marker or not form.marker[:4].replace("#", "").isalnum() or marker.startswith(form.marker[:3])


def _plain_kind(lines: pl.DataFrame) -> pl.Expr:
    is_error = pl.col("error").is_not_null() if "error" in lines.columns else pl.lit(False)
    return pl.when(is_error).then(pl.lit("error")).otherwise(pl.lit("other"))


def _unparsed(lines: pl.DataFrame) -> pl.DataFrame:
    return lines.with_columns(kind=_plain_kind(lines).cast(pl.Categorical), bare=pl.lit(True))


def _typed(name: str, dtype: Any, bare_list: bool) -> pl.Expr:
    value = pl.col(name)
    if name == "pool":
        value = value.replace(POOLS)
    if name == "reqs":
        member = r"\('([^']*)', ([^,]+), ([^,]+), ([^,]+), ([^)]+)\)"
        fields = pl.element().str.extract_groups(member).struct.rename_fields([f.name for f in MEMBER.fields])
        return value.str.extract_all(member).list.eval(fields.cast(MEMBER, strict=False))
    if dtype == pl.List(pl.Int64):
        return (value.str.split(",") if bare_list else value.str.extract_all("-?[0-9]+")).cast(dtype, strict=False)
    if dtype == pl.List(pl.String):
        return value.str.extract_all("[^', ]+")
    if dtype == pl.Boolean:
        return ~value.str.to_lowercase().is_in(["false", "0", "no", "off"])
    return value.cast(dtype, strict=False)


def _refuse_absurd(lines: pl.DataFrame, found: pl.DataFrame) -> None:
    names = {
        "slots": "slot id",
        "source": "slot id",
        "buffer": "slot id",
        "new": "slot id",
        "tip": "page id",
        "state": "slot id",
        "total": "pool size",
    }
    for column in names.keys() & set(found.columns):
        for row in found[column].str.contains("[0-9]{10}").arg_true():
            for digits in re.findall(r"\d{10,}", found[column][row]):
                if len(digits) > 10 or int(digits) > MAX_ID:
                    raise InputError(
                        f"line {lines['line'][row]}: the {names[column]} {digits[:24]} is beyond the limit of {MAX_ID}"
                    )


def _time(stamps: pl.Series) -> pl.Series:
    """Whole seconds repeat, so parsing them apart from the milliseconds lets most come from polars' cache."""
    stamp = pl.col("stamp").str
    length = stamp.len_bytes()
    millis = pl.when(length == 19).then(0).when(length == 23).then(stamp.tail(3).cast(pl.Int64, strict=False))
    second = stamp.head(19).str.to_datetime("%Y-%m-%d %H:%M:%S", time_unit="ms", strict=False).cast(pl.Int64)
    usual = stamps.to_frame("stamp").select((second + millis).cast(pl.Datetime("ms"))).to_series()
    if usual.null_count() == stamps.null_count():
        return usual
    stamps = stamps.str.replace_many({"T": " ", ",": "."})
    dated = ("1970-01-01 " + stamps).zip_with((stamps.str.slice(2, 1) == ":").fill_null(False), stamps)
    return dated.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="ms", strict=False)


def _rank(tags: pl.Series) -> pl.Series:
    """The tags less PID; empty for a line whose prefix has none."""

    def label(found: str) -> str:
        names = re.findall(TAG, found) or [f"GPU{n}" for n in re.findall(r"gpu(?:_id)?=(\d+)", found)]
        return " ".join(name for name in names if not name.startswith("PID"))

    labels = {found: label(found) for found in tags.unique().drop_nulls()}
    return tags.replace_strict(labels, default=None, return_dtype=pl.String).cast(pl.Categorical)
