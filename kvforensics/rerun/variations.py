"""Moves inputs by a few passes, so that a clean run does not rest on lucky timing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import NamedTuple

from .scenario import Expiry, Input, Scenario

NEAR = 4  # inputs before a fault


class Variation(NamedTuple):
    scenario: Scenario
    change: str  # in words


def vary(scenario: Scenario, wanted: int, struck_after: int | None = None) -> list[Variation]:
    """The smallest moves first, of the last inputs up to that batch. Without one, of the last of all."""
    inputs = scenario.inputs
    before = [place for place, each in enumerate(inputs) if struck_after is None or each.batch <= struck_after]
    return list(islice(_variations(scenario, before[-NEAR:][::-1]), wanted))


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
    return f"{abs(shift)} pass{'es' * (abs(shift) > 1)} {'later' if shift > 0 else 'sooner'}"
