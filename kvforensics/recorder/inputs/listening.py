"""The handlers of the calls by which the outside world reaches a scheduler: messages, sampled tokens and the clock."""

import sys
from array import array
from collections.abc import Callable, Iterable
from typing import Any

from kvforensics.parsers.packed.inputs import QUIET_PASSES

from ..guard import Around, Guard
from ..writer import report
from .journal import Journal
from .messages import Record, alias, records_of

STOPS = ("FINISH_MATCHED_TOKEN", "FINISH_MATCHED_STR", "FINISHED_MATCHED_REGEX")  # the model ended it


class Inputs:
    def __init__(self, journal: Journal, leads: bool, microbatches: int, batches: Callable[[], int]) -> None:
        """The rank that `leads` gets the messages first. The others keep only what their own clock decides."""
        self.is_on = self._can_write = True
        self.leads = leads
        self.guard = Guard(self._failed)
        self._journal, self._microbatches, self._batches = journal, microbatches, batches
        self._passes = self._quiet_passes = self._batches_seen = 0

    def _failed(self, error: BaseException) -> None:
        if self.is_on:
            self.is_on = False
            report(f"the inputs stop here: {getattr(error, 'strerror', None) or type(error).__name__}")
            self._stamp({"type": "unknown", "what": "a fault of the recorder's"})

    def write(self, is_last: bool) -> None:
        """For the writer's thread."""
        if self._can_write:
            with self.guard:
                self._can_write = False  # for good if this fails, since each write leans on those before it
                self._journal.write(is_last)
                self._can_write = True

    def _stamp(self, record: Record) -> None:
        self._journal.queue.append(record | {"pass": self._passes, "batch": self._batches()})

    # Messages

    def receive(self, _: Any, own_aborts: list[Any] | None = None, *__: Any) -> Around:
        """One pass of the event loop. `own_aborts` are the scheduler's timeouts, which it sends to itself."""
        messages = yield
        for message in messages if self.leads else ():
            if not any(message is abort for abort in own_aborts or ()):
                for record in records_of(message):
                    self._stamp(record)
        self._count_the_pass(has_messages=bool(messages))

    def _count_the_pass(self, has_messages: bool) -> None:
        """An idle scheduler spins. Those turns are counted only until it has settled, and then by microbatch."""
        batches = self._batches()
        self._quiet_passes = 0 if has_messages or batches != self._batches_seen else self._quiet_passes + 1
        self._passes, self._batches_seen = self._passes + 1, batches
        if self._quiet_passes == QUIET_PASSES + self._microbatches:
            self._quiet_passes -= self._microbatches
            self._passes -= self._microbatches

    # Tokens

    def queue(self, _: Any, req: Any, *__: Any) -> None:
        """By now a session's history and an image's placeholders are part of the prompt."""
        if not req.output_ids:
            record: Record = {"type": "prompt", "rid": str(req.rid), "tokens": _prompt_of(req)}
            record["is_refused"] = req.to_finish is not None or req.finished_reason is not None
            record["skips_the_tree"] = bool(getattr(req, "skip_radix_cache_insert", False))
            self._stamp(record)

    def release(self, req: Any, *_: Any) -> None:
        if req.output_ids:
            generated, has_stopped = len(req.output_ids), type(req.finished_reason).__name__ in STOPS
            record = {"type": "output", "rid": str(req.rid), "generated": generated}
            record["stop"] = (getattr(req, "finished_len", None) or generated) if has_stopped else None
            self._journal.queue.append(record | {"tokens": _prompt_of(req) + _as_bytes(req.output_ids)})

    def accept(self, req: Any, length: int = 1, *_: Any) -> None:
        self._journal.accepted.append((str(req.rid), length))

    # The clock

    def _expired(self, timer: str, names: Iterable[str | None]) -> None:
        for name in names:
            self._stamp({"type": "expiry", "timer": timer, "of": str(name)})

    def poll_timeouts(self, *_: Any) -> Around:
        for abort in (yield):
            self._expired("waiting" if "waiting" in abort.abort_message else "running", [abort.rid])

    def time_out_the_waiting(self, scheduler: Any, *_: Any) -> Around:
        before = list(scheduler.waiting_queue)
        yield
        if len(scheduler.waiting_queue) < len(before):
            left = set(map(id, scheduler.waiting_queue))
            self._expired("waiting", (req.rid for req in before if id(req) not in left))

    def time_out_the_running(self, scheduler: Any, batch: Any = None, *_: Any) -> Around:
        before = [req for req in (batch or scheduler.running_batch).reqs if req.to_finish is None]
        yield
        self._expired("running", (req.rid for req in before if req.to_finish is not None))

    def close_session(self, _: Any, session_id: str, *__: Any) -> None:
        if sys._getframe(2).f_code.co_name == "maybe_reap":  # which runs once a second
            self._expired("session", [alias(session_id)])


def _prompt_of(req: Any) -> bytes:
    return _as_bytes(req.origin_input_ids)


def _as_bytes(tokens: Iterable[int]) -> bytes:
    return array("q", tokens).tobytes()
