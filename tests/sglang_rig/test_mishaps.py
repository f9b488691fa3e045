"""A stock server's log, with no recording, after something has befallen it."""

from importlib.metadata import version

import pytest
from mishaps import FAILING_CALLS, befall

import kvforensics


def test_calls_that_fail_are_no_crash(tmp_path):
    logs = befall(tmp_path, "calls fail")
    assert len(logs) == len(FAILING_CALLS) and logs[-1].read_text().count("Traceback") >= 3
    assert [kvforensics.analyze(log).crash for log in logs] == [None] * len(logs)
    stages = kvforensics.read_events(logs[0]).filter(kind="stage")["name"]
    assert {*stages} >= {"distributed_init", "load_weights", "memory_pool", "warmup"}, "this release has new wordings"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "details"),
    [
        ("a rank is killed", {"killed", None}),  # its peer may be quicker than its parent
        ("a starting rank is killed", {"killed", None}),
        ("a rank segfaults", {"native_crash"}),
        ("the detokenizer is killed", {"killed"}),
    ],
)
def test_a_signal_is_a_crash_that_blames_no_bystander(name, details, tmp_path):
    crash = kvforensics.analyze(befall(tmp_path, name)).crash
    assert crash.detail in details and crash.origin == () and "Only PP0" not in crash.explanation


@pytest.mark.slow
@pytest.mark.parametrize("name", ["the launcher is terminated", "ctrl-c"])
def test_a_stop_is_clean(name, tmp_path):
    analysis = kvforensics.analyze(befall(tmp_path, name))
    assert (analysis.verdict, analysis.boots[0].ending) == ("clean", "stopped")


@pytest.mark.slow
def test_health_checks_that_fail_in_a_pause_are_no_hang(tmp_path):
    paused, continued = (kvforensics.analyze(log).boots[0] for log in befall(tmp_path, "a pause"))
    assert (paused.ending, continued.ending) == ("unknown", "alive")


@pytest.mark.slow
@pytest.mark.skipif(version("sglang") != "1.0.1", reason="the Rust server is that of SGLang 1.0.1")
@pytest.mark.parametrize(
    ("name", "ending", "cause"),
    [
        ("a rank is suspended", "died", "hang"),
        ("the launcher is terminated", "stopped", None),
        ("ctrl-c", "stopped", None),
    ],
)
def test_the_rust_servers_lines_tell_its_ending(name, ending, cause, tmp_path):
    [boot] = kvforensics.analyze(befall(tmp_path, name, "rust")).boots
    assert (boot.ending, boot.crash and boot.crash.cause) == (ending, cause)
    assert (boot.end - boot.start).total_seconds() < 600
