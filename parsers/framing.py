"""Chunks of text to lines with a number, a time, a rank and a message."""

import polars as pl

from kvforensics.parsers.dialect import COMMON_WRAPPERS, CRI_PARTIAL, LOOSE_PREFIX, ORIGINS, PREFIX, Dialect
from kvforensics.parsers.patterns import ANSI, LEVEL, STAMP, TAG, native

PLAIN_HEAD = native(rf"^\[\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d(?:\.\d{{3}})?(?: {TAG})*\] ")
# A wrapper that began after the file's head, or a custom logger's own fields.
SECOND_PREFIX = native(rf"(?:\[{STAMP}|{LEVEL} [\w.]+(?::\d+)?: )")
COMMON = native(rf"^(?:{'|'.join(COMMON_WRAPPERS)})+")
FRAMED = ("row", "line", "origin", "stamp", "tags", "text", "prefixed")
raw, text = pl.col("raw"), pl.col("text")


def split_lines(chunk: bytes, dialect: Dialect, starts_record: str) -> tuple[pl.DataFrame, int]:
    """The chunk's lines as they were written, oldest first and numbered from 0, and its count of LFs."""
    # An added line keeps polars from taking text such as `x^` for a compression header.
    guard = chunk.startswith(b"x")
    lines = pl.read_lines(b"\n" + chunk if guard else chunk, name="raw").slice(guard).with_row_index("line")
    count = lines.height
    if dialect.newest_first:
        lines = lines.reverse()
    if dialect.docker_json:
        decoded = raw.str.json_path_match("$.log")
        lines = lines.with_columns(raw=decoded.fill_null(raw + "\n"))
        lines = _glue(lines, ~raw.str.ends_with("\n").shift(), raw).with_columns(raw.str.strip_chars_end("\r\n"))
    elif dialect.cri:
        rest = raw.str.contains(native(CRI_PARTIAL)).shift()
        lines = _glue(lines, rest, pl.when(rest).then(raw.str.replace(r"^[^ ]+ [a-z]+ [FP] ", "")).otherwise(raw))
    if dialect.docker_json or b"\x1b" in chunk:
        lines = lines.with_columns(raw.str.replace_all(ANSI, ""))
    if dialect.docker_json or b"\r" in chunk:
        lines = lines.with_columns(raw.str.strip_chars_end("\r").str.split("\r")).explode("raw")
    if dialect.width:
        wrapped = native(f"|^(?:{dialect.wrapper})") if dialect.wrapper else ""
        lines = _unwrap(lines, dialect.width, starts_record + wrapped)
    return lines, count


def _glue(lines: pl.DataFrame, is_rest: pl.Expr, piece: pl.Expr) -> pl.DataFrame:
    pieces = lines.select("line", raw=piece, whole=(~is_rest.fill_null(False)).cum_sum())
    return pieces.group_by("whole", maintain_order=True).agg(pl.col("line").first(), raw.str.join("")).drop("whole")


def _unwrap(lines: pl.DataFrame, width: int, starts_record: str) -> pl.DataFrame:
    length = raw.str.len_chars()
    # Copying may drop a space that fell into the last column.
    trims = not lines.select((raw.str.ends_with(" ") & (length == width)).any()).item()
    short = (length == width - 1) & trims
    full = ((length == width) & ~raw.str.ends_with("  ")) | short
    is_rest = full.shift() & ~raw.str.contains(native(PREFIX)) & ~raw.str.contains(starts_record)
    return _glue(lines, is_rest, pl.when(short).then(raw + " ").otherwise(raw))


def frame(lines: pl.DataFrame, dialect: Dialect, wanted: str | None = None) -> pl.DataFrame:
    """Split each line into its parts. With `wanted`, lines that can be of no use are dropped early.

    Those are the lines whose message does not match it, that no unprefixed line follows, and that are not their
    rank's first or last in a span of ten seconds.
    """
    lines = lines.with_row_index("row")
    wanted = None if dialect.trace else wanted
    plain = not (dialect.wrapper or dialect.loose)
    if plain and wanted:
        lines = lines.filter(_of_use(lines["raw"], dialect.prefix_width, wanted))
    framed = _parse_plain(lines, dialect) if plain else _parse(lines, dialect)
    if wanted:
        span = pl.concat_str("origin", "tags", pl.col("stamp").str.slice(0, 18), ignore_nulls=True)
        edge = span.is_first_distinct() | span.is_last_distinct() | ~pl.col("prefixed").shift(-1).fill_null(False)
        framed = framed.filter(text.str.contains(wanted) | (pl.col("prefixed") & edge))
    return framed.drop("row")


def _of_use(lines: pl.Series, prefix_width: int, wanted: str) -> pl.Series:
    """A first, rough sieve. Nine lines in ten are chatter, and cost one anchored match and one hash."""
    starts = lines.str.head(prefix_width)
    hashes = starts.hash()
    firsts = hashes.is_first_distinct()
    keep = firsts | hashes.is_last_distinct()
    keep |= lines.str.contains(f"{PLAIN_HEAD}(?:{wanted.removeprefix('^')}|{SECOND_PREFIX})")
    distinct = starts.filter(firsts)
    if len(odd := distinct.filter(~distinct.str.contains(PLAIN_HEAD))):
        unprefixed = starts.is_in(odd.implode())
        keep |= unprefixed | unprefixed.shift(-1, fill_value=False)  # such a line takes its time from the one before
    return keep


def _parse_plain(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    """The stock prefix has its parts at fixed places, which is much quicker than capturing them."""
    head = pl.col("head")
    kept = lines.with_columns(head=raw.str.extract(PLAIN_HEAD, 0)).with_columns(text=raw.str.strip_prefix(head))
    odd = head.is_null() | text.str.contains(f"^{SECOND_PREFIX}")
    cut = pl.when(head.str.slice(20, 1) == ".").then(24).otherwise(20)
    framed = kept.filter(~odd).select(
        "row",
        "line",
        origin=pl.lit(""),
        stamp=head.str.slice(1, cut - 1),
        tags=head.str.slice(cut + 1),
        text=text,
        prefixed=pl.lit(True),
    )
    return (
        framed if framed.height == kept.height else pl.concat([framed, _parse(kept.filter(odd), dialect)]).sort("row")
    )


def _parse(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    wrapper = native(f"^(?:{dialect.wrapper})") if dialect.wrapper else COMMON
    if dialect.stamped:
        lines = lines.with_columns(raw.str.replace(wrapper, ""))
    parts = lines["raw"].str.extract_groups(native(PREFIX))
    if dialect.loose:
        loose = lines["raw"].str.extract_groups(native(LOOSE_PREFIX))
        parts = parts.zip_with(parts.struct.field("text").is_not_null(), loose)
    parsed = lines.select("row", "line", "raw").hstack(parts.struct.unnest())
    lead = pl.coalesce("lead", raw.str.extract(wrapper, 0)).fill_null("")
    message = pl.coalesce(text, raw.str.replace(wrapper, "").str.replace(native(r"^\[rank\d+\]: ?"), ""))
    parsed = parsed.with_columns(lead=lead, text=message, prefixed=text.is_not_null())
    lead = pl.col("lead")
    fenced = lead.str.contains(r"^\||`$")  # a table cell or inline code closes after the message
    return parsed.with_columns(
        origin=pl.coalesce(*(lead.str.extract(native(pattern)) for pattern in ORIGINS)).fill_null(""),
        stamp=pl.coalesce("stamp", pl.when("prefixed").then(lead.str.extract(native(STAMP), 0))),
        tags=pl.when("prefixed").then(pl.coalesce("tags", "only").fill_null("")),
        text=pl.when(fenced).then(text.str.replace(r" *[|`] *$", "")).otherwise(text),
    ).select(FRAMED)
