"""Passes each new line of a trace through its ledger once, and says when an analysis would have something to report."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import suppress

from kvforensics.parsers.packed.records import MAGIC, Line, Record, Step
from kvforensics.parsers.packed.unpacker import Header, read_header, unpack
from kvforensics.replay.crash.hangs import MIN_ALARMS
from kvforensics.replay.model.boot import HEALTHY_LAG
from kvforensics.replay.model.ranks import axes

from ..folding.screening import Screener

COMPARED_BATCHES = 20_000  # by which ranks may be apart
MAX_BLOCK = 256 << 20  # characters; no trace has such a block


class Sentinel:
    """Of one trace."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.rank, self.server = "", ""
        self.time = 0  # of its latest line
        self.figures: dict[str, int] = {}  # of its latest batch
        self.pool_size = 0
        self.alive_lines = 0  # since its last other line
        self._screener = Screener(self.rank)
        self._header: Header | None = None
        self._block, self._taken = "", 0  # the open block's text, and how many of its records are done
        self._done_before = 0  # the number of the open block
        self._unfinished = b""

    @property
    def group(self) -> Hashable:
        return self.server, axes(self.rank).get("DP")

    @property
    def troubles(self) -> set[object]:
        """Their sorts."""
        return set(self._screener.screening.troubles)

    def begin_a_file(self) -> None:
        """A trim has replaced it by its own end."""
        self._header, self._block, self._unfinished = None, "", b""

    def add(self, data: bytes) -> list[tuple[int, int]]:
        """The number and the gist of each new batch."""
        whole, line_end, self._unfinished = (self._unfinished + data).rpartition(b"\n")
        first, *blocks = (whole + line_end).decode(errors="replace").replace("\r", "").split(MAGIC)
        gists = list(self._go_on(first))
        for header, _, text in (block.partition("\n") for block in blocks):
            self._header, self._block = None, ""
            with suppress(ValueError):
                self._header = read_header(MAGIC + header)
                gists += self._go_on(text)
        return gists

    def _go_on(self, text: str) -> Iterator[tuple[int, int]]:
        """Each line leans on those before it in its block, so the open block is unpacked anew."""
        if not (text and self._header and self._header.n >= self._done_before and len(self._block) < MAX_BLOCK):
            return
        if self._header.n > self._done_before:
            self._done_before, self._taken = self._header.n, 0
        self.rank, self._block = self._header.rank, self._block + text
        with suppress(KeyError, ValueError, OverflowError):  # damage, of which the analysis tells
            new = unpack(self._header, self._block, None)[self._taken :]
            self._taken += len(new)
            self._screener.take(self._header.n, new)
            yield from filter(None, map(self._note, new))

    def _note(self, record: Record) -> tuple[int, int] | None:
        event = record.event if isinstance(record, Line) else None
        self.time, self.alive_lines = record.time, self.alive_lines + 1 if event == "alive" else 0
        if isinstance(record, Step):
            self.figures = record.figures
            return record.figures["n"], hash((*record.rids, *record.starts, *record.figures.values()))
        words = record.words if isinstance(record, Line) and event in ("begin", "pool", "batch", "idle") else {}
        if event == "begin":
            self.server = words.get("server", "")
        elif event == "pool" and words["pool"] == "kv":
            self.pool_size = int(words["size"])
        elif event in ("batch", "idle"):
            self.figures = self.figures | {name: int(value) for name, value in words.items() if value.isdecimal()}
        return (int(words["n"]), hash(tuple(words.values()))) if event == "batch" else None


class Sentinels:
    """Of all traces. An analysis reads them whole, so each sort of trouble calls for one only."""

    def __init__(self) -> None:
        self.all: list[Sentinel] = []
        self._gists: OrderedDict[Hashable, int] = OrderedDict()
        self._splits: set[Hashable] = set()
        self._raised: set[Hashable] = set()

    def add(self, sentinel: Sentinel, data: bytes) -> None:
        for number, gist in sentinel.add(data):
            if self._gists.setdefault((sentinel.group, number), gist) != gist:
                self._splits.add((sentinel.group, sentinel.rank))
        while len(self._gists) > COMPARED_BATCHES:
            self._gists.popitem(last=False)

    def have_news(self) -> bool:
        troubles = {(each.path, sort) for each in self.all for sort in each.troubles}
        reasons: set[Hashable] = {*troubles, *self._splits, *self._silences()}
        is_new = not reasons <= self._raised
        self._raised |= reasons
        return is_new

    def _silences(self) -> Iterator[Hashable]:
        """A trace has stopped, while a peer has long written that it is alive."""
        for waiting in (each for each in self.all if each.alive_lines >= MIN_ALARMS):
            peers = (each for each in self.all if each.server == waiting.server)
            yield from ((each.path, each.time) for each in peers if waiting.time - each.time >= 1000 * HEALTHY_LAG)
