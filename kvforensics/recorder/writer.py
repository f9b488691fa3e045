"""Writes one rank's trace from a thread of its own, so that the scheduler never waits for a device or a disk."""

import atexit
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from kvforensics.parsers.packed.packer import Packer
from kvforensics.parsers.packed.records import Each, Line, Record

from . import snapshots
from .callers import Stack, spell_stack
from .snapshots import Snapshot
from .tracefile import TraceFile

FLUSH_SECONDS = 0.05
ALIVE_SECONDS = 10.0
CLOSE_SECONDS = 3.0
LAST_DEVICE_SECONDS = 1.0  # of those; after a fault a device never answers
MAX_BACKLOG = 500_000
MAX_UNWRITTEN = 2000
MAX_STACKS = 20_000  # a server has some hundreds
UNSTAMPED = (0, 0)  # in place of a record's time and `seq`
logger = logging.getLogger("kvforensics")


class Draft(NamedTuple):
    """A record that still lacks its time, its `seq` and the number of its stack."""

    record: Record
    stack: Stack = ()


class Entry(NamedTuple):
    """Something that happened. Its lines are made later, on the writer's thread."""

    time: float
    make_lines: Callable[..., Iterable[Draft]]
    arguments: tuple[Any, ...]

    @property
    def waits_for_the_device(self) -> bool:
        return any(isinstance(argument, Snapshot) and not argument.has_arrived for argument in self.arguments)


def line(event: str, fields: str = "") -> list[Draft]:
    return [Draft(Line(*UNSTAMPED, event, fields))]


def report(message: str) -> None:
    logger.warning("kvforensics recorder: %s", message)


class Writer:
    def __init__(self, path: str, rank: str, max_bytes: int) -> None:
        self.queue: deque[Entry] = deque()
        self.stopped = False
        self._file = TraceFile(Path(path), max_bytes)
        self._packer = Packer(rank)
        self._seq = 1
        self._utc_offset = 0
        self._last_written = time.time()
        self._gaps: set[str] = set()
        self._stacks: dict[Stack, int] = {}
        self._closes_for: str | None = None
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kvforensics-recorder", daemon=True)
        self._thread.start()
        atexit.register(self.close, "exit")

    def put(self, entry: Entry) -> None:
        if len(self.queue) < MAX_BACKLOG:
            self.queue.append(entry)
        elif not self.stopped:
            self.stopped = True
            report("the trace stops here: the disk or the device cannot keep up")

    def hurry(self) -> None:
        """Write what is queued now, and not at the next tick."""
        self._wake.set()

    def close(self, why: str) -> None:
        """Returns within seconds, whatever the disk and the device do."""
        if self.stopped or self._closes_for:
            return
        self._closes_for = why
        snapshots.MAILBOX.give_up_in(LAST_DEVICE_SECONDS)
        self.hurry()
        self._thread.join(CLOSE_SECONDS)
        self.stopped = True

    def _run(self) -> None:
        try:
            while not self.stopped:
                self._wake.wait(FLUSH_SECONDS)
                self._wake.clear()
                closes_for = self._closes_for  # all that was queued before it is written next
                if not self.queue and time.time() - self._last_written > ALIVE_SECONDS:
                    self.queue.append(Entry(time.time(), line, ("alive",)))
                self._drain()
                if closes_for:
                    self._end(closes_for)
                    self._file.close()  # a trace that stopped early stays locked: it is still its server's
        except Exception as error:
            self._stop(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        self.queue.clear()
        with contextlib.suppress(OSError):
            self._file.give_up_trimming()

    def _drain(self) -> None:
        self._utc_offset = time.localtime().tm_gmtoff
        lines: list[str] = []
        while self.queue and not self.stopped:
            entry = self.queue.popleft()
            if lines and entry.waits_for_the_device:
                self._write(lines)  # a hung device must not hold back what is known
            lines += [self._pack(entry.time, draft) for draft in self._lines_of(entry)]
            if len(lines) > MAX_UNWRITTEN:
                self._write(lines)
        self._write(lines)

    def _lines_of(self, entry: Entry) -> list[Draft]:
        """An entry that cannot be read leaves a gap, and those after it are still written."""
        try:
            return list(entry.make_lines(*entry.arguments))
        except Exception as error:
            cause = "the device does not answer" if isinstance(error, TimeoutError) else type(error).__name__
            why = f"some calls are left out: {cause}"
        if why in self._gaps:
            return []
        self._gaps.add(why)
        report(why)
        return line("gap", f" why={why}")

    def _pack(self, when: float, draft: Draft) -> str:
        """A stack is written once, before the first line that names it."""
        record, stack = draft
        number, definition = self._stacks.get(stack), ""
        if number is None and stack and len(self._stacks) < MAX_STACKS:
            number = self._stacks[stack] = len(self._stacks) + 1
            definition = self._pack(when, *line("stack", f" stack={number} frames={spell_stack(stack)}"))
        if number and isinstance(record, Line):
            record = record._replace(fields=f"{record.fields} stack={number}")
        elif number and isinstance(record, Each):
            record = record._replace(origin=f"{record.origin} stack={number}")
        record = record._replace(time=int((when + self._utc_offset) * 1000), seq=self._seq)
        self._seq += record.events
        self._last_written = when
        return definition + self._packer.pack(record)

    def _write(self, lines: list[str]) -> None:
        self._file.write("".join(lines))
        lines.clear()
        if self._file.is_full:
            raise OverflowError("the size cap was reached, and the trace's start could not be dropped")

    def _end(self, why: str) -> None:
        self._file.write_last(self._pack(time.time(), *line("end", f" why={why}")))
        self.stopped = True

    def _stop(self, why: str) -> None:
        self.stopped = True
        report(f"the trace stops here: {why}")
        if self._file.is_full:  # after a failed write the last line is torn, and an end would make it look whole
            with contextlib.suppress(OSError):
                self._end(why)
