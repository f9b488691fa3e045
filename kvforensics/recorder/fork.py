"""The fork efschu/htsglang. Its classes have SGLang's names, and move ids in ways of their own.

It holds free ids back under a cap, moves cached pages to other ids, resizes a pool and drops the tree between phases.
"""

from typing import Any

NAME = "htsglang"
PACKAGE = "flliper"  # its older builds are named `sglang`, and only the marks tell them apart
DORMANT = ("pdflip_dormant", "weg2_dormant")


def is_the_fork(scheduler: Any) -> bool:
    return (
        type(scheduler).__module__.startswith(f"{PACKAGE}.")
        or hasattr(scheduler, "kv_session_offload")
        or hasattr(scheduler.token_to_kv_pool_allocator, "register_free_listener")
    )


def withheld(allocator: Any) -> list[Any]:
    """Free ids that have no memory behind them for now, and so are kept off the free list. Some may be None."""
    listeners = (getattr(on_clear, "__self__", None) for _, on_clear in getattr(allocator, "_free_listeners", ()))
    candidates = (*listeners, getattr(allocator, "_pdflip_kv_stage_cap", None))
    caps = {id(each): each for each in candidates if type(each).__name__ == "KvRowCap"}
    return [getattr(allocator, "_phase_withheld", None), *(getattr(cap, "_withheld", None) for cap in caps.values())]


def is_unfit_for_a_census(scheduler: Any) -> bool:
    """A dormant rank has unmapped its pools. A free group that was left open is closed by this very idle pass."""
    allocator = scheduler.token_to_kv_pool_allocator
    has_an_open_group = hasattr(allocator, "reclaim_abandoned_free_group") and not allocator.is_not_in_free_group
    is_dormant = any(getattr(scheduler, name, False) for name in DORMANT)
    return is_dormant or (has_an_open_group and bool(allocator.free_group))
