"""Cuts a list down while a costly test still holds."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def minimize(items: list[T], holds: Callable[[list[T]], bool], may_go_on: Callable[[], bool]) -> list[T]:
    """Drops runs of items, halving the run until no single one can go."""
    run = len(items)
    while items and may_go_on():
        fewer = _drop_runs(items, run, holds, may_go_on)
        if run == 1 and len(fewer) == len(items):
            break
        items, run = fewer, max(run // 2, 1)
    return items


def _drop_runs(items: list[T], run: int, holds: Callable[[list[T]], bool], may_go_on: Callable[[], bool]) -> list[T]:
    start = 0
    while start < len(items) and may_go_on():
        rest = items[:start] + items[start + run :]
        if holds(rest):
            items = rest
        else:
            start += run
    return items
