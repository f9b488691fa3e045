"""Splits each line into the process that wrote it, its stamp, its rank's tags and its message.

Most lines of a log are chatter. `thin` drops most of that before any line is split, and `sift` the rest after.
"""

from typing import NamedTuple

import polars as pl

from .dialect import COMMON_WRAPPERS, ERROR_LEAD, LOOSE_PREFIX, ORIGINS, PREFIX, Dialect
from .patterns import LEVEL, STAMP, TAG, native
from .rust_lines import with_rust_prefixes
from .times import parse_stamps

STOCK_PREFIX = native(rf"^\[\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{{3}})?(?: {TAG})*\] ")
# A wrapper that began after the file's head, or a custom logger's own fields.
SECOND_PREFIX = native(rf"(?:\[{STAMP}|{LEVEL} [\w.]+(?::\d+)?: )")
ANY_COMMON_WRAPPER = native(rf"^(?:{'|'.join(COMMON_WRAPPERS)})+")
TORCH_WRAPPER = native(r"^ ?\[rank\d+\]: ?")
SECONDS_END = len("[2026-09-04 21:00:00")
MILLISECONDS_END = len("[2026-09-04 21:00:00.000")
LIFE_SPAN = "20s"  # well under the silence that counts as a hang
LAST_LINES = 200  # of a boot, among which its last words are looked for
LAST_LINES_AMONG = 5000  # a monitor goes on polling a dead server, and its lines are counted apart
MAX_CHATTER = 100_000  # characters
FURTHER_LINES = 5  # of an error's message
FRAMED = ("row", "line", "origin", "stamp", "tags", "text", "prefixed")
raw, text, prefixed = pl.col("raw"), pl.col("text"), pl.col("prefixed")


class Sieve(NamedTuple):
    """Patterns for the lines that are worth keeping."""

    wanted: str  # at the start of a message
    notices: str  # anywhere in a line of another program
    errors: str  # at the start of a line whose message may go on below
    alarming: str  # anywhere in a line near a boot's end
    restart: str | None  # the words with which a server starts; None where no boot ends


def frame(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """The lines in their parts."""
    split = _split_stock_prefix if dialect.is_stock else _split_any_prefix
    return split(lines.with_row_index("row"), dialect).drop("row")


def thin(lines: pl.DataFrame, dialect: Dialect, sieve: Sieve) -> pl.DataFrame:
    """One chunk's lines for `sift`, less most of those that it would drop."""
    lines = lines.with_columns(
        may_be_last_words=_last_lines(lines, sieve.restart, sieve.alarming) if sieve.restart else False
    )
    if not dialect.is_stock:
        return lines
    return lines.filter(_may_be_of_use(lines["raw"], dialect.prefix_width, sieve.wanted) | lines["may_be_last_words"])


def sift(thinned: pl.DataFrame, dialect: Dialect, sieve: Sieve) -> pl.DataFrame:
    """`frame`, without the lines that can be of no use."""
    framed = frame(thinned, dialect)
    kept = framed.filter(_is_of_use(sieve) | _shows_life(framed) | thinned["may_be_last_words"])
    return _with_long_chatter_cut(kept, sieve.wanted)


def _with_long_chatter_cut(lines: pl.DataFrame, wanted: str) -> pl.DataFrame:
    """Only its start can be quoted, and each later step would copy the rest."""
    texts = lines["text"]
    if not (texts.str.len_bytes() > MAX_CHATTER).any():
        return lines
    return lines.with_columns(text=texts.zip_with(texts.str.contains(wanted), texts.str.head(MAX_CHATTER)))


def frame_files(lines: pl.DataFrame, files: pl.Series, dialect: Dialect, sieve: Sieve) -> pl.DataFrame:
    """`frame` for the lines of several whole files. `files` tells them apart, and no file bears on another."""
    framed = frame(lines, dialect)
    if dialect.trace:
        return framed
    may_be_last_words = _is_a_last_line(sieve.restart, sieve.alarming, "file") if sieve.restart else pl.lit(False)
    framed = framed.with_columns(lines["raw"], file=files)
    is_kept = _is_of_use(sieve).over("file") | _shows_life(framed, "file") | may_be_last_words
    return framed.filter(is_kept).drop("raw", "file")


def _last_lines(lines: pl.DataFrame, restart: str, alarming: str) -> pl.Series:
    near = lines if lines["raw"].str.contains(restart, literal=True).any() else lines.tail(LAST_LINES_AMONG)
    far = pl.repeat(False, lines.height - near.height, eager=True)
    return far.append(near.select(_is_a_last_line(restart, alarming)).to_series())


def _is_a_last_line(restart: str, alarming: str, *apart: str) -> pl.Expr:
    """Whether a boot may end soon after it: at a restart, or with the lines. An alarm counts from further back."""
    boot = raw.str.contains(restart, literal=True).cum_sum().alias("boot")
    is_a_poll = raw.str.contains('"GET /', literal=True).alias("is_a_poll")
    lines_left = raw.cum_count(reverse=True)
    is_near = lines_left.over(*apart, boot) <= LAST_LINES_AMONG
    return is_near & ((lines_left.over(*apart, boot, is_a_poll) <= LAST_LINES) | raw.str.contains(alarming))


def _is_of_use(sieve: Sieve) -> pl.Expr:
    """Besides a wanted message: a line that lends its time to an unprefixed one after it."""
    lends_its_time = ~prefixed.shift(-1).fill_null(False)
    is_a_notice = pl.when(~prefixed).then(text).str.contains(sieve.notices).fill_null(False)
    is_an_error = pl.when(~prefixed).then(text).str.contains(sieve.errors).fill_null(False)
    follows_an_error = ~prefixed & pl.any_horizontal(is_an_error.shift(by + 1) for by in range(FURTHER_LINES))
    return text.str.contains(sieve.wanted) | is_a_notice | follows_an_error | (prefixed & lends_its_time)


def _shows_life(framed: pl.DataFrame, *apart: str) -> pl.Expr:
    """A rank's first and last line in each span of time. One of them tells how long it lived in a boot."""
    began = pl.lit(parse_stamps(framed["stamp"])).dt.truncate(LIFE_SPAN)
    span = pl.struct(*apart, "origin", "tags", began).hash()
    return prefixed & (span.is_first_distinct() | span.is_last_distinct())


def _may_be_of_use(lines: pl.Series, prefix_width: int, wanted: str) -> pl.Series:
    """A rough `_is_of_use` and `_shows_life`, which needs no line to be split."""
    starts = lines.str.head(prefix_width)
    hashes = starts.hash()
    is_first = hashes.is_first_distinct()
    keep = is_first | hashes.is_last_distinct()
    keep |= lines.str.contains(f"{STOCK_PREFIX}(?:{wanted.removeprefix('^')}|{SECOND_PREFIX})")
    distinct_starts = starts.filter(is_first)
    other_starts = distinct_starts.filter(~distinct_starts.str.contains(STOCK_PREFIX))
    if len(other_starts):
        unprefixed = starts.is_in(other_starts.implode())
        keep |= unprefixed | unprefixed.shift(-1, fill_value=False)
    return keep


def _split_stock_prefix(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """The stock prefix has its parts at fixed places. Slicing them out saves a tenth on a log of 300 MB."""
    prefix = pl.col("prefix")
    lines = lines.with_columns(prefix=raw.str.extract(STOCK_PREFIX, 0)).with_columns(text=raw.str.strip_prefix(prefix))
    is_stock = prefix.is_not_null() & ~text.str.contains(f"^{SECOND_PREFIX}")
    stamp_end = pl.when(prefix.str.slice(SECONDS_END, 1) == ".").then(MILLISECONDS_END).otherwise(SECONDS_END)
    stock = lines.filter(is_stock).select(
        "row",
        "line",
        origin=pl.lit(""),
        stamp=prefix.str.slice(1, stamp_end - 1),
        tags=prefix.str.slice(stamp_end + 1),
        text=text,
        prefixed=pl.lit(True),
    )
    if stock.height == lines.height:
        return stock
    return pl.concat([stock, _split_any_prefix(lines.filter(~is_stock), dialect)]).sort("row")


def _split_any_prefix(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    wrapper = native(f"^(?:{dialect.wrapper})") if dialect.wrapper else ANY_COMMON_WRAPPER
    if dialect.stamped:
        lines = lines.with_columns(raw.str.replace(wrapper, ""))
    parts = lines.select("row", "line", "raw").hstack(_prefix_parts(lines["raw"], dialect))
    # A line with no prefix has only the wrapper to take off.
    parts = parts.with_columns(
        lead=pl.coalesce("lead", raw.str.extract(wrapper, 0)).fill_null(""),
        text=pl.coalesce(text, raw.str.replace(wrapper, "").str.replace(TORCH_WRAPPER, "")),
        prefixed=text.is_not_null(),
    )
    lead = pl.col("lead")
    is_fenced = lead.str.contains(r"^\||`$")  # a table cell or inline code closes after the message
    parts = parts.with_columns(
        origin=pl.coalesce(*(lead.str.extract(native(pattern)) for pattern in ORIGINS)).fill_null(""),
        stamp=pl.coalesce("stamp", pl.when(prefixed).then(lead.str.extract(native(STAMP), 0))),
        tags=pl.when(prefixed).then(pl.coalesce("tags", "only").fill_null("")),
        text=pl.when(is_fenced).then(text.str.replace(r" *[|`] *$", "")).otherwise(text),
    )
    return with_rust_prefixes(parts).select(FRAMED)


def _prefix_parts(lines: pl.Series, dialect: Dialect) -> pl.DataFrame:
    parts = lines.str.extract_groups(native(PREFIX))
    if dialect.loose:
        matched = parts.struct.field("text").is_not_null()
        parts = parts.zip_with(matched, lines.str.extract_groups(native(LOOSE_PREFIX)))
    has_tags = (pl.col("tags") != "").fill_null(False)
    is_in_an_error = pl.col("lead").str.contains(native(ERROR_LEAD)) & ~has_tags
    return parts.struct.unnest().select(pl.when(~is_in_an_error).then(pl.all()).name.keep())
