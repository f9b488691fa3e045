"""Moves inputs by a few passes, so that a clean run does not rest on lucky timing."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from .scenario import Expiry, Input, Request, Scenario

NEAR = 4  # inputs that are moved
RECENT = 50  # inputs before a fault, among which its trigger is looked for


class Variation(NamedTuple):
    scenario: Scenario
    change: str  # in words


def vary(
    scenario: Scenario, wanted: int, struck_after: int | None = None, rids: Collection[str] = ()
) -> list[Variation]:
    """The smallest moves first, of inputs up to that batch, or without one up to the end. `rids` are the fault's."""
    inputs = scenario.inputs
    before = [place for place, each in enumerate(inputs) if struck_after is None or each.batch <= struck_after][::-1]
    # On a busy server the very last ones are bystanders.
    involved = [place for place in before if getattr(inputs[place], "rid", getattr(inputs[place], "of", None)) in rids]
    controls = [place for place in before[:RECENT] if not isinstance(inputs[place], Request)]
    places = list(dict.fromkeys([*controls[:2], *involved[:2], *before]))[:NEAR]
    return list(islice(_variations(scenario, places), wanted))


def _variations(scenario: Scenario, places: list[int]) -> Iterator[Variation]:
    seen = {tuple(each.at for each in scenario.inputs)}
    for distance in count(1) if places else ():
        for place, shift in ((place, shift) for place in places for shift in (-distance, distance)):
            passes = _shifted(scenario, place, shift)
            if passes not in seen:
                seen.add(passes)
                inputs = [
                    each if each.at == at else replace(each, at=at)
                    for each, at in zip(scenario.inputs, passes, strict=True)
                ]
                change = f"{_name(scenario.inputs[place])} comes {_spell(shift)}"
                yield Variation(replace(scenario, inputs=inputs, until=scenario.until + distance), change)


def _shifted(scenario: Scenario, place: int, shift: int) -> tuple[int, ...]:
    """Those after it move with it, and none overtakes another: a `continue` before its `pause` would test nothing."""
    passes = [each.at for each in scenario.inputs]
    room = passes[place] - (passes[place - 1] if place else 0)
    return (*passes[:place], *(at + max(shift, -room) for at in passes[place:]))


def _name(moved: Input) -> str:
    subject = moved.of if isinstance(moved, Expiry) else getattr(moved, "rid", None)
    return " ".join(filter(None, ("the", type(moved).__name__, subject, f"of pass {moved.at:,}")))


def _spell(shift: int) -> str:
    return f"{abs(shift)} {'pass' if abs(shift) == 1 else 'passes'} {'later' if shift > 0 else 'sooner'}"
