"""Notices a result that reaches a request which was released while the batch was in flight.

Healthy servers release requests in flight all the time, and then ignore their results. So this waits for the harm: the
request has been admitted anew, and still takes a token from the older batch.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

NUMBER = "_kvforensics_batch"  # on SGLang's batch. A copy that lacks it is never judged.


class Watched(NamedTuple):
    req: Any
    tokens: int


class Flights:
    def __init__(self) -> None:
        self._retracted: set[str] = set()
        self._admitted_anew: dict[str, int] = {}  # by which batch

    @property
    def may_be_overtaken(self) -> bool:
        return bool(self._admitted_anew)

    def retracted(self, rid: str) -> None:
        self._retracted.add(rid)

    def ended(self, rid: str) -> None:
        self._retracted.discard(rid)
        self._admitted_anew.pop(rid, None)

    def prepared(self, batch: Any, number: int, is_a_prefill: bool) -> None:
        getattr(batch, "__dict__", {})[NUMBER] = number
        if self._retracted and is_a_prefill:
            rids = self._retracted.intersection(req.rid for req in batch.reqs)
            self._retracted -= rids
            self._admitted_anew.update(dict.fromkeys(rids, number))

    def overtaken_in(self, batch: Any) -> list[Watched]:
        """The requests that a later batch has admitted anew, with their tokens so far."""
        number = getattr(batch, NUMBER, None)
        if number is None:
            return []
        overtaken = (req for req in batch.reqs if self._admitted_anew.get(req.rid, 0) > number)
        return [Watched(req, len(req.output_ids)) for req in overtaken]


def took_a_token(watched: Iterable[Watched]) -> list[str]:
    return [req.rid for req, tokens in watched if len(req.output_ids) > tokens]
