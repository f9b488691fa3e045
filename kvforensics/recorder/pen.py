"""Gives each line its time, its `seq` and the number of its stack, and packs it."""

import time

from kvforensics.parsers.packed.packer import Packer
from kvforensics.parsers.packed.records import Each, Step

from .callers import Caller, Stack, spell_stack

MAX_STACKS = 20_000  # a server has some hundreds


class Pen:
    def __init__(self, rank: str) -> None:
        self.unwritten: list[str] = []
        self._packer = Packer(rank)
        self._time, self._seq = 0, 1
        self._utc_offset = 0
        self._origins: dict[Stack, str] = {}

    @property
    def next_seq(self) -> int:
        return self._seq

    def read_the_zone(self) -> None:
        self._utc_offset = time.localtime().tm_gmtoff

    def set_time(self, seconds: float) -> None:
        """Of the next lines."""
        self._time = int((seconds + self._utc_offset) * 1000)

    def line(self, event: str, fields: str = "", who: Caller | None = None) -> None:
        """`fields` has a space before each."""
        if who:
            fields = self._origin(who) + fields
        self.unwritten.append(self._packer.pack_line(self._time, self._seq, event, fields))
        self._seq += 1

    def step(self, figures: dict[str, int], rids: list[str], starts: list[int]) -> None:
        self.unwritten.append(self._packer.pack(Step(self._time, self._seq, figures, rids, starts)))
        self._seq += 1

    def each(self, pool: str, rids: list[str], ids: list[int | None], who: Caller) -> None:
        origin = self._origin(who)
        each = Each(self._time, self._seq, pool, rids, ids, origin)
        self.unwritten.append(self._packer.pack(each))
        self._seq += each.events

    def _origin(self, who: Caller) -> str:
        """A stack is written once, before the first line that names it."""
        if origin := self._origins.get(who.stack):
            return origin
        if not who.stack or len(self._origins) == MAX_STACKS:
            return f" at={who.site}"
        number = len(self._origins) + 1
        self.line("stack", f" stack={number} frames={spell_stack(who.stack)}")
        return self._origins.setdefault(who.stack, f" at={who.site} stack={number}")
