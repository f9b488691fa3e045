"""What a user meets on the first day: typos, ids that are not there, several boots, a terminal."""

import contextlib
import io

import pytest
from support import FIXTURES, LEAK, SPLIT, run

from kvforensics import cli


@pytest.mark.parametrize(("typed", "meant"), [("analyse", "analyze"), ("Report", "report"), ("event", "events")])
def test_a_mistyped_command_gets_a_suggestion(typed, meant):
    done = run(typed, LEAK)
    assert done.returncode == 2 and f"did you mean `kvforensics {meant}`?" in done.stderr


def test_a_log_that_is_named_like_a_command_is_read(tmp_path):
    (tmp_path / "analyse").write_bytes(LEAK.read_bytes())
    assert run("analyse", cwd=tmp_path).stdout.startswith("LEAK")


@pytest.mark.parametrize("command", ["history", "events"])
@pytest.mark.parametrize(
    ("log", "subject", "words"),
    [
        (LEAK, ("--rid", "664901l03e55"), "no event names request 664901l03e55; the nearest: 664901103e55, "),
        (LEAK, ("--slot", 900), "no event names Mamba slot 900; the nearest: 28, 29, 30."),
        (FIXTURES / "stock-server/1.0.1_pp2_healthy.log.gz", ("--slot", 3), "`kvforensics record` adds them"),
    ],
)
def test_an_id_that_is_not_there_gets_the_nearest(command, log, subject, words):
    done = run(command, log, *subject)
    assert done.returncode == 0 and words in done.stderr


def test_an_id_that_is_there_gets_no_hint():
    assert run("events", LEAK, "--slot", 16, "--kind", "flush").stderr == ""


def test_a_diff_names_the_boot_that_its_time_falls_in(tmp_path):
    path = tmp_path / "two.log"
    path.write_text(SPLIT.read_text() + SPLIT.read_text().replace("2026-09-04 ", "2026-09-05 "))
    for day, boot in (("04", 1), ("05", 2)):
        assert f"in boot {boot} of 2" in " ".join(run("diff", path, "--at", f"2026-09-{day} 21:26:54").stdout.split())


def test_events_at_a_terminal_fit_it(monkeypatch):
    monkeypatch.setenv("COLUMNS", "90")
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    with contextlib.redirect_stdout(terminal):
        cli.run(["events", str(LEAK)])
    heading, *lines = terminal.getvalue().splitlines()
    assert heading.split() == ["place", "time", "rank", "kind", "text"]
    assert len(lines) == len(run("events", LEAK).stdout.splitlines()) and max(map(len, lines)) == 90
    assert all(line.startswith("leak_on_every_rank.log:") for line in lines)


def test_boots_that_failed_alike_are_counted(tmp_path):
    crash = (FIXTURES / "stock/out_of_memory_in_a_prefill.log").read_text()
    days = [crash.replace("2026-09-04 ", f"2026-08-{day} ") for day in range(10, 22)]
    (tmp_path / "loop.log").write_text("".join(days) + LEAK.read_text())
    listed = " ".join(run(tmp_path / "loop.log").stdout.partition(" is shown")[0].split())
    assert listed.startswith("12 boots (1-12), 2026-08-10 21:00:00 to 2026-08-21 21:14:04: crash, out of device")
    assert listed.count("out of device memory") == 1 and "Boot 13: " in listed


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["boot.log.1", "history", "--slot", "16"], "`kvforensics history boot.log.1 --slot 16`"),
        (["--boot", "1", "diff", "boot.log.1"], "`kvforensics diff --boot 1 boot.log.1`"),
        (["history", "boot.log.1", "16"], "did you mean `--slot 16`?"),
        (["history", "boot.log.1", "664901103e55"], "did you mean `--rid 664901103e55`?"),
        (["diff", "boot.log.1", "21:18:57"], "did you mean `--at 21:18:57`?"),
        (["boot.log"], "did you mean boot.log.1?"),
        (["watch", "bot.log.1"], "did you mean boot.log.1?"),
        (["boot*"], "leave out the quotes"),
        (["compare", "a", "b", "c"], "into one folder"),
        (["report", "boot.log.1", "-o", "-"], "name a file"),
        (["shrink", "boot.log.1", "-o", "small.log", "--pytest", "-"], "name a file"),
        (["history", "boot.log.1", "--slot", "x"], "; see `kvforensics history --help`"),
        (["boot.log.1", "--slot", "1"], "; see `kvforensics analyze --help`"),
        (["diff", "boot.log.1", "--at", "332"], "line:332, step:332 or batch:332"),
        (["diff", "boot.log.1", "--at", "stp:3"], "cannot read 'stp:3' as a moment"),
        (["diff", "boot.log.1", "--at", "21:18:57+02:00"], "has a time zone"),
        (["diff", FIXTURES / "stock/pool_exhausted.log", "--at", "first"], "use `crash`"),
    ],
)
def test_a_slip_is_told_what_to_type_and_writes_nothing(arguments, hint, write, tmp_path):
    log = write(LEAK.read_text(), "boot.log.1")
    done = run(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [log]) and hint in done.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("help", "--help"), ("help diff", "diff --help"), ("version", "--version"), ("-V", "--version")],
)
def test_help_and_version_answer_to_their_usual_spellings(typed, meant):
    assert run(*typed.split()).stdout == run(*meant.split()).stdout != ""


def test_the_list_of_commands_cuts_no_sentence():
    assert "..." not in run("--help").stdout.partition("Commands:")[2]
