"""Records as text that says only what changed, which gzip then shrinks. `unpacker` is its mirror."""

import re
from typing import cast

from .records import BLOCK_BATCHES, MAGIC, VERSION, Each, Line, Record, Step, pack_ids

BEGIN_A_BLOCK = ("batch", "checkpoint")
NUMBER = re.compile(r" n=(\d+)")
REQUEST_AND_TIP = re.compile(r" rid=(\S+)(?: tip=(\S+))?")


class Packer:
    def __init__(self, rank: str) -> None:
        self._rank = rank
        self._block: int | None = None  # the number of its first batch
        self._time = self._next_seq = 0
        # What the block has said so far
        self._rid = self._tip = ""
        self._figures: dict[str, int] = {}
        self._rids: list[str] = []
        self._ends: dict[str, int] = {}

    def pack(self, record: Record) -> str:
        """One line, and before it a header if it begins a block."""
        if isinstance(record, Line):
            return self.pack_line(*record)
        if isinstance(record, Step):
            header = self._header(record.time, record.seq, record.figures["n"])
            return f"{header}{self._stamp(record.time, record.seq, 'step')}{self._step(record)}\n"
        if record.rids != self._rids:
            return "".join(map(self.pack, record.lines()))
        stamp = self._stamp(record.time, record.seq, "each", record.events)
        return f"{stamp}{record.origin} pool={record.pool} ids={_each_id(record)}\n"

    def pack_line(self, time: int, seq: int, event: str, fields: str) -> str:
        header = ""
        if event in BEGIN_A_BLOCK and (number := NUMBER.match(fields)):
            header = self._header(time, seq, int(number[1]))
        elif self._block is None:
            header = self._header(time, seq, 0)
        fields = REQUEST_AND_TIP.sub(self._unless_repeated, fields, count=1)
        return f"{header}{self._stamp(time, seq, event)}{fields}\n"

    def _header(self, time: int, seq: int, batch: int) -> str:
        """Blocks begin at the same batches on every rank, and each can be read without those before it."""
        if self._block is not None and (batch % BLOCK_BATCHES or batch == self._block):
            return ""
        self._block, self._time, self._next_seq = batch, time, seq
        self._rid = self._tip = ""
        self._figures, self._rids, self._ends = {}, [], {}
        return f"{MAGIC}{VERSION} n={batch} seq={seq} time={time} rank={self._rank}\n"

    def _stamp(self, time: int, seq: int, event: str, events: int = 1) -> str:
        """Headers and the end always state their `seq`, so that a line which is taken out shows."""
        stated = f" seq={seq}" if seq != self._next_seq or event == "end" else ""
        delay = time - self._time
        self._time, self._next_seq = time, seq + events
        return f"{delay} {event}{stated}"

    def _unless_repeated(self, words: re.Match[str]) -> str:
        rid, tip = words.groups()
        packed = " rid=" if rid == self._rid else f" rid={rid}"
        if tip:
            packed += " tip=" if tip == self._tip else f" tip={tip}"
        self._rid, self._tip = rid, tip or self._tip
        return packed

    def _step(self, step: Step) -> str:
        changes = "".join(f" {name}={value - self._figures.get(name, 0)}" for name, value in step.figures.items())
        members = [
            rid if self._ends.get(rid) == start else f"{rid}:{start}"
            for rid, start in zip(step.rids, step.starts, strict=True)
        ]
        reqs = "" if members == self._rids else f" reqs={','.join(members)}"
        self._figures, self._rids = step.figures, step.rids
        self._ends.update(zip(step.rids, [start + 1 for start in step.starts], strict=True))
        return changes + reqs


def _each_id(each: Each) -> str:
    if None in each.ids:
        return ",".join("" if id_ is None else str(id_) for id_ in each.ids)
    return pack_ids(cast(list[int], each.ids))
