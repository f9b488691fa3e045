"""A second look at the files behind an event table, for what the table does not hold."""

import contextlib
import os
from collections.abc import Collection

import polars as pl

from kvforensics.parsers.dialect import Dialect
from kvforensics.parsers.errors import InputError
from kvforensics.parsers.extract import Extractor
from kvforensics.parsers.framing import frame
from kvforensics.parsers.patterns import literal, native
from kvforensics.parsers.redact import redact
from kvforensics.parsers.scan import Scan
from kvforensics.parsers.schema import CUTS, NOT_EVENTS
from kvforensics.parsers.sources import Source
from kvforensics.parsers.table import BUILT_IN

MAX_MENTIONS = 10_000
NEARBY = 20_000
ID_END = "(?:$|[^[:word:]-])"


def mentions(events: pl.DataFrame, rids: Collection[str], near: tuple[str, int] | None = None) -> pl.DataFrame:
    """Unparsed lines that name one of these requests, whole or cut: file, line, time, rank and text.

    With `near`, only those within NEARBY lines of that file and line.
    """
    extractor = Extractor(BUILT_IN)
    forms = {literal(rid) + ("" if len(rid) in CUTS else ID_END) for rid in rids}
    forms |= {literal(rid[:cut]) + ID_END for rid in rids for cut in CUTS if cut < len(rid)}
    pattern = native(rf"(?:^|[^[:word:]-])(?:{'|'.join(sorted(forms))})")
    stems = {rid[:8].encode() for rid in rids}
    first, last = (near[1] - NEARBY, near[1] + NEARBY) if near else (0, 2**62)

    def work(lines: pl.DataFrame, dialect: Dialect) -> pl.DataFrame:
        return frame(lines.filter(pl.col("raw").str.contains(pattern)), dialect)

    columns = {name: events.schema[name] for name in ("file", "line", "time", "rank", "text")}
    found = [pl.DataFrame(schema=columns)]
    parsed = events.select("file", "line", "kind").filter(~pl.col("kind").is_in(NOT_EVENTS))
    for file in () if not rids else [near[0]] if near else parsed["file"].unique(maintain_order=True):
        own = parsed.filter(pl.col("file") == file)
        if own.is_empty() or own["kind"][0].startswith("trace_") or not os.path.isfile(file):
            continue
        wanted = pl.col("line").is_between(first, last) & ~pl.col("line").is_in(own["line"].implode())
        parts: list[pl.DataFrame] = []
        with contextlib.suppress(InputError):  # the file may have been replaced since
            scan = Scan(Source(file), extractor)
            scan.skip_to(first)
            for part in scan.map(work, lambda chunk: any(stem in chunk for stem in stems), last):
                parts.append(part.filter(wanted))
                if sum(part.height for part in parts) > MAX_MENTIONS:
                    break
            if any(part.height for part in parts):
                lines = extractor(pl.concat(parts), None).with_columns(file=pl.lit(file, pl.Categorical))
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
