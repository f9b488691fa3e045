"""Small files are read many at a time, and none may bear on another."""

import polars as pl
import pytest
from support import BOOT, FIXTURES, log, prefill, raises, trace

import kvforensics
from kvforensics.parsers.extract import Extractor

SERVES = log(f"TP0 | {BOOT}", f"TP0 | {prefill(8)}")
CHATTER = log(*(f"TP0 +1 | probe number {number}" for number in range(300)))
ALLOCS = log(*(f"PP0 | alloc {rid} {slot}" for slot, rid in enumerate("abcdefghijklm", 1)))
# The end of the first would change the start of the second, if they were one file.
NEIGHBOURS = {
    "a message that breaks off": (SERVES + "ValueError: leak detected! [full] total=9,\n", "available=8\n" + SERVES),
    "an error's further lines": (log(*raises("TP0", "RuntimeError: no")), "not enough memory\n" + CHATTER + SERVES),
    "a traceback that lacks its error": (log(*raises("TP0")), "RuntimeError: CUDA out of memory\n" + SERVES),
    "a line that is torn": (SERVES + SERVES.replace("\n", " ", 1), "the rest\n" + SERVES),
    "no line end": (SERVES + SERVES[-40:-8], SERVES[:-3]),
    "the same lines": (SERVES, SERVES),
    "the same chatter": (SERVES + CHATTER, SERVES + CHATTER),
    "no date": (SERVES, SERVES.replace("2026-09-04 ", "")),
    "a shell's notice": (SERVES + "loadingKilled\n" + SERVES, SERVES + "loadingKilled\n"),
    "sorted lines": (ALLOCS, "".join(reversed(ALLOCS.splitlines(keepends=True)))),
    "lines that came twice": (ALLOCS + ALLOCS, ALLOCS),
    "another program": ("make: nothing to be done\n" + SERVES[:22].replace(" TP", "] x") + "\n" + SERVES, SERVES),
}


def rows_of(events, file):
    """Boots and ranks are named with an eye on the other files."""
    return events.filter(pl.col("file") == str(file)).drop("boot", "rank").to_dicts()


def assert_read_as_if_alone(folder):
    together = kvforensics.read_events(folder)
    for file in folder.iterdir():
        assert rows_of(together, file) == rows_of(kvforensics.read_events(file), file)


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_file_does_not_bear_on_the_next(name, tmp_path):
    for file, text in zip(("a.log", "b.log"), NEIGHBOURS[name], strict=True):
        (tmp_path / file).write_text(text)
    assert_read_as_if_alone(tmp_path)


def test_each_stock_fixture_reads_as_it_does_alone():
    assert_read_as_if_alone(FIXTURES / "stock")


def test_a_hundred_files_are_extracted_at_once(tmp_path, monkeypatch):
    for day in range(100):
        (tmp_path / f"pod{day}x.log").write_text(SERVES.replace("2026", str(2026 + day)))
    extract, calls = Extractor.extract, []
    monkeypatch.setattr(Extractor, "extract", lambda *given: calls.append(1) or extract(*given))
    assert (kvforensics.read_events(tmp_path)["boot"].max(), len(calls)) == (100, 1)


def test_a_file_with_an_error_is_the_only_one_to_be_skipped(tmp_path):
    (tmp_path / "a.log").write_text(SERVES)
    (tmp_path / "b.log").write_text(log(f"TP0 | {BOOT}", "TP0 | alloc a 99999999999"))
    analysis = kvforensics.analyze(tmp_path)
    assert [boot.files for boot in analysis.boots] == [(str(tmp_path / "a.log"),)]
    assert any("b.log: line 2: the slot id" in spot for spot in analysis.coverage.blind_spots)


def test_a_cut_trace_does_not_change_what_is_kept_of_another(tmp_path):
    whole = trace("TP0", f"free rid=a ids={','.join(map(str, range(1, 200)))} at=a.py:1")
    (tmp_path / "a.kvt").write_text(whole)
    (tmp_path / "b.kvt").write_text(whole.replace("TP0", "TP1")[:-20])
    assert_read_as_if_alone(tmp_path)


def test_a_users_field_may_be_named_log(write):
    formats = write('[[format]]\nkind = "mine"\nmarker = "#MINE"\nfields = { log = "str" }\n', "formats.toml")
    events = kvforensics.read_events(write(SERVES + log("TP0 | #MINE log=abc")), formats)
    assert events.filter(kind="mine")["log"].to_list() == ["abc"]
