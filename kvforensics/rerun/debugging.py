"""Finds the pass at which `--break` opens the debugger."""

import re
from bisect import bisect_right
from contextlib import ExitStack

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.packed.traces import PackedTrace
from kvforensics.replay.findings import Finding

from .batches import batches_of
from .faults import Fault
from .inside.jobs import Stop, passes_file
from .recorded import Place, traces_by_place
from .runner import Runner
from .scenario import Scenario

MOMENT = re.compile(r"first|batch:([1-9]\d{0,11})")


def batch_in(moment: str) -> int | None:
    """None for `first`."""
    if not (match := MOMENT.fullmatch(moment)):
        raise InputError(f"--break takes `first` or `batch:N`, not {moment!r}")
    return int(match[1]) if match[1] else None


def debug(scenario: Scenario, fault: Fault | None, batch: int | None, runner: Runner) -> None:
    """One run finds the pass, and the next stops there."""
    run = runner.run(scenario, "finding the pass", notes_passes=True)
    with ExitStack() as stack:
        traces = traces_by_place(run.folder, stack)
        found = fault.match_in(run.analysis) if fault and batch is None else None
        finding = found if isinstance(found, Finding) else next(iter(run.analysis.findings), None)
        if batch is None and finding:
            place, seq = _where_it_begins(finding, traces)
        elif batch is None and run.analysis.crash:
            place, seq = _last_pass_of(run.analysis.crash.origin, traces)
        elif batch is None and fault is None:
            raise InputError("there is no fault to stop at; pass --break batch:N")
        else:  # where the recording had its fault, if this code has none
            place, seq = (0, 0), _start_of(batch or max(fault.struck_after if fault else 1, 1), traces[0, 0])
    starts = [int(line) for line in passes_file(run.folder, *place).read_text().split()]
    runner.debug(scenario, Stop(*place, at=bisect_right(starts, seq) - 1))


def _where_it_begins(finding: Finding, traces: dict[Place, PackedTrace]) -> tuple[Place, float]:
    places = {trace.source.name: place for place, trace in traces.items()}
    if finding.file in places:
        return places[finding.file], finding.line
    return _last_pass_of(finding.ranks, traces)  # only the log has it


def _last_pass_of(ranks: tuple[str, ...], traces: dict[Place, PackedTrace]) -> tuple[Place, float]:
    return next((place for place, trace in traces.items() if trace.rank in ranks), (0, 0)), float("inf")


def _start_of(number: int, trace: PackedTrace) -> int:
    seq = next((batch.seq for batch in batches_of(trace) if batch.number == number), None)
    if seq is None:
        raise InputError(f"the rerun ends before batch {number:,}")
    return seq
