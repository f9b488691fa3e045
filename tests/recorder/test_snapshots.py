"""Values on their way from a device. A stand-in plays the device, and copies only when it is told to."""

import gzip
import threading
import time
from types import SimpleNamespace

import pytest
import torch

from kvforensics.recorder import lines, snapshots
from kvforensics.recorder.snapshots import Mailbox, Snapshot
from kvforensics.recorder.writer import Entry, Writer, line


class Device:
    def __init__(self):
        self.copies, self.threads, self.is_capturing = [], set(), False

    def is_current_stream_capturing(self):
        self.threads.add(threading.current_thread())
        return self.is_capturing

    def tensor(self, *values):
        def reshape(_):
            return torch.tensor(values, dtype=torch.int32)

        return SimpleNamespace(is_cpu=False, device="cuda", numel=lambda: len(values), reshape=reshape)

    def catch_up(self):
        while self.copies:
            target, source = self.copies.pop(0)
            target[:] = source


@pytest.fixture
def device(monkeypatch):
    device, full = Device(), torch.full

    def start_a_copy(target, source, non_blocking):
        assert non_blocking
        device.threads.add(threading.current_thread())
        device.copies.append((target, source))

    monkeypatch.setattr(snapshots, "MAILBOX", Mailbox(size=8))
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(torch, "full", lambda *arguments, pin_memory, **named: full(*arguments, **named))
    monkeypatch.setattr(torch.Tensor, "copy_", start_a_copy)
    return device


def test_values_are_read_once_they_have_arrived_also_where_the_ring_turns(device):
    for first in range(0, 30, 3):
        snapshot = Snapshot(device.tensor(first, first + 1, first + 2))
        assert not snapshot.has_arrived
        device.catch_up()
        assert snapshot.values() == [first, first + 1, first + 2]


def test_a_full_ring_overwrites_nothing(device):
    first = Snapshot(device.tensor(1, 2, 3, 4, 5))
    with pytest.raises(BufferError):
        Snapshot(device.tensor(6, 7, 8, 9))
    device.catch_up()
    assert first.values() == [1, 2, 3, 4, 5]


def test_nothing_is_copied_into_a_graph(device):
    device.is_capturing = True
    with pytest.raises(RuntimeError, match="graph"):
        Snapshot(device.tensor(1))
    assert device.copies == []


def test_after_a_device_fault_the_rest_is_written_and_the_writer_never_calls_the_device(device, tmp_path):
    def draw(page):
        return Entry(time.time(), lines.drawn, ("kv", Snapshot(device.tensor(page)), [("a", 1)], 1, lines.Caller(None)))

    writer = Writer(str(tmp_path / "TP0.kvt"), "TP0", 1 << 20)
    writer.put(draw(1))
    device.catch_up()
    for entry in (draw(2), draw(3), Entry(time.time(), line, ("finish", " rid=a"))):
        writer.put(entry)
    writer.close("exit")
    written = gzip.decompress((tmp_path / "TP0.kvt").read_bytes()).decode()
    assert [row.split()[1] for row in written.splitlines()[1:]] == ["draw", "gap", "finish", "end"]
    assert "the device does not answer" in written and device.threads == {threading.current_thread()}
