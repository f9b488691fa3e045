"""Framed lines to events: finds each line's row in the format table."""

import re
from collections.abc import Sequence

import polars as pl

from .fields import read_fields
from .formats.columns import FIELDS
from .formats.endings import (
    ALARMING,
    ANOTHER_PROGRAM,
    CAUGHT,
    FORK_PROBE,
    GUESSES,
    INTRODUCES_AN_ERROR,
    ITS_NAME,
    OF_A_DEVICE,
)
from .formats.kinds import TRACE_KINDS, Kind, Name, is_kind
from .formats.row import Format
from .formats.trace import MAX_TRACE_TEXT
from .quoting.lines import quotable
from .strangers import with_subjects
from .text.framing import Sieve
from .text.patterns import TAG, native
from .text.rust_lines import IN_UTC, RUST_PREFIX
from .text.scan import RESTART
from .text.times import parse_stamps

MAX_TEXT = 2000  # characters of a line that the table keeps; fields are read from all of it
CLASS = r"(?:[A-Za-z_]\w*\.)*(?:[A-Z]\w*[a-z\d][A-Z]\w*|\w*(?:Error|Exception))|(?:[a-z_]\w*\.)+[A-Z][a-z]\w*"
ERROR = rf"({CLASS})(?:: |:?$)"
WARNING = r"\S+:\d+: \w*Warning: "
RAY_CRASH = r"Scheduler [\w ]*crashed: "  # an actor logs its error with no class and no traceback
BEGINS_A_PREFIX = r"^\[|\[(?:\d{0,4}$|\d{4}-)"
HEADLINE = 100  # characters of a probe's line, before its prose begins
# How else an unprefixed line of its own begins: a frame, an empty line, a code fence, a row of a dump.
RECORD_STARTS = r"  |\s*$|```|(?:self|scheduler)\.\w+[.=]|KV cache pool"
GUTTER = r" +[|+] "  # beside each line of an exception group
NOTICES = (Kind.DEATH, Kind.ELISION, Kind.ROUTER)  # they count wherever they stand, not only among the last lines
SAMPLE = 1000  # lines
MOSTLY_DISTINCT = 0.75  # of them
text, prefixed = pl.col("text"), pl.col("prefixed")


class Extractor:
    def __init__(self, formats: Sequence[Format]) -> None:
        self.formats = formats
        markers = "|".join(dict.fromkeys(form.marker for form in formats if not form.anywhere))
        bare_markers = "|".join(form.marker for form in formats if form.bare and not form.anywhere)
        self.sieve = Sieve(
            wanted=native(f"^(?:{markers}|{ERROR}|{RAY_CRASH}|{WARNING}(?:{markers})|{GUTTER})"),
            notices=native("|".join(form.marker for form in formats if form.anywhere and form.kind in NOTICES)),
            errors=native(f"^{ERROR}"),
            alarming=native(ALARMING),
            restart=RESTART,
        )
        self.starts_record = f"^(?:{bare_markers}|{ERROR}|{WARNING}|{RUST_PREFIX}|{RECORD_STARTS})"
        self._any_marker = native(f"^(?:{markers})")
        self._format_numbers: dict[str, int | None] = {}

    def extract(self, lines: pl.DataFrame, cut_lines: Sequence[int] = ()) -> pl.DataFrame:
        """One row for each line, in order. `cut_lines` are the numbers of lines that have no line end."""
        places = lines.select("line", "origin", time=parse_stamps(lines["stamp"]), rank=_ranks(lines["tags"]))
        if (in_utc := lines["tags"] == IN_UTC).any():
            places = places.with_columns(in_utc.alias(IN_UTC))
        # In a frame of several chunks, a `when` may copy one very long line for every other row.
        messages = lines.select("line", text.str.strip_chars_end(), "prefixed").rechunk()
        is_cut = pl.col("line").is_in(cut_lines) if cut_lines else None
        distinct, numbers = _each_once(messages, is_cut)
        events = self._read(distinct, is_cut).drop("line")
        return places.rechunk().hstack(events if numbers is None else events[numbers])

    def _read(self, messages: pl.DataFrame, is_cut: pl.Expr | None) -> pl.DataFrame:
        lines = _with_body(messages.with_row_index("row"))
        markers = lines["body"].str.extract(self._any_marker, 0)
        numbers = {marker: self._format_number(marker) for marker in markers.unique().drop_nulls()}
        lines = lines.with_columns(marker=markers.replace_strict(numbers, default=None, return_dtype=pl.Int32))
        parts = []
        for (number,), part in self._with_markers_in_mid_line(lines).partition_by("marker", as_dict=True).items():
            events = _unparsed(part, is_cut) if number is None else _parsed(part, self.formats[number], is_cut)
            parts.append(_for_keeping(events))
        return pl.concat(parts, how="diagonal").sort("row").drop("row")

    def _with_markers_in_mid_line(self, lines: pl.DataFrame) -> pl.DataFrame:
        """Tries the rows that match anywhere on the lines that are still unknown."""
        unknown = lines.filter(pl.col("marker").is_null(), ~_is_error(lines)).select("row", "text", "prefixed")
        markers = lines["marker"]
        for number, form in enumerate(self.formats):
            if form.anywhere and not unknown.is_empty():
                matches = unknown["text"].str.contains(native(form.marker))
                if form.kind == Kind.DEATH and matches.any():
                    matches &= _states_the_servers_death(unknown, form)
                markers = markers.scatter(unknown["row"].filter(matches), number)
                unknown = unknown.filter(~matches)
        return lines.with_columns(marker=markers)

    def _format_number(self, marker: str) -> int | None:
        if marker not in self._format_numbers:
            at_the_start = ((number, form) for number, form in enumerate(self.formats) if not form.anywhere)
            matching = (number for number, form in at_the_start if re.match(form.marker, marker))
            self._format_numbers[marker] = next(matching, None)
        return self._format_numbers[marker]


def _states_the_servers_death(lines: pl.DataFrame, form: Format) -> pl.Series:
    """The same words may be a guess, be about a client, or tell of an error that was caught."""
    is_stated = text.str.replace(native(GUESSES), "").str.contains(native(form.marker))
    may_be_outlived = ~text.str.contains(native(ITS_NAME)) | (form.constants["name"] in OF_A_DEVICE)
    was_caught = prefixed & text.str.contains(native(CAUGHT)) & may_be_outlived
    return lines.select(is_stated & ~was_caught & ~text.str.contains(native(ANOTHER_PROGRAM))).to_series()


def _each_once(messages: pl.DataFrame, is_cut: pl.Expr | None) -> tuple[pl.DataFrame, pl.Series | None]:
    """Ranks in step print the same words. The distinct messages, and each line's number among them if it pays."""
    sample = messages["text"].head(SAMPLE)
    if len(sample) < SAMPLE or sample.n_unique() > SAMPLE * MOSTLY_DISTINCT:
        return messages, None
    alike = [text, prefixed] if is_cut is None else [text, prefixed, is_cut]
    row = pl.col("row")
    firsts = messages.with_row_index("row").select(row, first=row.first().over(alike))
    is_first = firsts["first"] == firsts["row"]
    return messages.filter(is_first), (is_first.cum_sum() - 1).gather(firsts["first"])


def _with_body(lines: pl.DataFrame) -> pl.DataFrame:
    """Adds `body`, where a marker may stand, and `error`, the exception class that a line puts before it."""
    is_rays = lines["text"].str.starts_with("Scheduler ")
    if is_rays.any():
        is_rays = lines["text"].str.contains(native(f"^{RAY_CRASH}")) & ~lines["text"].str.contains(": Traceback")
    if lines["prefixed"].all() and not is_rays.any():
        return lines.with_columns(body=text)
    lines = lines.with_columns(pl.when(prefixed).then(text).otherwise(text.str.replace(f"^{GUTTER}", "")))
    error = pl.when(~prefixed).then(text).str.extract(native(f"^{ERROR}")).str.extract(r"([^.]+)$")
    after_the_class = text.str.replace(native(f"^(?:{WARNING}|(?:{CLASS}): )"), "")
    error = pl.when(is_rays).then(pl.lit("Exception")).when(~error.str.ends_with("Warning")).then(error)
    after_rays_words = text.str.replace(native(f"^{RAY_CRASH}(?:(?:{CLASS}): )?"), "")
    body = pl.when(is_rays).then(after_rays_words).when(prefixed).then(text).otherwise(after_the_class)
    return lines.with_columns(error=error.cast(pl.Categorical), body=body)


def _parsed(lines: pl.DataFrame, form: Format, is_cut: pl.Expr | None) -> pl.DataFrame:
    events = read_fields(with_subjects(lines) if form.kind == Kind.DEATH else lines, form)
    parsed = pl.col("parsed")
    kind = pl.when(parsed).then(pl.lit(form.kind)).otherwise(pl.lit(Kind.MALFORMED))
    if is_cut is not None:
        shows_it_is_whole = pl.lit(False) if form.whole is None else parsed & text.str.contains(native(form.whole))
        kind = pl.when(~is_cut | shows_it_is_whole).then(kind).otherwise(_unparsed_kind(events))
    return events.with_columns(kind=kind.cast(pl.Categorical), bare=pl.lit(form.bare)).drop("parsed")


def _unparsed(lines: pl.DataFrame, is_cut: pl.Expr | None) -> pl.DataFrame:
    """Any of these may turn out to be last words, except the fork's probes and a line that the log ends inside."""
    is_a_stump = pl.lit(False) if is_cut is None else is_cut & (prefixed | text.str.contains(native(BEGINS_A_PREFIX)))
    is_alarming = text.str.head(HEADLINE).str.contains(native(ALARMING))
    is_harmless = (is_a_stump | text.str.contains(native(FORK_PROBE))) & ~is_alarming
    kind = pl.when(_is_error(lines) | is_harmless).then(_unparsed_kind(lines)).otherwise(pl.lit(Kind.LAST_WORDS))
    name = pl.when(prefixed & text.str.contains(native(INTRODUCES_AN_ERROR))).then(pl.lit(Name.COMPLAINT))
    return lines.with_columns(kind=kind.cast(pl.Categorical), name=name.cast(pl.Categorical), bare=pl.lit(True))


def _is_error(lines: pl.DataFrame) -> pl.Expr:
    return pl.col("error").is_not_null() if "error" in lines.columns else pl.lit(False)


def _unparsed_kind(lines: pl.DataFrame) -> pl.Expr:
    return pl.when(_is_error(lines)).then(pl.lit(Kind.ERROR)).otherwise(pl.lit(Kind.OTHER))


def _for_keeping(events: pl.DataFrame) -> pl.DataFrame:
    """Without secrets, overlong text, working columns and empty ones."""
    kept_text = text.str.slice(0, MAX_TRACE_TEXT)
    if any(kind not in TRACE_KINDS for kind in events["kind"].unique()):
        quoted = pl.lit(quotable(events)).str.slice(0, MAX_TEXT)
        kept_text = pl.when(is_kind(*TRACE_KINDS)).then(kept_text).otherwise(quoted)
    kept_text = pl.when(pl.col("kind") != Kind.TRACE_DRAW).then(kept_text).cast(pl.String)
    empty = [name for name in FIELDS if name in events.columns and not events[name].count()]
    return copy_strings(events.drop("marker", "body", *empty).with_columns(text=kept_text))


def copy_strings(frame: pl.DataFrame) -> pl.DataFrame:
    """A slice of a string keeps the whole chunk that it points into alive. Adding "" copies it, and frees the chunk."""
    return frame.with_columns(pl.col(pl.String) + "")


def _ranks(tags: pl.Series) -> pl.Series:
    ranks = {printed: _rank(printed) for printed in tags.unique().drop_nulls()}
    return tags.replace_strict(ranks, default=None, return_dtype=pl.String).cast(pl.Categorical)


def _rank(tags: str) -> str:
    """The tags less PID; empty for a line whose prefix has none."""
    names = re.findall(TAG, tags) or [f"GPU{number}" for number in re.findall(r"gpu(?:_id)?=(\d+)", tags)]
    return " ".join(name for name in names if not name.startswith("PID"))
