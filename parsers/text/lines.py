"""A chunk as the lines that the server wrote, before a container runtime or a terminal broke them up."""

import polars as pl

from .breaks import rests_of_broken_messages, split_after_bars, split_before_notices
from .dialect import CRI_PARTIAL, PREFIX, Dialect
from .glue import unglue
from .json_logs import read_record
from .patterns import ANSI, native

NOTICE_BYTES = 4096  # with the empty lines after it
raw = pl.col("raw")


def split_lines(chunk: bytes, dialect: Dialect, starts_record: str) -> tuple[pl.DataFrame, int]:
    """The chunk's lines, oldest first and numbered from 0, and its count of LFs."""
    lines = _read_lines(chunk).with_row_index("line")
    count = lines.height
    if dialect.newest_first:
        lines = lines.reverse()
    if dialect.docker_json:
        lines = _from_docker_json(lines)
    elif dialect.cri:
        lines = _from_cri(lines)
    elif dialect.json_records:
        lines = _from_json_records(lines, dialect)
    is_escaped = dialect.docker_json or dialect.json_records
    if is_escaped or b"\x1b" in chunk:
        lines = lines.with_columns(raw.str.replace_all(ANSI, ""))
    if is_escaped or b"\r" in chunk:  # a record may follow a progress bar on its line
        lines = lines.with_columns(raw.str.strip_chars_end("\r").str.split("\r")).explode("raw")
    if dialect.width:
        or_wrapper = f"|^(?:{dialect.wrapper})" if dialect.wrapper else ""
        lines = _unfold(lines, dialect.width, native(starts_record + or_wrapper))
    if dialect.trace:
        return lines, count
    lines = _mend(lines, starts_record)
    if is_escaped or b"<" in chunk:
        lines = split_after_bars(lines, dialect)
    if ends_in_a_notice(chunk):
        lines = split_before_notices(lines)
    return unglue(lines, dialect, starts_record), count


def ends_in_a_notice(chunk: bytes) -> bool:
    return chunk[-NOTICE_BYTES:].rstrip().endswith((b"Killed", b"dumped)"))


def _read_lines(chunk: bytes) -> pl.DataFrame:
    if chunk.startswith(b"x"):  # polars would take text such as `x^` for a compression header
        return pl.read_lines(b"\n" + chunk, name="raw").slice(1)
    return pl.read_lines(chunk, name="raw")


def _from_docker_json(lines: pl.DataFrame) -> pl.DataFrame:
    lines = lines.with_columns(raw=raw.str.json_path_match("$.log").fill_null(raw + "\n"))
    is_rest = ~raw.str.ends_with("\n").shift()
    return _glue(lines, is_rest, raw).with_columns(raw.str.strip_chars_end("\r\n"))


def _from_json_records(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
    def as_text(line: str) -> str:
        record = read_record(line)
        return record.as_text(dialect.json_stamps) if record else line

    texts = pl.Series([as_text(line) for line in lines["raw"]], dtype=pl.String)
    return lines.with_columns(raw=texts.str.split("\n")).explode("raw")


def _from_cri(lines: pl.DataFrame) -> pl.DataFrame:
    is_rest = raw.str.contains(native(CRI_PARTIAL)).shift()
    without_header = raw.str.replace(r"^[^ ]+ [a-z]+ [FP] ", "")
    return _glue(lines, is_rest, pl.when(is_rest).then(without_header).otherwise(raw))


def _unfold(lines: pl.DataFrame, width: int, starts_record: str) -> pl.DataFrame:
    """Joins what a terminal of this width folded."""
    length = raw.str.len_chars()
    # Copying may drop a space that fell into the last column.
    spaces_were_dropped = not lines.select((raw.str.ends_with(" ") & (length == width)).any()).item()
    lost_a_space = (length == width - 1) & spaces_were_dropped
    is_full = ((length == width) & ~raw.str.ends_with("  ")) | lost_a_space
    is_rest = is_full.shift() & ~raw.str.contains(native(PREFIX)) & ~raw.str.contains(starts_record)
    return _glue(lines, is_rest, pl.when(lost_a_space).then(raw + " ").otherwise(raw))


def _mend(lines: pl.DataFrame, starts_record: str) -> pl.DataFrame:
    """Joins what a person broke at a space."""
    is_rest = rests_of_broken_messages(lines, starts_record)
    if not is_rest.any():
        return lines
    piece = pl.when(is_rest).then(" " + raw.str.strip_chars_start()).otherwise(raw)
    return _glue(lines, pl.lit(is_rest), pl.when(is_rest.shift(-1)).then(piece.str.strip_chars_end()).otherwise(piece))


def _glue(lines: pl.DataFrame, is_rest: pl.Expr, piece: pl.Expr) -> pl.DataFrame:
    pieces = lines.select("line", raw=piece, whole=(~is_rest.fill_null(False)).cum_sum())
    return pieces.group_by("whole", maintain_order=True).agg(pl.col("line").first(), raw.str.join("")).drop("whole")
