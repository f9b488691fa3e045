"""What the terminal and Markdown show, and what no output may."""

import csv

import pytest
from support import BOOT, FIXTURES, LEAK, LOST, SPLIT, extent, log, prefill, raises, run, spawn

import kvforensics
from kvforensics.render.screen import Screen


@pytest.mark.parametrize(("rank", "follows"), [("DP0 TP0", True), ("DP1 TP0", False)])
def test_a_crash_is_called_a_consequence_only_of_what_it_reports(rank, follows, write):
    failed = "DP0 TP0 | #969 voided-request release failed for aabb: x"
    screen = run(write(log(failed, *raises(f"{rank} +500", f"ValueError: {LOST}")))).stdout
    assert screen.startswith("FAILED RELEASE") and ("is a consequence" in screen) == follows


def test_markdown_cites_its_lines_in_a_block():
    result = run("--format", "markdown", SPLIT)
    assert (result.returncode, result.stdout.startswith("### DIVERGENCE (proven)")) == (1, True)
    assert "#969 EXTENT n=95" in result.stdout.split("```")[1]


def test_32_ranks_fit_the_first_screen(write):
    ranks = [f"TP{i}" for i in range(32)]
    text = log(f"{','.join(ranks[:-1])} | {extent(1, ('a', 0, 8))}", f"TP31 | {extent(1, ('a', 0, 9))}")
    screen = run(write(text)).stdout
    assert "TP0-TP30 against TP31" in screen and screen.count("\n") < 24
    assert kvforensics.diff(write(text)).columns == (tuple(ranks[:-1]), ("TP31",))


HOSTILE = "=cmd|[bold]\x9b2J\u202e</script>```"

SECRETS = log(
    " | server_args=ServerArgs(api_key='sk-SECRET', admin_api_key='sk-SECRET', page_size=1)",
    f"TP0 | alloc {HOSTILE} 7",
    f"TP0 | Receive: rid={HOSTILE} text='SECRET prompt' input_ids=[31337, 31337] --api-key sk-SECRET",
    "TP0,TP1 | Found rank divergence for 1 events(s)! local hash: 1, events = ['token_ids=array(\\'q\\', [31337])']",
    *raises("TP0", "ValueError: pool memory leak detected! [mamba] total=8, available=7, evictable=0, protected=0, "
            "leaked_mamba_pages={7}, api_key: SECRET"),
)  # fmt: skip


@pytest.mark.parametrize(
    "arguments",
    [["analyze"], ["analyze", "--json"], ["analyze", "--format", "markdown"], ["events"], ["diff"], ["replay"],
     ["history", "--slot", "7"], ["events", "-o", "out.csv"], ["events", "-o", "out.jsonl"],
     ["events", "--sql", "select text from events"], ["report", "-o", "out.html"], ["shrink", "-o", "out.log"]],
    ids=" ".join,
)  # fmt: skip
def test_secrets_stay_out_and_text_stays_text(arguments, write, tmp_path):
    result = run(arguments[0], write(SECRETS), *arguments[1:], cwd=tmp_path)
    assert result.returncode in (0, 1)
    written = "".join(path.read_text() for path in tmp_path.glob("out.*"))
    assert not any(secret in result.stdout + written for secret in ("SECRET", "31337"))
    assert not any(control in result.stdout for control in "\x1b\x9b\u202e")
    assert result.stdout or written


def test_csv_cells_cannot_become_formulas(write, tmp_path):
    run("events", write(SECRETS), "-o", tmp_path / "out.csv")
    cells = [cell for row in csv.reader((tmp_path / "out.csv").read_text().split("\n")) for cell in row]
    assert any(cell.startswith("'=cmd") for cell in cells) and not any(cell.startswith("=") for cell in cells)


def boots(*errors):
    """A boot a day, each ending in that error, or in none."""
    start = [" +86400 | server_args=ServerArgs(tp_size=1)", f"TP0 | {BOOT}", f"TP0 | {prefill(5)}"]
    return log(*(line for error in errors for line in (*start, *(raises("TP0 +1", error) if error else ()))))


def flat(done):
    return " ".join(done.stdout.split())


def test_an_old_failure_does_not_pass_for_the_latest(write):
    screen = flat(run(write(boots(*(f"Kind{letter}Error: x" for letter in "ABCDEFGHIJ"), None))))
    assert "Boot 11: " in screen and "is not the latest; `--boot last` shows boot 11." in screen
    assert "not the latest" not in flat(run(write(boots(None, "KeyError: 1"))))


def test_boots_that_are_counted_together_are_named(write):
    screen = flat(run(write(boots("KeyError: 1", None, "KeyError: 1", None, "KeyError: 1"))))
    assert "3 boots (1, 3, 5)" in screen and "2 boots (2, 4)" in screen


def test_a_boot_that_ends_on_a_later_day_says_which(write):
    text = boots(None) + log(*raises("TP0 +300000", "KeyError: 1"), " +9 | server_args=ServerArgs(tp_size=1)")
    assert "2026-09-05 21:00:00 to 2026-09-08 08:20:00" in flat(run(write(text)))


@pytest.mark.parametrize("words", range(1, 18))
def test_a_command_in_a_sentence_stays_on_one_line(words):
    screen = Screen()
    screen.say("word " * words + "then `kvforensics record -o run` would show it")
    assert any("`kvforensics record -o run`" in line for line in screen.lines)


def test_withheld_is_explained_where_it_shows(write):
    assert "[withheld] hides" in run(write(log(*raises("TP0", "ValueError: bad api_key: SECRET")))).stdout
    assert "[withheld] hides" not in run(LEAK).stdout


def test_a_replay_of_nothing_says_what_would_give_it_something():
    screen = flat(run("replay", FIXTURES / "stock/pool_exhausted.log", "--device", "cpu"))
    assert screen.endswith("`kvforensics record` adds them.") and "Peak memory" not in screen


def test_watch_ends_with_the_reason_for_a_verdict_that_has_no_finding(write):
    text = log(f"TP0 | {BOOT}")
    assert spawn("watch", "-", stdin=text.encode()).stdout.splitlines() == run(write(text)).stdout.splitlines()[:1]


def test_every_output_says_which_boot_it_is_of(write, tmp_path):
    path = write(boots(None, "KeyError: 1", None))
    shown = run("report", path, "-o", tmp_path / "page.html"), run("replay", path, "--device", "cpu")
    assert all("(boot 2 of 3)" in flat(done) for done in (*shown, spawn("watch", "-", stdin=path.read_bytes())))
    assert "**Crash of boot 2:**" in run(path, "--format", "markdown").stdout
