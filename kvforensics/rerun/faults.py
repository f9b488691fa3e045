"""The recording's fault: when it struck, and whether another run has it too."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from kvforensics.parsers.formats.signatures import Cause
from kvforensics.parsers.packed.traces import PackedTrace
from kvforensics.replay.findings import Analysis, Crash, Evidence, Finding, Role

from .batches import batches_of

# The calls at which a fault is done. A fix may change all that follows them.
DECISIVE = (Role.DROPPED, Role.RELEASED, Role.RETRACTED)
OF_THE_SCHEDULER = (Cause.EXCEPTION, Cause.LEDGER_CHECK, Cause.POOL_EXHAUSTED)
MODEL = "forward_batch_generation"  # what it calls is not rerun


@dataclass(frozen=True)
class Fault:
    """The first finding, or with none the crash."""

    finding: Finding | None
    crash: Crash | None
    struck_after: int  # this batch
    shown_after: int

    @property
    def can_come_back(self) -> bool:
        """A rerun has no model, no device and no peers, so a crash does only if the scheduler's own code raised it."""
        if self.crash is None:
            return True
        functions = {frame.function or "" for frame in self.crash.frames}
        in_the_loop = any(function.startswith("event_loop") for function in functions) and MODEL not in functions
        return in_the_loop and self.crash.cause in OF_THE_SCHEDULER and self.crash.detail is None

    def is_in(self, analysis: Analysis) -> bool:
        return self.match_in(analysis) is not None

    def leads_in(self, analysis: Analysis) -> bool:
        """It is the first fault there too."""
        first = analysis.findings[0] if analysis.findings else analysis.crash
        return first is not None and self.match_in(analysis) is first

    def match_in(self, analysis: Analysis) -> Finding | Crash | None:
        if self.finding:
            return next((other for other in analysis.findings if _are_alike(self.finding, other)), None)
        is_alike = self.crash and analysis.crash and _raiser(self.crash) == _raiser(analysis.crash)
        return analysis.crash if is_alike else None


def fault_of(analysis: Analysis, traces: Iterable[PackedTrace]) -> Fault | None:
    if not (analysis.findings or analysis.crash):
        return None
    finding = analysis.findings[0] if analysis.findings else None
    cited = finding.evidence if finding else ()
    decisive = [line for line in cited if finding and (line.role in DECISIVE or line.line == finding.line)]
    traces = list(traces)
    crash = None if finding else analysis.crash
    return Fault(finding, crash, _last_batch_before(decisive, traces), _last_batch_before(cited, traces))


def _last_batch_before(lines: Sequence[Evidence], traces: list[PackedTrace]) -> int:
    """Or the last of all, if no trace has one of these lines."""
    last_lines = {trace: [line.line for line in lines if line.file == trace.source.name] for trace in traces}
    ends = {trace: max(own) for trace, own in last_lines.items() if own} or dict.fromkeys(traces, sys.maxsize)
    return max(_last_batch_of(trace, end) for trace, end in ends.items())


def _last_batch_of(trace: PackedTrace, end: int) -> int:
    return max((batch.number for batch in takewhile(lambda batch: batch.seq < end, batches_of(trace))), default=0)


def _are_alike(one: Finding, other: Finding) -> bool:
    """Of one kind, and about the same request; or about another, by the same calls."""
    if (one.kind, one.pool) != (other.kind, other.pool):
        return False
    return bool(set(one.rids) & set(other.rids)) or (one.detail, _callers(one)) == (other.detail, _callers(other))


def _callers(finding: Finding) -> set[tuple[str, str | None]]:
    return {(line.role, line.stack[-1].function) for line in finding.evidence if line.stack}


def _raiser(crash: Crash) -> tuple[str | None, str | None]:
    return crash.exception, crash.frames[-1].function if crash.frames else None
