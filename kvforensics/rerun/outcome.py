"""A rerun from start to end: the exact run, its variations, and what they show together."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import auto
from typing import Any

from kvforensics.parsers.formats.kinds import Word
from kvforensics.replay.findings import Analysis
from kvforensics.replay.plain import INTERNAL, plain

from .batches import Comparison, Departure, compare, pool_sizes
from .faults import Fault
from .recorded import Recorded, traces_by_place
from .runner import HUNG, Run, Runner
from .scenario import Scenario
from .variations import Variation, vary

VARIATIONS = 20  # unless told, wherever a clean run would claim that a fault is gone


class Outcome(Word):
    REPRODUCED = auto()
    CLEAN = auto()
    DEPARTED = auto()


@dataclass(frozen=True)
class Tally:
    runs: int = 0
    faulty: int = 0


@dataclass(frozen=True)
class Baseline:
    """The same runs on the code before a change."""

    sglang: str
    reproduced: bool
    variations: Tally


@dataclass(frozen=True, kw_only=True)
class Report:
    outcome: Outcome
    batches: int
    matched: int
    departure: Departure | None
    variations: Tally
    baseline: Baseline | None
    variation: str | None  # the one that the analysis is of, if it is not of the exact run
    fault_after: int | None  # the recording's last batch before its fault
    sglang: str
    recorded_sglang: str
    caveats: tuple[str, ...]


@dataclass(frozen=True)
class Rerun:
    analysis: Analysis
    rerun: Report
    run: Run = field(metadata=INTERNAL)  # that the analysis is of
    scenario: Scenario = field(metadata=INTERNAL)  # likewise

    @property
    def is_faulty(self) -> bool:
        return bool(self.analysis.findings or self.analysis.crash)

    @property
    def exit_code(self) -> int:
        if self.is_faulty:
            return 1
        return 0 if self.rerun.outcome == Outcome.CLEAN else 3

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return self.analysis.to_dict() | {"rerun": plain(self.rerun)}


@dataclass
class _Trial:
    """All runs on one copy of SGLang. `shown` is the first with the recording's fault, or else with any."""

    fault: Fault | None
    shown: Run
    variation: Variation | None = None
    tally: Tally = field(default_factory=Tally)
    doubt: str | None = None  # of a variation with no fault

    @property
    def has_reproduced(self) -> bool:
        return self.fault is not None and self.fault.is_in(self.shown.analysis)

    def go_through(self, variations: list[Variation], runner: Runner) -> None:
        for number, variation in enumerate(variations, 1):
            run = runner.run(variation.scenario, f"variation {number} of {len(variations)}")
            self.tally = Tally(self.tally.runs + 1, self.tally.faulty + bool(run.trouble))
            self.doubt = self.doubt or run.doubt_as_a_variation
            if self._weight(run) > self._weight(self.shown):
                self.shown, self.variation = run, variation
            else:
                run.discard()

    def _weight(self, run: Run) -> tuple[bool, bool]:
        return self.fault is not None and self.fault.is_in(run.analysis), bool(run.trouble)


def rerun(
    recorded: Recorded, fault: Fault | None, runner: Runner, variations: int | None, before: Runner | None
) -> Rerun:
    exact = runner.run(recorded.scenario, "the exact run")
    comparison, caveats = _compare(recorded, exact)
    trial = _Trial(fault, exact)
    if variations is None:
        needs_them = before or (fault and fault.can_come_back and not trial.has_reproduced)
        variations = VARIATIONS if needs_them else 0
    rids = fault.finding.rids if fault and fault.finding else ()
    varied = vary(recorded.scenario, variations, fault.struck_after if fault else None, rids)
    trial.go_through(varied, runner)
    baseline = _baseline(recorded, fault, varied, before) if before else None
    is_unchanged = not runner.is_a_copy and runner.release == recorded.release
    doubts = _doubts(trial) or _doubts_of_a_fix(trial, baseline, recorded, is_inexact=bool(caveats) and is_unchanged)
    report = Report(
        outcome=_outcome(trial, comparison.departure, bool(doubts)),
        batches=comparison.batches,
        matched=comparison.matched,
        departure=comparison.departure,
        variations=trial.tally,
        baseline=baseline,
        variation=trial.variation.change if trial.variation else None,
        fault_after=fault.struck_after if fault else None,
        sglang=runner.release,
        recorded_sglang=recorded.release,
        caveats=(*doubts, *caveats),
    )
    return Rerun(trial.shown.analysis, report, trial.shown, (trial.variation or recorded).scenario)


def _compare(recorded: Recorded, run: Run) -> tuple[Comparison, list[str]]:
    """With all that may explain a departure."""
    with ExitStack() as stack:
        traces = traces_by_place(run.folder, stack)
        comparison = compare([(trace, traces.get(place)) for place, trace in recorded.traces.items()])
        theirs, ours = pool_sizes(recorded.traces[0, 0]), pool_sizes(traces[0, 0]) if (0, 0) in traces else {}
    resized = [pool for pool in theirs if ours.get(pool) != theirs[pool]]
    caveats = [f"the {pool} pool has {ours.get(pool, 'no')} places, and had {theirs[pool]}" for pool in resized]
    return comparison, [*caveats, *recorded.caveats]


def _baseline(recorded: Recorded, fault: Fault | None, variations: list[Variation], runner: Runner) -> Baseline:
    trial = _Trial(fault, runner.run(recorded.scenario, "the baseline's exact run"))
    trial.go_through(variations, runner)
    return Baseline(runner.release, trial.has_reproduced, trial.tally)


def _doubts(trial: _Trial) -> list[str]:
    """Why these runs show less than they seem to."""
    if trial.has_reproduced or trial.shown.analysis.findings:
        return []
    if trial.shown.has_hung:
        return [HUNG]
    if trial.shown.analysis.crash:
        return ["the recording does not have this crash, so the stand-in for the model may be its cause"]
    return list(filter(None, [trial.shown.doubt or trial.doubt]))


def _doubts_of_a_fix(trial: _Trial, baseline: Baseline | None, recorded: Recorded, is_inexact: bool) -> list[str]:
    """Why the fault might have stayed away from the faulty code too."""
    fault = trial.fault
    if fault is None or trial.has_reproduced:
        return []
    if baseline:
        return [] if baseline.reproduced else ["the baseline does not have the fault either, so no fix is shown"]
    if not fault.can_come_back:
        return ["the recording's crash did not arise in the scheduler's own code, so no rerun can bring it back"]
    lacks_an_input = recorded.exact_until is not None and recorded.exact_until <= fault.shown_after
    if fault.crash or lacks_an_input or is_inexact:
        return ["the fault may need something that a rerun leaves out; --baseline SRC shows whether it does"]
    return []


def _outcome(trial: _Trial, departure: Departure | None, is_in_doubt: bool) -> Outcome:
    if trial.has_reproduced:
        return Outcome.REPRODUCED
    has_followed = departure is None or (trial.fault is not None and departure.batch > trial.fault.struck_after)
    return Outcome.CLEAN if has_followed and not (is_in_doubt or trial.shown.trouble) else Outcome.DEPARTED
