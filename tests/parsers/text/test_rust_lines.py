"""The Rust web server's lines, which are in UTC among Python's in the host's zone."""

from datetime import datetime, timedelta

import pytest
from support import prefill, run

import kvforensics

NOON = datetime(2026, 9, 4, 12)
ZONES = [0, 8, -7, 5.75, 14]
ANSWER = '127.0.0.1:4100 - "POST /generate HTTP/1.1" 200 OK'
UNHEALTHY = '127.0.0.1:4100 - "GET /health_generate HTTP/1.1" 503 Service Unavailable'
DRAIN = "Drain requested: health now answers 503; draining requests and shutting down in_flight=0"


def python(second, message, tags=" TP0"):
    return f"[{NOON + timedelta(seconds=second)}{tags}] {message}\n"


def rust(second, message, zone):
    stamp = (NOON + timedelta(seconds=second, hours=-zone)).isoformat()
    return (
        f"\x1b[2m{stamp}.392069Z\x1b[0m \x1b[32m INFO\x1b[0m \x1b[2msglang_server::api_server::log:\x1b[0m {message}\n"
    )


def served(zone, second=0):
    return python(second, prefill(6)) + rust(second, ANSWER, zone) + python(second + 1, prefill(7))


def failed_checks(zone, *seconds):
    return "".join(rust(second, UNHEALTHY, zone) for second in seconds)


@pytest.mark.parametrize("wrapper", ["", "sglang-1  | ", "2026-01-01T00:00:00.000000000Z "])
@pytest.mark.parametrize("zone", ZONES)
def test_a_hang_after_quiet_hours_has_its_local_time(zone, wrapper, analyze):
    text = python(0, prefill(6)) * 3 + served(zone) + failed_checks(zone, 7200, 7240, 7280)
    crash = analyze("".join(wrapper + line for line in text.splitlines(keepends=True))).crash
    assert (crash.cause, crash.time) == ("hang", NOON + timedelta(hours=2))


@pytest.mark.parametrize("zone", ZONES)
@pytest.mark.parametrize("shows_the_zone", [True, False])
def test_checks_that_fail_for_a_moment_are_no_hang(zone, shows_the_zone, analyze):
    start, other = served(zone) if shows_the_zone else python(0, prefill(6)), python(7205, "A word from the scheduler")
    analysis = analyze(start + failed_checks(zone, 7200) + other + failed_checks(zone, 7210, 7220))
    assert (analysis.crash, analysis.boots[0].ending) == (None, "unknown")


@pytest.mark.parametrize("later_zone", [1, 3])
def test_the_zone_follows_daylight_saving_time(later_zone, write):
    events = kvforensics.read_events(write(served(2) + served(later_zone, 4000) + rust(4300, DRAIN, later_zone)))
    assert events.filter(kind="shutdown")["time"].to_list() == [NOON + timedelta(seconds=4300)]


def test_a_rotated_file_takes_the_zone_of_the_one_before_it(write):
    crash = kvforensics.analyze([write(served(8), "a.log.1"), write(failed_checks(8, 20, 60, 100), "a.log")]).crash
    assert (crash.cause, crash.time) == ("hang", NOON + timedelta(seconds=20))


def test_lines_that_were_appended_from_another_stream_get_no_time(write):
    appended = rust(0, ANSWER, 8) + rust(7300, DRAIN, 8)
    events = kvforensics.read_events(write(python(0, prefill(6)) + python(7200, prefill(6)) + appended))
    assert events.filter(kind="shutdown")["time"].to_list() == [None]


def test_an_error_that_quotes_such_a_line_stays_an_error(analyze):
    error = f"ValueError: bad input {rust(2, 'hello', 8)}"
    traceback = python(2, "Scheduler hit an exception: Traceback (most recent call last):") + error
    assert analyze(served(8) + traceback).crash.exception == "ValueError"


def test_each_file_has_its_own_zone_or_none(write):
    texts = [served(8) + rust(5, DRAIN, 8), rust(4, "The server is fired up", 8) + rust(5, DRAIN, 8)]
    texts.append(served(-7) + rust(5, DRAIN, -7))
    events = kvforensics.read_events([write(text, f"{number}.log") for number, text in enumerate(texts)])
    times = dict(events.filter(kind="shutdown").select("file", "time").iter_rows())
    assert [times[file] for file in sorted(times)] == [NOON + timedelta(seconds=5), None, NOON + timedelta(seconds=5)]


@pytest.mark.parametrize(
    ("last", "ending"),
    [
        (rust(2, "The server is fired up and ready to roll!", 8), "alive"),
        (rust(2, "rejected request rid=a1 error=prompt cannot be empty", 8), "alive"),
        (rust(2, DRAIN, 8) + python(3, "Scheduler 41 terminated with 0", tags=""), "stopped"),
        (rust(2, "frontend thread died of a panic; health now answers 503", 8), "unknown"),
    ],
)
def test_its_last_line_tells_the_ending(last, ending, analyze):
    assert analyze(served(8) + last).boots[0].ending == ending


def test_its_fatal_error_is_the_crash(analyze):
    fatal = "Rust server hit a fatal error: a server thread exited on a panic"
    crash = analyze(served(8) + python(2, fatal) + python(2, "Received sigquit from a child process.", tags="")).crash
    assert (crash.cause, crash.error, crash.origin, crash.explanation) == ("exception", fatal, ("TP0",), "")


def test_a_pause_is_seen(analyze):
    pause = rust(2, '127.0.0.1:4100 - "POST /pause_generation HTTP/1.1" 200 OK', 8)
    assert analyze(served(8) + pause + failed_checks(8, 30, 70, 110)).crash is None


def test_an_unknown_line_is_not_quoted(write):
    shown = run(write(served(8) + rust(2, "tool call failed for Quuxworth of Marzipan", 8))).stdout
    assert "last words" in shown and "Quuxworth" not in shown
