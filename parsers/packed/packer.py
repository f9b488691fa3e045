"""Records as text that says only what changed, which gzip then shrinks. `unpacker` is its mirror."""

from typing import cast

from .records import BLOCK_BATCHES, MAGIC, VERSION, Each, Line, Record, Step, batch_number, pack_ids

NUMBERED = ("batch", "idle", "end")  # these always state their `seq`, so that a line taken out by hand shows


class Packer:
    def __init__(self, rank: str) -> None:
        self._rank = rank
        self._block: int | None = None  # the number of its first batch
        self._time = self._next_seq = 0
        # Of the block's steps so far
        self._figures: dict[str, int] = {}
        self._rids: list[str] = []
        self._ends: dict[str, int] = {}

    def pack(self, record: Record) -> str:
        """One line, and before it a header if it begins a block."""
        if isinstance(record, Each) and record.rids != self._rids:
            return "".join(map(self.pack, record.lines()))
        block = self._block_begun_by(record)
        header = "" if block is None else self._header(block, record)
        if isinstance(record, Step):
            event, fields = "step", self._step(record)
        elif isinstance(record, Each):
            event, fields = "each", f" pool={record.pool} ids={_each_id(record)}{record.origin}"
        else:
            event, fields = record.event, record.fields
        seq = f" seq={record.seq}" if record.seq != self._next_seq or event in NUMBERED else ""
        delay = record.time - self._time
        self._time, self._next_seq = record.time, record.seq + record.events
        return f"{header}{delay} {event}{seq}{fields}\n"

    def _block_begun_by(self, record: Record) -> int | None:
        """Blocks begin at the same batches on every rank, and each can be read without those before it."""
        if self._block is None:
            return 0
        if isinstance(record, Line) and record.event == "checkpoint":
            return int(record.words["n"])
        number = batch_number(record)
        return number if number and number % BLOCK_BATCHES == 0 and number != self._block else None

    def _header(self, block: int, first: Record) -> str:
        self._block, self._time, self._next_seq = block, first.time, first.seq
        self._figures, self._rids, self._ends = {}, [], {}
        return f"{MAGIC}{VERSION} n={block} seq={first.seq} time={first.time} rank={self._rank}\n"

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
