"""The trace's writer."""

import itertools
import subprocess
import sys
import time

import pytest

import kvforensics
from kvforensics.recorder.callers import token
from kvforensics.recorder.writer import Entry, Writer, line

WRITING = """
import os, resource, signal, sys, time, zlib
from kvforensics.recorder.writer import Entry, Writer, line
{prepare}
writer = Writer(sys.argv[1], "TP0", 1 << 30)
writer.put(Entry(time.time(), line, ("begin", " version=1")))
for page in range(1, 2001):
    writer.put(Entry(time.time(), line, ("draw", f" pool=kv rid=a ids={{page}} at=x.py:1")))
while not (writer.stopped or b"ids=2000" in zlib.decompressobj(31).decompress(open(sys.argv[1], "rb").read())):
    time.sleep(0.01)
writer.stopped and writer._thread.join()
print("served on")
{ending}
"""


def record(tmp_path, prepare="", ending=""):
    script, path = WRITING.format(prepare=prepare, ending=ending), tmp_path / "TP0.kvt"
    result = subprocess.run([sys.executable, "-u", "-c", script, path], capture_output=True, text=True, timeout=120)
    assert result.stdout == "served on\n"
    return kvforensics.analyze(path).coverage, result.stderr


def test_a_clean_exit_closes_the_trace(tmp_path):
    coverage, _ = record(tmp_path)
    assert (coverage.operations, coverage.blind_spots) == (2000, ())


def test_a_killed_rank_keeps_what_was_queued_and_is_not_taken_for_whole(tmp_path):
    coverage, _ = record(tmp_path, ending="os.kill(os.getpid(), signal.SIGKILL)")
    assert coverage.operations == 2000 and "no closing line" in coverage.blind_spots[0]


def test_a_trace_that_cannot_be_trimmed_stops_at_its_limit_and_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("KVFORENSICS_PYTHON", "false")
    writer = Writer(str(tmp_path / "TP0.kvt"), "TP0", 1000)
    writer.put(Entry(time.time(), line, ("begin", " version=2")))
    for n in itertools.takewhile(lambda _: not writer.stopped, range(1, 20_000)):
        writer.put(Entry(time.time(), line, ("batch", f" n={n} mode=extend available=0 evictable=0 protected=0")))
        time.sleep(0.001)
    writer._thread.join(60)
    assert "the size cap was reached" in kvforensics.analyze(tmp_path).coverage.blind_spots[0]
    assert "the trace stops here" in caplog.text and [path.name for path in tmp_path.iterdir()] == ["TP0.kvt"]


def test_a_full_disk_is_written_into_the_log(tmp_path):
    coverage, log = record(tmp_path, prepare="resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))")
    assert "File too large" in log
    assert (coverage.malformed, "no closing line" in coverage.blind_spots[0]) == (0, True)


def test_closing_does_not_wait_for_a_disk_that_hangs(tmp_path):
    hang = "os.write = lambda *_: time.sleep(3600)\nwriter.close('exit')\nprint('closed', file=sys.stderr)"
    coverage, log = record(tmp_path, ending=hang)
    assert "closed" in log and "no closing line" in coverage.blind_spots[0]


def test_a_restart_with_the_same_name_keeps_both_traces(tmp_path):
    for _ in range(2):
        record(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["TP0-run2.kvt", "TP0.kvt"]
    analysis = kvforensics.analyze(tmp_path)
    assert (len(analysis.boots), analysis.coverage.operations, analysis.findings) == (2, 4000, ())


@pytest.mark.parametrize("rid", ["a b", "x\n[2026] #KVT free", "a:1,b", "", "ends.", "é"])
def test_a_clients_id_stays_one_word(rid):
    assert token(rid) and not set(token(rid)) & set(" \n:,=")
