"""The few operations that ledgers speak and engines re-apply."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class Do(IntEnum):
    DRAW = 0  # `ids` from the free list to `rid`; or `pages` of the allocator's choice
    RELEASE = 1  # `ids` to the free list, whether or not `rid` holds them
    INSERT = 2  # `rid` hands pages `ids` (or its first `pages`) to the tree, as the end of the path `key`
    ANCHOR = 3  # the node at `key` takes the Mamba slot `ids`, from `rid` if there is one
    MATCH = 4
    LOCK = 5
    UNLOCK = 6
    EVICT = 7  # the last `pages` of the path `key`, or the Mamba slot `ids`
    COPY = 8  # `rid` copies the tree's state in slot `ids`
    FINISH = 9  # `rid` is gone, and with it any claim to what it still holds
    RESET = 10
    CHECK = 11  # the server printed its counters here; a trace's are in `printed`


class Op(NamedTuple):
    do: Do
    row: int = 0  # the event that it comes from
    pool: str = "kv"
    rid: str | None = None
    ids: Sequence[int] = ()
    key: Sequence[int] = ()  # one stand-in token for each page
    pages: int = 0
    printed: Sequence[int | None] = ()
    invented: bool = False  # stands in for something that was not logged


def holder_name(rid: str, serial: int) -> str:
    """Cut ids collide, so each tenancy or batch member is a holder of its own."""
    return f"{rid} #{serial}"


def request_of(holder: str) -> str:
    return holder.partition(" #")[0]
