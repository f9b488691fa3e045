"""Joins the runs of files and processes into boots of one server, and gives every rank its final name."""

from collections import Counter, defaultdict
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import cache

import polars as pl

from .errors import InputError
from .formats.columns import MAIN
from .frames import with_series
from .runs import STARTUP_GAP, Run, Stream, find_runs

MAX_RANKS = 4096
MAX_RANK_INDEX = 65535
ROTATION_GAP = timedelta(seconds=60)
SAME_START = timedelta(seconds=1)


def assign_boots(events: pl.DataFrame) -> pl.DataFrame:
    """Fills `boot`, numbered from 1 by start."""
    _refuse_absurd_ranks(events["rank"].unique().drop_nulls().to_list())
    runs, run_numbers = find_runs(events)
    boots = _join(runs)
    boot_of_run = {run.number: number for number, boot in enumerate(boots, 1) for run in boot}
    return with_series(
        events.drop("origin"),
        boot=run_numbers.replace_strict(boot_of_run, return_dtype=pl.Int32),
        rank=_name_ranks(events["rank"], run_numbers, runs, boots),
    )


def _refuse_absurd_ranks(labels: list[str]) -> None:
    if len(labels) > MAX_RANKS + 1:  # one more for the lines with no tags
        raise InputError(f"the log names {len(labels)} ranks; the limit is {MAX_RANKS}")
    for tag in " ".join(labels).split():
        digits = tag.lstrip("ABCDEFGHIJKLMNOPQRSTUVWXYZ_")
        if len(digits) > 5 or int(digits) > MAX_RANK_INDEX:
            raise InputError(f"the rank {tag[:24]} is beyond the limit of {MAX_RANK_INDEX}")


def _name_ranks(labels: pl.Series, run_numbers: pl.Series, runs: list[Run], boots: list[list[Run]]) -> pl.Series:
    """A lone scheduler is MAIN, and where a file's processes share labels each gets its process's name too."""
    untagged_runs = {run.number for boot in boots if not any(run.ranks for run in boot) for run in boot}
    speakers = {(run.stream.file, label, run.stream.origin) for run in runs for label in run.ranks}
    processes = Counter((file, label) for file, label, _ in speakers)

    def name(run: Run, label: str | None) -> str | None:
        if not label:
            return MAIN if label == "" and run.number in untagged_runs else None
        if run.stream.origin and any(processes[run.stream.file, own] > 1 for own in run.ranks):
            return f"{label} @{run.stream.origin.replace(', ', ',').replace(' ', ',')}"
        return label

    lines = pl.DataFrame({"run": run_numbers, "label": labels})
    pairs = lines.unique()
    names = pl.Series([name(runs[number], label) for number, label in pairs.iter_rows()], dtype=pl.Categorical)
    named = pairs.with_columns(name=names)
    return lines.join(named, on=lines.columns, how="left", nulls_equal=True, maintain_order="left")["name"]


def _join(runs: list[Run]) -> list[list[Run]]:
    """Runs join only where one server is the sole explanation: joining strangers would invent a divergence."""
    boots: list[list[Run]] = []
    has_twin = cache(lambda run: _has_twin(run, runs))
    twin_traces = {run.number for run in runs if run.traced and has_twin(run)}
    timetable = _Timetable()
    # Where two servers were traced at once, the ranks that both have come first and found a boot each.
    for run in sorted(runs, key=lambda run: (not run.ranks, run.number not in twin_traces, _by_start(run))):
        homes = [boot for boot in timetable.near(run) if _belongs(run, boot, has_twin)]
        if run.traced and any(member.number in twin_traces for boot in homes for member in (run, *boot)):
            homes = _of_the_same_server(run, homes)
        if len(homes) > 1:
            homes = [boot for boot in homes if any(run.overlaps(other, timedelta()) for other in boot)]
        home = homes[0] if len(homes) == 1 else []
        if not home:
            boots.append(home)
        home.append(run)
        timetable.enter(run, home)
    return sorted(boots, key=lambda boot: min(map(_by_start, boot)))


class _Timetable:
    """Spares a run the boots that it cannot join: those of its own stream, and those of another time."""

    def __init__(self) -> None:
        self._entries: dict[Stream, list[tuple[datetime, datetime, list[Run]]]] = defaultdict(list)

    def enter(self, run: Run, boot: list[Run]) -> None:
        self._entries[run.stream].append((*self._reach(run), boot))

    def near(self, run: Run) -> list[list[Run]]:
        start, end = run.start or datetime.min, run.end or datetime.max
        others = (entry for stream, own in self._entries.items() if stream != run.stream for entry in own)
        return list({id(boot): boot for first, last, boot in others if first <= end and start <= last}.values())

    @staticmethod
    def _reach(run: Run) -> tuple[datetime, datetime]:
        if run.start and run.end and datetime.min + STARTUP_GAP < run.start and run.end < datetime.max - STARTUP_GAP:
            return run.start - STARTUP_GAP, run.end + STARTUP_GAP
        return datetime.min, datetime.max


def _of_the_same_server(trace: Run, homes: list[list[Run]]) -> list[list[Run]]:
    """Its ranks begin to record together, and with one batch."""

    def distance(boot: list[Run]) -> timedelta:
        return min(abs((trace.start or datetime.min) - (other.start or datetime.min)) for other in boot)

    alike = [boot for boot in homes if any(other.traced and other.first_batch == trace.first_batch for other in boot)]
    nearest = min(map(distance, alike), default=timedelta())
    return [boot for boot in alike if distance(boot) < nearest + SAME_START]


def _by_start(run: Run) -> tuple[datetime, int]:
    return run.start or datetime.min, run.number


def _belongs(run: Run, boot: list[Run], has_twin: Callable[[Run], bool]) -> bool:
    follows_a_restart = any(run.stream == other.stream for other in boot)
    has_another_role = any(run.role and other.role and run.role != other.role for other in boot)
    is_of_another_server = any(run.server and other.server and run.server != other.server for other in boot)
    if follows_a_restart or has_another_role or is_of_another_server:
        return False
    if not run.ranks:
        return any(_accompanies(run, other) for other in boot)
    if any(other.ranks and other.axes != run.axes for other in boot):
        return False
    if same_ranks := [other for other in boot if other.traced == run.traced and other.ranks & run.ranks]:
        return _continues(run, same_ranks)
    if not run.traced and any(map(has_twin, (run, *boot))):
        return False
    if _started_too_late(run, boot):
        return False
    return any(run.overlaps(other, STARTUP_GAP if run.booted and other.booted else ROTATION_GAP) for other in boot)


def _accompanies(untagged: Run, other: Run) -> bool:
    """The HTTP process beside its ranks, or a single-rank server's log beside its trace."""
    related = other.stream.file == untagged.stream.file or other.traced != untagged.traced
    return related and untagged.overlaps(other, ROTATION_GAP)


def _continues(run: Run, earlier: list[Run]) -> bool:
    """Whether it is the next file of a rotated log."""
    end = max(other.end or datetime.max for other in earlier)
    follows_at_once = run.start is not None and timedelta() <= run.start - end <= ROTATION_GAP
    return follows_at_once and not run.booted and not run.traced and run.stream.origin == earlier[0].stream.origin


def _started_too_late(run: Run, boot: list[Run]) -> bool:
    """A server cannot serve before all its nodes have started."""
    if not run.booted or run.start is None:
        return False
    return all(other.began_serving and run.start - other.began_serving > ROTATION_GAP for other in boot)


def _has_twin(run: Run, runs: list[Run]) -> bool:
    """Whether another server with these labels ran at the same time, so that labels cannot say who belongs to whom."""
    return any(
        other.stream != run.stream
        and other.ranks & run.ranks
        and other.traced == run.traced
        and (other.role, other.server) == (run.role, run.server)
        and run.overlaps(other, -timedelta(seconds=1))
        for other in runs
    )
