"""A second look at the files behind an event table, for what the table does not hold."""

import os
from collections.abc import Callable, Collection

import polars as pl

from kvforensics.parsers.dialect import Dialect
from kvforensics.parsers.errors import InputError
from kvforensics.parsers.extract import Extractor
from kvforensics.parsers.framing import frame
from kvforensics.parsers.patterns import literal, native
from kvforensics.parsers.redact import redact
from kvforensics.parsers.scan import Scan
from kvforensics.parsers.sources import Source
from kvforensics.parsers.table import BUILT_IN

MAX_MENTIONS = 10_000
ID_END = "(?:$|[^[:word:]-])"
CUTS = (8, 12, 16)  # the lengths at which line formats cut a request id


def _scan(
    file: str, work: Callable[[pl.DataFrame, Dialect], pl.DataFrame], holds: Callable[[bytes], bool] | None = None
) -> list[pl.DataFrame]:
    """Nothing if the file cannot be read again."""
    parts: list[pl.DataFrame] = []
    try:
        if os.path.isfile(file):
            for part in Scan(Source(file), Extractor(BUILT_IN)).map(work, holds):
                parts.append(part)
                if holds and sum(part.height for part in parts) > MAX_MENTIONS:
                    break
    except InputError:
        return []
    return parts


def mentions(events: pl.DataFrame, rids: Collection[str]) -> pl.DataFrame:
    """Unparsed lines that name one of these requests, whole or cut: file, line, time, rank and text."""
    extractor = Extractor(BUILT_IN)
    forms = {literal(rid) + ("" if len(rid) in CUTS else ID_END) for rid in rids}
    forms |= {literal(rid[:cut]) + ID_END for rid in rids for cut in CUTS if cut < len(rid)}
    pattern = rf"(?:^|[^[:word:]-])(?:{'|'.join(sorted(forms))})"
    stems = {rid[:8].encode() for rid in rids}

    def work(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
        return frame(lines.filter(pl.col("raw").str.contains(native(pattern))), dialect)

    columns = {name: events.schema[name] for name in ("file", "line", "time", "rank", "text")}
    found = [pl.DataFrame(schema=columns)]
    parsed = events.select("file", "line", "kind").filter(~pl.col("kind").is_in(["other", "note"]))
    for file in parsed["file"].unique(maintain_order=True) if rids else ():
        own = parsed.filter(pl.col("file") == file)
        if str(own["kind"][0]).startswith("trace_"):
            continue
        if parts := _scan(file, work, lambda chunk: any(stem in chunk for stem in stems)):
            lines = pl.concat(parts).filter(~pl.col("line").is_in(own["line"].implode()))
            if lines.height:
                lines = extractor(lines, None).with_columns(file=pl.lit(file, pl.Categorical))
                found.append(lines.select(*columns))
    return pl.concat(found).with_columns(rank=pl.when(pl.col("rank") != "").then("rank"))


def original_lines(file: str, numbers: Collection[int]) -> dict[int, str]:
    """These lines as they were written, less colour, progress bars and secrets. Empty if the file is gone."""
    found: dict[int, str] = {}
    if os.path.isfile(file):
        wanted = pl.Series(list(numbers), dtype=pl.Int64).implode()
        for lines in Scan(Source(file), Extractor(BUILT_IN)).map(lambda lines, _: lines):
            lines = lines.filter(pl.col("line").is_in(wanted))
            found.update(zip(lines["line"], redact(lines["raw"]), strict=True))
    return found
