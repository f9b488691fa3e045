"""Splits the events into boots: runs of one server, whose files and processes join."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import pairwise
from typing import Any

import polars as pl

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.schema import BOOT_LINES, MAIN, with_series

MAX_RANKS = 4096
MAX_RANK_INDEX = 65535
ROTATION_GAP = timedelta(seconds=60)
STARTUP_GAP = timedelta(minutes=10)  # nodes of one server may print their lines this far apart
AFTER_BOOT = ("station", "extent", "admit", "prefill", "decode", "exception", "watchdog", "child_died", "shutdown",
           "trace_batch")  # fmt: skip
COUNTERS = {"extent": "n", "admit": "fwd_ct"}
kind, rank, row = pl.col("kind"), pl.col("rank"), pl.col("row")


@dataclass
class Run:
    """What one process or file printed between two restarts."""

    file: str
    origin: str
    part: int  # of a file that `cat` made of several
    number: int
    ranks: set[str]
    start: datetime | None
    end: datetime | None
    served: datetime | None  # when it began to
    role: str | None  # prefill or decode
    traced: bool
    booted: bool

    def overlaps(self, other: "Run", gap: timedelta) -> bool:
        if not (self.start and self.end and other.start and other.end):
            return True
        return self.start - other.end <= gap and other.start - self.end <= gap

    @property
    def stream(self) -> tuple[str, str, int]:
        return self.file, self.origin, self.part

    @property
    def axes(self) -> set[str]:
        return {tag.rstrip("0123456789") for label in self.ranks for tag in label.split()}


def assign_boots(events: pl.DataFrame) -> pl.DataFrame:
    """Fill `boot`, numbered from 1 by start, and give every rank its final name."""
    _refuse_absurd_ranks(events["rank"].unique().drop_nulls().to_list())
    keys = events.select("file", "origin", "rank", "kind", "time", "n", "fwd_ct", "index", "name").with_row_index("row")
    number = pl.zeros(events.height, pl.UInt32, eager=True)
    runs: list[Run] = []
    for (file, origin), whole in _streams(keys).items():
        for part, (stream, cuts) in enumerate(_parts(whole)):
            run = pl.Series(cuts, dtype=pl.UInt32).search_sorted(stream["row"], side="right") + len(runs)
            number.scatter(stream["row"], run)
            runs += _describe(stream.with_columns(run=run), file, origin, part)
    boots = _join(runs)
    boot_of = {run.number: i for i, boot in enumerate(boots, 1) for run in boot}

    single = {run.number for boot in boots if not any(run.ranks for run in boot) for run in boot}
    seen = Counter(key[:2] for key in {(run.file, name, run.origin) for run in runs for name in run.ranks})
    names = pl.Series("rank", dtype=pl.UInt32).extend_constant(None, events.height)
    labels: dict[str, int] = {}
    for (at, label), rows in (
        pl.DataFrame([number.alias("run"), events["rank"]])
        .with_row_index("row")
        .partition_by("run", "rank", as_dict=True)
        .items()
    ):
        run, name = runs[at], label or (MAIN if label == "" and at in single else None)
        if label and run.origin and any(seen[run.file, r] > 1 for r in run.ranks):
            name = f"{label} @{run.origin.replace(', ', ',').replace(' ', ',')}"
        if name:
            names.scatter(rows["row"], labels.setdefault(name, len(labels)))
    ranks = pl.Series(list(labels), dtype=pl.Categorical).gather(names)
    return with_series(events.drop("origin"), boot=number.replace_strict(boot_of, return_dtype=pl.Int32), rank=ranks)


def _streams(keys: pl.DataFrame) -> dict[tuple[Any, ...], pl.DataFrame]:
    """Each file's, and in it each process's. A partition copies, which a trace of one rank can be spared."""
    if keys["file"].n_unique() == keys["origin"].n_unique() == 1:
        return {(keys["file"][0], keys["origin"][0]): keys}
    return keys.partition_by("file", "origin", as_dict=True)


def _parts(stream: pl.DataFrame) -> list[tuple[pl.DataFrame, list[int]]]:
    """The stream and its restarts, split where the clock falls back as one set of ranks gives way to another."""
    if not (cuts := _restarts(stream)):
        return [(stream, cuts)]
    stream = stream.with_columns(at=pl.int_range(pl.len()))
    spans = stream.filter(rank != "").group_by("rank").agg(first=pl.col("at").min(), last=pl.col("at").max())
    starts, reached = [0], None
    for _, first, last in spans.sort("first").iter_rows():
        if reached is not None and reached < first:
            between = stream.slice(reached, first - reached + 1)
            starts += between.filter(pl.col("time").diff() < timedelta(seconds=-1))["at"].head(1).to_list()
        reached = max(last, reached or 0)
    parts = (stream.slice(a, b - a) for a, b in pairwise([*starts, stream.height]))
    return [(part, _restarts(part)) for part in parts]


def _refuse_absurd_ranks(labels: list[str]) -> None:
    if len(labels) > MAX_RANKS + 1:
        raise InputError(f"the log names {len(labels)} ranks; the limit is {MAX_RANKS}")
    for tag in (tag for label in labels for tag in label.split()):
        digits = tag.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ_")
        if len(digits) > 5 or int(digits) > MAX_RANK_INDEX:
            raise InputError(f"the rank {tag[:24]} is beyond the limit of {MAX_RANK_INDEX}")


def _restarts(stream: pl.DataFrame) -> list[int]:
    """Rows at which a new boot begins. Each sign of one is a row and the earlier row that it contradicts."""
    signs: list[tuple[int, int]] = []
    served = pl.when(kind.is_in(AFTER_BOOT)).then(row).forward_fill()
    starts = stream.filter(kind.is_in([*BOOT_LINES, *AFTER_BOOT])).select(
        "row", "kind", "index", anyone=served, own=served.over("rank")
    )
    nodes: dict[int | None, int] = {}
    for at, what, node, anyone, own in starts.filter(~kind.is_in(AFTER_BOOT)).iter_rows():
        if what == "server_args":  # once for each node
            signs.append((at, max(nodes.get(node, -1) if node is not None else -1, -1 if anyone is None else anyone)))
            nodes[node] = at
        elif own is not None:
            signs.append((at, own))
    for what, counter in COUNTERS.items():
        steps = stream.filter(kind == what).select("row", "rank", counter)
        falls = steps.with_columns(before=row.shift().over("rank")).filter(pl.col(counter).diff().over("rank") < 0)
        signs += falls.select("row", "before").rows()
    cuts: list[int] = []
    for at, before in sorted(signs):
        if before >= (cuts[-1] if cuts else 0):
            cuts.append(at)
    return cuts


def _describe(stream: pl.DataFrame, file: str, origin: str, part: int) -> list[Run]:
    summary = stream.group_by("run").agg(
        ranks=rank.unique().drop_nulls().cast(pl.String),
        start=pl.col("time").min(),
        end=pl.col("time").max(),
        served=pl.col("time").filter(kind.is_in(AFTER_BOOT)).min(),
        role=pl.col("name").filter(kind == "server_args").first(),
        kinds=kind.unique().cast(pl.String),
    )
    by_name = {"P": "prefill", "D": "decode"}
    named = next((by_name[word] for word in file.rpartition("/")[2].split(".")[1:] if word in by_name), None)
    return [
        Run(
            file,
            origin,
            part,
            number,
            set(ranks) - {""},
            start,
            end,
            served,
            role or named,
            traced=any(k.startswith("trace_") for k in kinds),
            booted=any(k in BOOT_LINES for k in kinds),
        )
        for number, ranks, start, end, served, role, kinds in summary.sort("run").iter_rows()
    ]


def _join(runs: list[Run]) -> list[list[Run]]:
    """Runs join only where one server is the sole explanation: joining strangers would invent a divergence."""
    boots: list[list[Run]] = []
    for run in sorted(runs, key=lambda run: (not run.ranks, run.start or datetime.min, run.number)):
        homes = [boot for boot in boots if _belongs(run, boot, runs)]
        if len(homes) > 1:
            homes = [boot for boot in homes if any(run.overlaps(other, timedelta()) for other in boot)]
        if len(homes) == 1:
            homes[0].append(run)
        else:
            boots.append([run])
    return sorted(boots, key=lambda boot: min((run.start or datetime.min, run.number) for run in boot))


def _belongs(run: Run, boot: list[Run], runs: list[Run]) -> bool:
    if any(run.stream == other.stream for other in boot):
        return False
    if any(run.role and other.role and run.role != other.role for other in boot):
        return False
    if not run.ranks:  # the HTTP process beside its ranks, or a single-rank server's log beside its trace
        return any(
            (other.file == run.file or other.traced != run.traced) and run.overlaps(other, ROTATION_GAP)
            for other in boot
        )
    if any(other.ranks and other.axes != run.axes for other in boot):
        return False
    if same := [other for other in boot if other.traced == run.traced and other.ranks & run.ranks]:
        end = max(other.end or datetime.max for other in same)
        rotated = run.start is not None and timedelta() <= run.start - end <= ROTATION_GAP
        return rotated and not run.booted and not run.traced and run.origin == same[0].origin
    if not run.traced and any(_has_twin(member, runs) for member in (run, *boot)):
        return False
    if run.booted and run.start and all(other.served and run.start - other.served > ROTATION_GAP for other in boot):
        return False  # a server cannot serve before all its nodes have started
    return any(run.overlaps(other, STARTUP_GAP if run.booted and other.booted else ROTATION_GAP) for other in boot)


def _has_twin(run: Run, runs: list[Run]) -> bool:
    """Whether another server with these labels ran at the same time, so that labels cannot say who belongs to whom."""
    return any(
        other.stream != run.stream
        and other.ranks & run.ranks
        and other.traced == run.traced
        and other.role == run.role
        and run.overlaps(other, -timedelta(seconds=1))
        for other in runs
    )
