"""Carries a tensor's values from the scheduler's thread to the writer's, with no wait on the first.

The writer's thread must never call a device's API: even a query breaks a graph that another thread is capturing. So a
device copies into host memory that is filled with a mark, and the writer watches the mark disappear.
"""

import ctypes
import time
from collections import deque
from typing import Any, NamedTuple

MAILBOX_CELLS = 1 << 22  # 32 MiB
EMPTY = -(2**63)  # no id
DEVICE_SECONDS = 600.0


class Snapshot:
    """A tensor's values as they are now."""

    __slots__ = ("held",)

    def __init__(self, tensor: Any) -> None:
        self.held: Any = None
        if tensor.is_cpu:  # nothing to wait for, and a tensor on the other thread would fight for the GIL
            self.held = tensor.tolist()
        else:
            MAILBOX.post(self, tensor)

    @property
    def has_arrived(self) -> bool:
        if self.held is None:
            MAILBOX.collect()
        return self.held is not None

    def values(self) -> list[int]:
        """For the writer's thread."""
        if self.held is None:
            MAILBOX.wait_for(self)
        return _flat(self.held)


def _flat(values: Any) -> list[int]:
    if not isinstance(values, list):
        return [values]
    return [value for row in values for value in _flat(row)] if values and isinstance(values[0], list) else values


class Parcel(NamedTuple):
    snapshot: Snapshot
    cells: slice
    end: int  # of all cells ever handed out


class Mailbox:
    """A ring of pinned memory. It is never freed, since that too would call the device."""

    def __init__(self, size: int = MAILBOX_CELLS) -> None:
        self._size = size
        self._tensor: Any = None
        self._array: Any = None  # the same memory, read without torch
        self._under_way: deque[Parcel] = deque()
        self._handed_out = 0
        self._collected = 0
        self._gives_up_at = float("inf")

    @property
    def is_in_use(self) -> bool:
        return self._tensor is not None

    def post(self, snapshot: Snapshot, tensor: Any) -> None:
        import torch  # the server has loaded it, but `record` itself has not

        device = torch.get_device_module(tensor.device)
        if hasattr(device, "is_current_stream_capturing") and device.is_current_stream_capturing():
            raise RuntimeError("a copy would become part of the graph")
        if self._tensor is None:
            with torch.inference_mode(False):
                self._tensor = torch.full((self._size,), EMPTY, dtype=torch.int64, device="cpu", pin_memory=True)
            self._array = (ctypes.c_int64 * self._size).from_address(self._tensor.data_ptr())
        cells = self._reserve(tensor.numel())
        self._tensor[cells].copy_(tensor.reshape(-1), non_blocking=True)
        self._under_way.append(Parcel(snapshot, cells, self._handed_out))

    def _reserve(self, count: int) -> slice:
        left_in_this_turn = self._size - self._handed_out % self._size
        start = self._handed_out + (left_in_this_turn if count > left_in_this_turn else 0)
        if start + count - self._collected > self._size:
            raise BufferError("the device or the disk cannot keep up")
        self._handed_out = start + count
        return slice(start % self._size, start % self._size + count)

    def collect(self) -> None:
        while self._under_way:
            snapshot, cells, end = self._under_way[0]
            values = self._array[cells]
            if EMPTY in values:
                return
            snapshot.held = values
            self._array[cells] = [EMPTY] * len(values)
            self._collected = end
            self._under_way.popleft()

    def wait_for(self, snapshot: Snapshot) -> None:
        deadline = time.monotonic() + DEVICE_SECONDS
        while not snapshot.has_arrived:
            if time.monotonic() > min(deadline, self._gives_up_at):
                self.give_up_in(0)
                raise TimeoutError("the device does not answer")
            time.sleep(0.002)

    def give_up_in(self, seconds: float) -> None:
        """From then on, nobody waits for the device."""
        self._gives_up_at = min(self._gives_up_at, time.monotonic() + seconds)


MAILBOX = Mailbox()
