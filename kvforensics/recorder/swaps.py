"""Notices at once when the scheduler is given another pool or tree, whose calls no hook would record."""

from collections.abc import Callable
from typing import Any

PARTS = ("token_to_kv_pool_allocator", "req_to_token_pool", "tree_cache")


class _Part:
    """An attribute of the scheduler. With no `__get__`, reading it stays Python's own work."""

    def __init__(self, name: str, scheduler: Any, on_swap: Callable[[str], None]) -> None:
        self._name, self._scheduler, self._on_swap = name, scheduler, on_swap

    def __set__(self, scheduler: Any, part: Any) -> None:
        is_a_swap = scheduler is self._scheduler and vars(scheduler).get(self._name) is not part
        vars(scheduler)[self._name] = part
        if is_a_swap:
            self._on_swap(self._name)

    def __delete__(self, scheduler: Any) -> None:
        del vars(scheduler)[self._name]


def watch(scheduler: Any, on_swap: Callable[[str], None]) -> None:
    """`on_swap` gets the attribute's name, and must not raise."""
    for name in PARTS:
        if name in vars(scheduler) and not hasattr(type(scheduler), name):  # a property of theirs must stay
            setattr(type(scheduler), name, _Part(name, scheduler, on_swap))
