"""A batch while the scheduler prepares it. One call draws for all its requests, whose shares are known only after."""

import time
from typing import Any

from . import lines
from .holders import STATE_FIELDS, field_of
from .snapshots import Snapshot
from .writer import Entry


class Batch:
    def __init__(self, batch: Any, decoding: bool, counters: lines.Counters) -> None:
        self.entries: list[Entry] = []  # what it does, held back until its own line is written
        self.shares: lines.Shares = []
        self._batch, self._decoding, self._counters = batch, decoding, counters
        self._began = time.time()
        self._slot_holders: list[tuple[str, Snapshot]] | None = None
        lengths = getattr(batch, "seq_lens_cpu", None) if decoding else None
        self._starts = None if lengths is None else Snapshot(lengths)
        speculation = getattr(batch, "spec_algorithm", None)
        self._speculates = decoding and speculation is not None and not speculation.is_none()
        self._allocated = self._allocated_lengths() if self._speculates else []
        # Each request goes one token further.
        self.is_a_step = self._starts is not None and not self._speculates and len(batch.reqs) > 0

    def slot_holders(self) -> list[tuple[str, Snapshot]]:
        """A list that `complete` fills."""
        if self._slot_holders is None:
            self._slot_holders = []
        return self._slot_holders

    def _allocated_lengths(self) -> list[int]:
        return [field_of(req, "kv_allocated_len") or 0 for req in self._batch.reqs]

    def complete(self, number: int) -> Entry:
        """Fills the lists that the draws were given, and returns the batch's own line."""
        reqs = self._batch.reqs
        rids = [req.rid for req in reqs]
        widths = [1] * len(reqs) if self._decoding else list(self._batch.extend_lens or ())
        drawn = widths
        if self._speculates:  # each request tops up its room for drafts
            drawn = [after - before for before, after in zip(self._allocated, self._allocated_lengths(), strict=True)]
        self.shares += zip(rids, drawn, strict=False)
        if self._slot_holders is not None:
            held = ((req.rid, field_of(req, name)) for req in reqs for name in STATE_FIELDS)
            self._slot_holders += [(rid, Snapshot(slots)) for rid, slots in held if slots is not None]
        if self.is_a_step:
            return Entry(self._began, lines.step, (number, self._counters, rids, self._starts))
        mode = "decode" if self._decoding else "extend"
        starts = self._starts or list(self._batch.prefix_lens or ())
        if self._speculates or (self._decoding and self._starts is None):
            starts = self._allocated or self._allocated_lengths()
        return Entry(self._began, lines.batch, (number, mode, self._counters, rids, starts, widths))
