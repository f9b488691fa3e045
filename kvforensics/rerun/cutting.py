"""Cuts a scenario to the fewest inputs that still give its fault."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..halving import minimize
from .faults import Fault
from .runner import Run, Runner
from .scenario import Input, Scenario

BUDGET = 200  # runs
NEARBY = (4, 16, 64, 256)  # inputs before the fault, in the cuts that are tried before all of them


@dataclass
class Cut:
    scenario: Scenario
    run: Run
    runs: int = 0

    @property
    def is_minimal(self) -> bool:
        return self.runs < BUDGET


def cut_down(scenario: Scenario, run: Run, fault: Fault, runner: Runner) -> Cut:
    """`run` is the scenario's own, and has the fault."""
    best = Cut(scenario, run)

    def holds(inputs: list[Input]) -> bool:
        if not inputs:
            return False
        best.runs += 1
        shorter = scenario.with_inputs(inputs)
        trial = runner.run(shorter, f"shrinking from {len(best.scenario.inputs):,} inputs")
        if not fault.leads_in(trial.analysis):
            trial.discard()
            return False
        best.scenario, best.run = shorter, trial
        return True

    inputs = list(scenario.inputs)
    start = next(filter(holds, _ever_wider_cuts(inputs, fault)), inputs)
    minimize(start, holds, may_go_on=lambda: best.is_minimal)
    return best


def _ever_wider_cuts(inputs: list[Input], fault: Fault) -> Iterator[list[Input]]:
    struck, shown = (sum(each.batch <= batch for each in inputs) for batch in (fault.struck_after, fault.shown_after))
    for start in dict.fromkeys([*(max(struck - reach, 0) for reach in NEARBY), 0]):
        yield inputs[start:shown]
