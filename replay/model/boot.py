"""One boot's events by rank and logical step, and its groups of ranks that must agree."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, wraps
from typing import Any, NamedTuple, TypeVar, cast

import polars as pl

from kvforensics.parsers.events import ArgumentsEvent, Event, V, columns_of, read_as
from kvforensics.parsers.formats.columns import ROTATION_OF
from kvforensics.parsers.formats.kinds import BOOT_LINES, SERVING, TRACE_KINDS, Kind, Station, is_kind, one_of
from kvforensics.parsers.formats.trace import with_text
from kvforensics.parsers.frames import take, with_series

from . import holes
from .holes import THROTTLE_FROM, Hole
from .ranks import axes, in_order, stage_of

HEALTHY_LAG = 60.0  # seconds by which healthy ranks may be apart, unless a log shows more
HOST_STATIONS = (Station.BACKUP, Station.LOAD_BACK)
POSITION_KEYS = ("kind", "rank", "name", "n", "fwd_ct", "seq", "count")
LOG_NAME = pl.coalesce(ROTATION_OF, "file")


def seconds(start: datetime | None, end: datetime | None) -> float:
    return (end - start).total_seconds() if start and end else 0.0


class Span(NamedTuple):
    """A rank's first and last row of any kind, and its first and last printed position."""

    first_row: int
    last_row: int
    last_time: datetime | None
    first_step: int | None
    last_step: int | None
    first_forward: int | None
    last_forward: int | None

    @property
    def is_throttled(self) -> bool:
        return (self.last_step or 0) >= THROTTLE_FROM


class Log(NamedTuple):
    """One file's part of a boot."""

    first_row: int
    last_row: int
    end: datetime | None

    def holds(self, row: int) -> bool:
        return self.first_row <= row <= self.last_row


class Settings(NamedTuple):
    """What the server's arguments or its lines say; None where they do not."""

    page_size: int | None
    role: str | None  # prefill or decode
    host_cache: bool | None
    draft_tokens: int | None


class Boot:
    """`events` gains `row`, `step` (the rank's latest prefill batch) and `forward` (its latest batch of any kind)."""

    def __init__(self, number: int, events: pl.DataFrame, lossy: bool = False) -> None:
        self.number = number
        self.lossy = lossy  # lines were removed, so the absence of one means nothing
        self.memo: dict[object, Any] = {}
        keys = events.select(*POSITION_KEYS, row=pl.int_range(pl.len(), dtype=pl.Int64))
        by_kind = keys.select("kind", "row").partition_by("kind", as_dict=True)
        self._rows: dict[str, pl.Series] = {kind: part["row"] for (kind,), part in by_kind.items()}
        self.traced = self.has(*TRACE_KINDS)
        positions = self._trace_positions() if self.has(Kind.TRACE_BATCH) else self._log_positions()
        self.events = with_series(events, **keys.select("row", **positions).to_dict())
        self.spans = self._spans()
        self.ranks = in_order(self.spans)

    @staticmethod
    def _trace_positions() -> dict[str, pl.Expr]:
        is_batch = is_kind(Kind.TRACE_BATCH)
        counted = (is_batch & (pl.col("name") == "extend")).fill_null(False).cum_sum()
        left_out = pl.when(is_kind(Kind.TRACE_RESUME)).then(pl.col("count") - counted).forward_fill().fill_null(0)
        # The lines of a checkpoint stand in no batch.
        stated = pl.when(is_kind(Kind.TRACE_BATCH, Kind.TRACE_RESUME)).then("n")
        numbers = stated.when(is_kind(Kind.TRACE_CHECKPOINT)).then(-1).forward_fill()
        prefills = pl.when(numbers.ne_missing(-1)).then(counted + left_out).over("rank")
        batches = pl.when(numbers >= 0).then(numbers).over("rank")
        in_trace = pl.when(pl.col("seq").is_not_null())  # the server's own log has no place in these counts
        return {"step": in_trace.then(prefills).cast(pl.Int64), "forward": in_trace.then(batches)}

    def _log_positions(self) -> dict[str, pl.Expr]:
        if self.has(Kind.EXTENT):
            step = pl.when(is_kind(Kind.EXTENT)).then("n")
        else:
            prefills = is_kind(Kind.PREFILL).cum_sum()
            step = pl.when(prefills > 0).then(prefills)
        forward = pl.when(is_kind(Kind.ADMIT)).then("fwd_ct")
        return {"step": step.forward_fill().over("rank").cast(pl.Int64), "forward": forward.forward_fill().over("rank")}

    def _spans(self) -> dict[str, Span]:
        row, step, forward = pl.col("row"), pl.col("step"), pl.col("forward")
        spans = (
            self.events.select("rank", "row", "time", "step", "forward")
            .group_by("rank")
            .agg(
                first_row=row.min(),
                last_row=row.max(),
                last_time=pl.col("time").max(),
                first_step=step.min(),
                last_step=step.max(),
                first_forward=forward.min(),
                last_forward=forward.max(),
            )
        )
        return {rank: span for rank, span in zip(spans["rank"], read_as(Span, spans), strict=True) if rank}

    # Events

    def has(self, *kinds: Kind) -> bool:
        return any(kind in self._rows for kind in kinds)

    def count(self, *kinds: Kind) -> int:
        return sum(len(self._rows[kind]) for kind in kinds if kind in self._rows)

    def rows(self, *kinds: Kind) -> pl.Series:
        found = [self._rows[kind] for kind in kinds if kind in self._rows]
        return pl.concat(found).sort() if found else pl.Series("row", dtype=pl.Int64)

    def select(self, kinds: Iterable[Kind], *columns: str) -> pl.DataFrame:
        return take(self.events.select(columns), self.rows(*kinds))

    def by_rank(self, kinds: Iterable[Kind], *columns: str) -> dict[str, pl.DataFrame]:
        """Each rank's events of these kinds, with `rank`, `row` and these columns."""
        if not self.has(*kinds):
            return {}
        parts = self.select(kinds, "rank", "row", *columns).partition_by("rank", as_dict=True)
        return {rank: part for (rank,), part in parts.items() if rank}

    def of(self, view: type[V], *kinds: Kind) -> list[V]:
        """The events of these kinds. For kinds that a log has by the million, use `select`."""
        return list(read_as(view, self.select(kinds, *columns_of(view)))) if self.has(*kinds) else []

    def at(self, view: type[V], row: int) -> V:
        return view(*self.figures(row, columns_of(view)).values())

    def event(self, row: int) -> Event:
        return self.at(Event, row)

    def figures(self, row: int, columns: Iterable[str]) -> dict[str, Any]:
        """A row's values in the columns that a table names, such as a pool's counters."""
        values = self.events.row(row, named=True)
        if values["text"] is None:
            values = with_text(self.events.slice(row, 1)).row(0, named=True)
        return {column: values[column] for column in columns}

    # What the log covers

    @cached_property
    def files(self) -> tuple[str, ...]:
        return tuple(sorted(self.events["file"].unique()))

    @cached_property
    def logs(self) -> dict[str, Log]:
        """By name. The files of a rotated log are one."""
        row = pl.col("row")
        lines = self.events.select("row", "time", log=LOG_NAME)
        logs = lines.group_by("log").agg(first_row=row.min(), last_row=row.max(), end=pl.col("time").max())
        return dict(zip(logs["log"], read_as(Log, logs), strict=True))

    def log_at(self, row: int) -> Log:
        return self.logs[self.events[ROTATION_OF][row] or self.events["file"][row]]

    def watched_until(self, rank: str) -> datetime | None:
        """The end of the log that holds a rank's last line: after it, silence means nothing."""
        return self.log_at(self.spans[rank].last_row).end

    @cached_property
    def elisions(self) -> list[int]:
        """The rows at which someone left out lines of a running server. Dots among its tracebacks hide none."""
        ran_until = max([-1, *self.rows(*SERVING).tail(1), *self.rows(Kind.EXCEPTION).head(1)])
        return [row for row in self.rows(Kind.ELISION) if row < ran_until]

    @cached_property
    def holes(self) -> list[Hole]:
        """Wherever the log shows that it lacks lines."""
        has_counters = self.has(*holes.COUNTERS) and not self.shares_labels
        skips = holes.skipped_numbers(self.select(holes.COUNTED, *holes.COLUMNS)) if has_counters else []
        return sorted([*skips, *(Hole(row, row) for row in self.elisions)])

    def lacks_lines(self, first_row: int, last_row: int) -> bool:
        return any(hole.first_row < last_row and first_row < hole.last_row for hole in self.holes)

    def is_whole(self, *ranks: str) -> bool:
        """Whether the log holds every line of these ranks since the boot."""
        return self._whole_ranks.issuperset(ranks)

    @cached_property
    def _whole_ranks(self) -> frozenset[str]:
        if self.lossy:
            return frozenset()
        logs_with_holes = {self.log_at(hole.last_row) for hole in self.holes}
        logs_with_boot_lines = set(map(self.log_at, self.rows(*BOOT_LINES)))

        def is_whole(span: Span) -> bool:
            if not logs_with_holes.isdisjoint([self.log_at(span.first_row), self.log_at(span.last_row)]):
                return False
            booted = self.log_at(span.first_row) in logs_with_boot_lines
            if span.first_step is None or not self.has(Kind.EXTENT):
                return booted
            # A server that begins in the TP layout has run batches by its first ADMIT.
            may_begin_in_tp = booted and self.has(Kind.CUTOVER)
            return span.first_step == 1 and (span.first_forward in (None, 0) or may_begin_in_tp)

        return frozenset(rank for rank, span in self.spans.items() if is_whole(span))

    @cached_property
    def shares_labels(self) -> bool:
        """Whether several processes print under one rank's tags, so that their counters repeat."""
        counters = {Kind.EXTENT: "n", Kind.ADMIT: "fwd_ct"}
        return not self.traced and any(
            self.select([kind], "rank", counter).is_duplicated().any()
            for kind, counter in counters.items()
            if self.has(kind)
        )

    @cached_property
    def settings(self) -> Settings:
        page_sizes = self.select([Kind.TRACE_POOL, Kind.SERVER_ARGS, Kind.POOL_SIZING], "page_size")
        page_size = max(page_sizes["page_size"].drop_nulls(), default=None)
        host_cache = self._shows_a_host_cache() or None
        if not self.has(Kind.SERVER_ARGS):
            return Settings(page_size, role=None, host_cache=host_cache, draft_tokens=None)
        arguments = self.of(ArgumentsEvent, Kind.SERVER_ARGS)[0]
        return Settings(page_size, arguments.role, host_cache or arguments.host_cache, arguments.draft_tokens)

    def _shows_a_host_cache(self) -> bool:
        if self.has(Kind.HOST_BACKUP, Kind.LOAD_BACK) or self.select([Kind.TREE_CACHE], "ok")["ok"].any():
            return True
        return not self.select([Kind.STATION], "name").filter(one_of("name", HOST_STATIONS)).is_empty()

    # Groups

    @cached_property
    def groups(self) -> list["Group"]:
        replicas: dict[int | None, list[str]] = defaultdict(list)
        for rank in self.ranks:
            replicas[axes(rank).get("DP", axes(rank).get("GPU"))].append(rank)
        return [Group(self, tuple(ranks)) for ranks in replicas.values()]

    @property
    def comparable_groups(self) -> list["Group"]:
        """Those with several ranks that can be told apart."""
        return [] if self.shares_labels else [group for group in self.groups if len(group.ranks) > 1]

    @property
    def logged_groups(self) -> list["Group"]:
        """Those to compare by their log lines. Where there is a trace, it is compared in their place."""
        return [] if self.traced else self.comparable_groups

    def group_of(self, rank: str) -> "Group":
        return next(group for group in self.groups if rank in group.ranks)


E = TypeVar("E", bound=Event)


@dataclass(eq=False)
class Group:
    """The TP and PP ranks of one DP replica. A position is a value of the group's `clock`."""

    boot: Boot
    ranks: tuple[str, ...]
    memo: dict[object, Any] = field(default_factory=dict)

    @cached_property
    def stages(self) -> int:
        return len({stage_of(rank) for rank in self.ranks})

    @cached_property
    def clock(self) -> str:
        """The finest of `step` and `forward` that every rank prints throughout."""
        all_launch = all(self.boot.spans[rank].last_forward is not None for rank in self.ranks)
        flips = self.boot.has(Kind.CUTOVER) and self.boot.has(Kind.EXTENT)  # the TP layout prints no ADMIT
        return "forward" if all_launch and not flips else "step"

    def position(self, event: Event) -> int | None:
        return event.forward if self.clock == "forward" else event.step

    def first_position(self, rank: str) -> int | None:
        span = self.boot.spans[rank]
        return span.first_forward if self.clock == "forward" else span.first_step

    def last_position(self, rank: str) -> int | None:
        span = self.boot.spans[rank]
        return span.last_forward if self.clock == "forward" else span.last_step

    def row_at(self, rank: str, position: int) -> int:
        """A rank's first row at or past a position, or else its last row."""
        events = self.boot.events
        rows = events["row"].filter((events["rank"] == rank) & (events[self.clock] >= position))
        return int(rows[0]) if len(rows) else self.boot.spans[rank].last_row

    def lacks_lines_near(self, rank: str, position: int, steps: int) -> bool:
        if not self.boot.holes:
            return False
        return self.boot.lacks_lines(self.row_at(rank, position - steps) - 1, self.row_at(rank, position + steps) + 1)

    def stage_peers(self, rank: str) -> list[str]:
        """The ranks of a rank's pipeline stage, itself included."""
        return [peer for peer in self.ranks if stage_of(peer) == stage_of(rank)]

    def of(self, view: type[E], *kinds: Kind) -> list[E]:
        return [event for event in self.boot.of(view, *kinds) if event.rank in self.ranks]

    def only(self, by_rank: Mapping[str, pl.DataFrame]) -> dict[str, pl.DataFrame]:
        return {rank: by_rank[rank] for rank in self.ranks if rank in by_rank}


Subject = TypeVar("Subject", Boot, Group)
Value = TypeVar("Value")


def once(derive: Callable[[Subject], Value]) -> Callable[[Subject], Value]:
    """Keeps the value of a pure function of a boot or a group with it, so that checks can share the work."""

    @wraps(derive)
    def remembered(subject: Subject) -> Value:
        if derive not in subject.memo:
            subject.memo[derive] = derive(subject)
        return cast(Value, subject.memo[derive])

    return remembered
