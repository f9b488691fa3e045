"""Writes one rank's trace from a thread of its own, so that the scheduler never waits for a device or a disk."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

FLUSH_SECONDS = 0.05
ALIVE_SECONDS = 10.0
DEVICE_SECONDS = 600.0
MAX_BACKLOG = 500_000
# An entry is its time, a function that makes its lines, and that function's arguments.
Entry = tuple[float, Callable[..., Iterable[tuple[str, str]]], tuple[Any, ...]]
logger = logging.getLogger("kvforensics")


class Snapshot:
    """A tensor's values as they are now, readable later on another thread without a wait on this one."""

    __slots__ = ("copied", "held")

    def __init__(self, tensor: Any) -> None:
        self.copied = None
        if tensor.is_cpu:  # nothing to wait for, and a tensor on the other thread would fight for the GIL
            self.held = tensor.tolist()
        else:
            import torch

            self.held = tensor.to("cpu", non_blocking=True)
            self.copied = torch.get_device_module(tensor.device).Event()
            self.copied.record()

    def values(self) -> list[int]:
        if self.copied is not None:
            deadline = time.monotonic() + DEVICE_SECONDS
            while not self.copied.query():
                if time.monotonic() > deadline:
                    raise TimeoutError("the device does not answer")
                time.sleep(0.002)
            self.held, self.copied = self.held.tolist(), None
        return _flat(self.held)


def _flat(values: Any) -> list[int]:
    if not isinstance(values, list):
        return [values]
    return [value for row in values for value in _flat(row)] if values and isinstance(values[0], list) else values


def line(op: str, fields: str = "") -> Iterable[tuple[str, str]]:
    return ((op, fields),)


def report(message: str) -> None:
    logger.warning("kvforensics recorder: %s", message)


class Writer:
    def __init__(self, path: str, rank: str, max_bytes: int) -> None:
        self.queue: deque[Entry] = deque()
        self.stopped = False
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
        self._rank, self._room, self._seq = f" {rank}" if rank else "", max_bytes, 0
        self._second, self._clock, self._last = 0, "", time.time()
        self._lock = threading.Lock()
        threading.Thread(target=self._run, name="kvforensics-recorder", daemon=True).start()
        atexit.register(self.close, "exit")

    def put(self, entry: Entry) -> None:
        if len(self.queue) < MAX_BACKLOG:
            self.queue.append(entry)
        elif not self.stopped:
            self.stopped = True
            report("the trace stops here: the disk or the device cannot keep up")

    def close(self, why: str) -> None:
        if not self.stopped:
            self.queue.append((time.time(), line, ("end", f" why={why}")))
            self._drain()
            self.stopped = True

    def _run(self) -> None:
        while not self.stopped:
            time.sleep(FLUSH_SECONDS)
            if not self.queue and time.time() - self._last > ALIVE_SECONDS:
                self.queue.append((time.time(), line, ("alive",)))
            self._drain()
        self.queue.clear()

    def _drain(self) -> None:
        # At exit the lock may be held by a wait for a dead device.
        if not self._lock.acquire(timeout=2):
            return
        try:
            lines: list[str] = []
            while self.queue and not self.stopped:
                when, make, arguments = self.queue.popleft()
                if lines and any(isinstance(a, Snapshot) and a.copied and not a.copied.query() for a in arguments):
                    self._write(lines)  # a hung device must not hold back what is known
                lines += [self._format(when, op, fields) for op, fields in make(*arguments)]
                if len(lines) > 2000:
                    self._write(lines)
            self._write(lines)
        except Exception as error:
            self._stop(getattr(error, "strerror", None) or str(error) or type(error).__name__)
        finally:
            self._lock.release()

    def _format(self, when: float, op: str, fields: str) -> str:
        second = int(when)
        if second != self._second:
            self._second, self._clock = second, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(second))
        self._seq, self._last = self._seq + 1, when
        return f"[{self._clock}.{int((when - second) * 1000):03d}{self._rank}] #KVT {op} seq={self._seq}{fields}\n"

    def _write(self, lines: list[str]) -> None:
        data = "".join(lines).encode()
        lines.clear()
        self._room -= len(data)
        while data:
            data = data[os.write(self._file, data) :]
        if self._room < 0:
            raise OverflowError("the size cap was reached")

    def _stop(self, why: str) -> None:
        self.stopped = True
        report(f"the trace stops here: {why}")
        # After a short write the last line is torn. Closing it would make it look whole.
        with contextlib.suppress(OSError):
            if self._room < 0:
                os.write(self._file, self._format(time.time(), "end", f" why={why}").encode())
