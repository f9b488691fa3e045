"""No timeout runs out by itself in a rerun. A request is made old when the recording says that its time was up."""

import os
import time
from typing import Any

from ...recorder.inputs.attaching import TIMEOUT_VARIABLES
from ..scenario import Expiry
from .parts import part

NEVER = 1e7  # seconds
LONG_AGO = 1e-3  # SGLang reads 0 as "not yet"
ENTRY_TIMES = {"waiting": "wait_queue_entry_time", "running": "forward_entry_time"}


def stop_the_timeouts() -> None:
    """Before SGLang is imported. Its clock must have run for longer than a timeout, or nothing could be that old."""
    names = [name for name in TIMEOUT_VARIABLES if float(os.environ.get(name, 0)) > 0]
    if names:
        os.environ.update(dict.fromkeys(names, str(NEVER)))
        real = time.perf_counter
        time.perf_counter = lambda: real() + 2 * NEVER


class Clock:
    """One rank's. SGLang's own code still compares the times, and drops the request."""

    def __init__(self) -> None:
        self._overdue: list[Expiry] = []
        self._sessions: set[str] = set()  # that are due to close

    def attach(self) -> None:
        session, controller = (part(f"session.session_controller.{name}") for name in ("Session", "SessionController"))
        maybe_reap = controller.maybe_reap

        def reap_when_due(owner: Any, now: float, *_: Any) -> None:
            if self._sessions:
                maybe_reap(owner, now, -1.0)
                self._sessions.intersection_update(owner.sessions)

        controller.maybe_reap = reap_when_due
        session.is_timed_out = lambda each: each.session_id in self._sessions

    def expire(self, expiry: Expiry) -> None:
        if expiry.timer in ENTRY_TIMES:
            self._overdue.append(expiry)
        else:
            self._sessions.add(expiry.of)

    def age(self, reqs: Any) -> None:
        """`reqs` are by their ids. One whose timer has not begun is aged as soon as it has."""
        self._overdue = [each for each in self._overdue if each.of in reqs and not _aged(reqs[each.of], each.timer)]


def _aged(req: Any, timer: str) -> bool:
    has_begun = bool(getattr(req.time_stats, ENTRY_TIMES[timer]) > 0)
    if has_begun:
        setattr(req.time_stats, ENTRY_TIMES[timer], LONG_AGO)
    return has_begun
