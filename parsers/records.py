"""Gives unprefixed lines the rank and time of the record that they belong to."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from kvforensics.parsers.table import SCAFFOLDING

Row = dict[str, Any]
HEADERS = ("exception", "traceback")
ROWS = ("ledger", "alloc_need", "alloc_have", "provenance", "dump_batch")
OPENERS = ("ledger", "leak_notice", "dump", "alloc_failed", "double_free")
READ = ("index_", "origin", "prefixed", "kind", "rank", "time", "error", "pool", "site")


@dataclass
class Tangle:
    """Tracebacks that are open at the same time, and the errors that end them."""

    headers: list[Row] = field(default_factory=list)
    errors: list[list[Row]] = field(default_factory=list)  # each with the errors chained to it

    def settle(self) -> bool:
        """Give each error a header. True if that took a guess."""
        in_order = len(self.headers) == len(self.errors)
        for number, chain in enumerate(self.errors):
            before = [h for h in self.headers if h["index_"] < chain[0]["index_"]]
            header = self.headers[number] if in_order else before[-1]
            for error in chain:
                error["rank"], error["time"] = header["rank"], header["time"]
        return in_order and len({chain[-1]["error"] for chain in self.errors}) > 1


def attach(events: pl.DataFrame) -> tuple[pl.DataFrame, bool]:
    """The events with their records put together, and whether tracebacks interleaved."""
    kind, prefixed = pl.col("kind"), pl.col("prefixed")
    if events["prefixed"].all():
        return events, False
    if events["prefixed"].any():
        # Without a prefix, a station or batch line is a quote or the rest of a cut line.
        events = events.filter(prefixed | pl.col("bare"))
    else:
        events = events.with_columns(rank=pl.when(~pl.col("bare")).then(pl.lit("")).cast(pl.Categorical))
    absent = [pl.lit(None, pl.Categorical).alias(name) for name in READ[-3:] if name not in events.columns]
    events = events.with_columns(*absent, time=pl.when(prefixed).then("time").otherwise(pl.col("time").forward_fill()))
    part = events.with_row_index("index_").filter((~prefixed & pl.col("bare")) | kind.is_in([*HEADERS, *OPENERS]))
    tangled = False
    rows: list[Row] = []
    for stream in part.select(READ).partition_by("origin"):
        own = stream.to_dicts()
        tangled |= _errors_to_headers(own)
        _rows_to_openers(own)
        rows += own
    changed = pl.DataFrame(rows, schema=part.select(READ).schema)
    for name in ("rank", "time", "site"):
        column = events[name].cast(pl.String) if name != "time" else events[name].clone()
        column.scatter(changed["index_"], changed[name].cast(column.dtype))
        events = events.with_columns(column.cast(events[name].dtype))
    return events.filter(~kind.is_in(SCAFFOLDING) & (prefixed | (kind != "other"))), tangled


def _errors_to_headers(rows: list[Row]) -> bool:
    tangles, chain, chained, site = [Tangle()], None, False, None
    for row in rows:
        tangle, kind = tangles[-1], row["kind"]
        is_open = len(tangle.headers) > len(tangle.errors)
        if kind in HEADERS and not (chained and not row["prefixed"]):
            if not is_open:
                tangles.append(tangle := Tangle())
            tangle.headers.append(row)
            chained = False
        elif kind == "chained":
            chained = chain is not None
        elif kind == "frame":
            site = (row["site"] or "").replace('", line ', ":")
        elif row["error"]:
            if chained and chain is not None:
                chain.append(row)
            elif is_open:
                tangle.errors.append(chain := [row])
            if kind == "error":
                row["site"] = site
            chained, site = False, None
    return any([tangle.settle() for tangle in tangles])  # noqa: C419 (every tangle must settle)


def _rows_to_openers(rows: list[Row]) -> None:
    """A pool row belongs to the latest record that lacks one for its pool."""
    openers: list[tuple[Row, set[tuple[str, str | None]]]] = []
    for row in rows:
        kind, slot = row["kind"], (row["kind"], row["pool"])
        if kind in OPENERS and (row["prefixed"] or row["error"] or row["site"] or kind != "ledger"):
            openers = [*openers[-64:], (row, {slot})]
        elif kind in ROWS and openers:
            opener, filled = next((o for o in reversed(openers) if slot not in o[1]), openers[-1])
            if kind != "ledger":
                opener, filled = openers[-1]
            filled.add(slot)
            row["rank"], row["time"], row["site"] = opener["rank"], opener["time"], opener["site"]
