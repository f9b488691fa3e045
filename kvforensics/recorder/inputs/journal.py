"""The file of one rank's inputs. The scheduler's thread fills `queue`, and the writer's empties it."""

import json
import os
import zlib
from collections import defaultdict, deque
from pathlib import Path

from kvforensics.parsers.packed.records import GZIP

from ..folder import create_in_use
from .messages import Record
from .sharing import WIDTH, Prefixes

# Tokens are remembered for longer than SGLang's tree can hold them.
TIMES_THE_POOLS = 4
MIN_BYTES, MAX_BYTES = 16 << 20, 512 << 20


class Journal:
    def __init__(self, wanted: Path, header: Record, pool_tokens: int) -> None:
        self.queue: deque[Record] = deque([header])
        self.accepted: deque[tuple[str, int]] = deque()  # a request, and how many tokens a step gave it
        self._descriptor = create_in_use(wanted).descriptor
        self._deflate = zlib.compressobj(wbits=GZIP)
        self._prefixes = Prefixes(min(max(TIMES_THE_POOLS * pool_tokens * WIDTH, MIN_BYTES), MAX_BYTES))

    def write(self, is_last: bool) -> None:
        """The file can be read up to each write."""
        steps = len(self.accepted)  # counted first, so that their requests are written before them
        records = [self._without_tokens(self.queue.popleft()) for _ in range(len(self.queue))]
        records += self._accepted_lengths(steps)
        if records or is_last:
            text = "".join(map(_as_a_line, records))
            data = self._deflate.compress(text.encode())
            data += self._deflate.flush(zlib.Z_FINISH if is_last else zlib.Z_SYNC_FLUSH)
            while data:
                data = data[os.write(self._descriptor, data) :]
        if is_last:
            os.close(self._descriptor)

    def _without_tokens(self, record: Record) -> Record:
        if "tokens" in record:
            tokens = record.pop("tokens")
            like, shared = self._prefixes.add(tokens)
            record |= {"length": len(tokens) // WIDTH, "like": like, "shared": shared}
        return record

    def _accepted_lengths(self, steps: int) -> list[Record]:
        lengths = defaultdict(list)
        for _ in range(steps):
            rid, length = self.accepted.popleft()
            lengths[rid].append(length)
        return [{"type": "accepted", "rid": rid, "lengths": own} for rid, own in lengths.items()]


def _as_a_line(record: Record) -> str:
    stated = {key: value for key, value in record.items() if value is not None and value is not False}
    return json.dumps(stated, separators=(",", ":")) + "\n"
