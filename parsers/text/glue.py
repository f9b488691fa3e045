"""Takes apart the lines of two writers that ended up on one.

The second writer's line lands inside the first one's, or at its end. What is left of the first then stands on the next
line, which is empty if only its line end came late.
"""

import re
from datetime import datetime, timedelta

import polars as pl

from .dialect import Dialect
from .patterns import CLOCK, DATE, TAG, native

PREFIX = rf"\[({DATE} {CLOCK})(?: {TAG})*\] "
TORN_PREFIX = r"\[[\d :.-]*(?: [A-Z_\d]*)*\]?"
BEFORE_A_QUOTE = (" ", "'", '"', "`", "(", "\\n")
SAME_TIME = timedelta(minutes=2)  # a prefix that is further from its line's own is a quote


def unglue(lines: pl.DataFrame, dialect: Dialect, starts_record: str) -> pl.DataFrame:
    """Both lines keep the number of the one that they shared."""
    raw = lines["raw"]
    suspects = _suspects(raw, dialect)
    if suspects.is_empty():
        return lines
    splitter = _Splitter(dialect, starts_record)
    pieces = {row: splitter.split(raw[row], raw[row + 1] if row + 1 < len(raw) else None) for row in suspects}
    split = pl.DataFrame({"row": suspects, "pieces": list(pieces.values())})
    lines = lines.with_row_index("row").join(split, on="row", how="left", maintain_order="left")
    return lines.select("line", raw=pl.coalesce("pieces", pl.concat_list("raw"))).explode("raw")


def _suspects(raw: pl.Series, dialect: Dialect) -> pl.Series:
    """The rows with a prefix in mid-line, behind any wrapper."""
    if dialect.wrapper:
        raw = raw.str.replace(native(f"^(?:{dialect.wrapper})"), "")
    # Cutting off the line's own bracket, and not matching around it, saves 7% on a log of 300 MB.
    return raw.str.slice(1).str.contains(native(r"\[20\d\d-\d\d-\d\d ")).arg_true()


class _Splitter:
    def __init__(self, dialect: Dialect, starts_record: str) -> None:
        self.wrapper = re.compile(f"(?:{dialect.wrapper or ''})?")
        self.starts_record = re.compile(starts_record)

    def split(self, line: str, next_line: str | None) -> list[str]:
        wrapper, message = self._unwrap(line)
        rest = self._rest_in(next_line)
        for second in re.finditer(PREFIX, message):
            first = message[: second.start()]
            if self._is_another_line(first, second[1], has_a_rest=rest is not None):
                return [wrapper + first + (rest or ""), wrapper + message[second.start() :]]
        return [line]

    def _unwrap(self, line: str) -> tuple[str, str]:
        match = self.wrapper.match(line)
        end = match.end() if match else 0
        return line[:end], line[end:]

    def _rest_in(self, next_line: str | None) -> str | None:
        """The next line, unless it is a line of its own."""
        if next_line is None:
            return None
        _, message = self._unwrap(next_line)
        stands_alone = re.match(PREFIX, message) or (message.strip() and self.starts_record.match(message))
        return None if stands_alone else message

    def _is_another_line(self, first: str, stamp: str, has_a_rest: bool) -> bool:
        """Or else it is a wrapper, a progress bar, or the start of a message that quotes a line."""
        abuts = not first.endswith(BEFORE_A_QUOTE)
        if own := re.match(PREFIX, first):
            is_a_wrapper = not first[own.end() :].strip() and not has_a_rest
            return not is_a_wrapper and (abuts or has_a_rest) and _are_close(own[1], stamp)
        if re.fullmatch(TORN_PREFIX, first):
            return has_a_rest
        return abuts and bool(first.strip() and self.starts_record.match(first))


def _are_close(stamp: str, other: str) -> bool:
    try:
        return abs(datetime.fromisoformat(stamp) - datetime.fromisoformat(other)) <= SAME_TIME
    except ValueError:
        return False
