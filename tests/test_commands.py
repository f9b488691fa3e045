"""The commands as users run them."""

import contextlib
import csv
import json
import os
import pty
import signal
import subprocess
import sys
import time

import polars as pl
import pytest
from support import BOOT, FIXTURES, LEAK, SPLIT, extent, gist, log, raises, run

import kvforensics

HEALTHY = FIXTURES / "stations/healthy_void.log"
COMMAND = [sys.executable, "-m", "kvforensics"]


@pytest.mark.parametrize(
    ("arguments", "code", "start"),
    [
        ([HEALTHY], 0, "CLEAN"),
        (["analyze", LEAK], 1, "LEAK (proven)  mamba slot 16 on TP0 TP1 TP2, last drawn by request 664901103e55\n"),
        ([FIXTURES / "stock/pool_exhausted.log"], 1, "CRASH"),
        (["diff", SPLIT, "--at", "21:26:54"], 0, "AGREE"),
        (["diff", SPLIT, "--at", "first"], 1, "DIFFERENT"),
        (["history", LEAK, "--slot", "16"], 0, "15 lines of slot 16"),
        (["history", FIXTURES / "traces/kv_leak", "--slot", "350"], 0, "5 lines of slot 350"),
        (["replay", LEAK], 1, "LEAK"),
        (["events", LEAK, "--count"], 0, "kind"),
        (["--version"], 0, "kvforensics 0."),
    ],
)
def test_exit_codes_and_a_screen_of_80_columns(arguments, code, start):
    result = run(*arguments)
    assert (result.returncode, result.stderr) == (code, "")
    assert result.stdout.startswith(start) and "\x1b" not in result.stdout
    assert max(len(line) for line in result.stdout.splitlines() if " kvforensics " not in line) <= 80


def test_the_usual_call_loads_no_parser_and_no_torch():
    imported = run(LEAK, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert {"polars", "typer", "rich", "torch"}.intersection(imported) == {"polars"}


def test_markdown_cites_its_lines_in_a_block():
    result = run("--format", "markdown", SPLIT)
    assert (result.returncode, result.stdout.startswith("### DIVERGENCE (proven)")) == (1, True)
    assert "#969 EXTENT n=95" in result.stdout.split("```")[1]


def test_a_log_with_nothing_to_check_is_inconclusive(write):
    assert run(write(log(f"TP0 | {BOOT}"))).returncode == 3


def test_32_ranks_fit_the_first_screen(write):
    ranks = [f"TP{i}" for i in range(32)]
    text = log(f"{','.join(ranks[:-1])} | {extent(1, ('a', 0, 8))}", f"TP31 | {extent(1, ('a', 0, 9))}")
    screen = run(write(text)).stdout
    assert "TP0-TP30 against TP31" in screen and screen.count("\n") < 24
    assert kvforensics.diff(write(text)).columns == (tuple(ranks[:-1]), ("TP31",))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.log"], "cannot read missing.log: No such file"),
        ([os.devnull], "is empty"),
        ([__file__.replace("test_commands", "conftest")], "is not an SGLang log"),
        ([LEAK, "--boot", "2"], "there is no boot 2"),
        (["analyze", LEAK, "--nonsense"], "--nonsense"),
        (["diff", LEAK, "--at", "03:00:00"], "runs from 2026-09-04 21:17:02 to 2026-09-04 21:20:10"),
        (["diff", LEAK, "--at", "teatime"], "line:N"),
        (["diff", HEALTHY, "--at", "first"], "there is no finding"),
        (["history", LEAK], "--slot or --rid"),
        (["events", LEAK, "--sql", "select nothing from events"], "--sql"),
        (["events", LEAK, "--rank", "PP9"], "no rank PP9"),
        (["events", LEAK, "-o", "table.xls"], ".parquet"),
        (["replay", LEAK, "--allocator", "buddy"], "unknown allocator"),
        (["replay", LEAK, "--engine", "sglang", "--sglang-package", "absent"], "cannot import absent"),
        (["record", "-o", "unused", "--", "no-such-server"], "no such command"),
    ],
)
def test_an_error_is_one_line_that_names_the_cause(arguments, message):
    result = run(*arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


@pytest.mark.parametrize(
    "when", ["21:26:54", "2026-09-04 21:26:54", "2026-09-04T21:26:54Z", "[2026-09-04 21:26:54 PP1]", "[21:26:54"]
)
def test_a_time_as_people_type_it(when):
    result = kvforensics.diff(SPLIT, when)
    assert [difference.lag for difference in result.differences] == [True]
    assert all(str(view.time) <= "2026-09-04 21:26:54" for view in result.ranks)


def test_a_split_is_lag_until_a_second_rank_reaches_it():
    codes = [kvforensics.diff(SPLIT, when).exit_code for when in ("step:94", "line:1132", "line:1138", "step:95")]
    assert codes == [0, 0, 1, 1]


def test_other_slot_ids_are_no_difference():
    result = kvforensics.diff(FIXTURES / "stations/healthy_with_other_slot_ids.log.gz")
    assert (result.differences, len(result.columns) > 1) == ((), True)


def test_unparsed_lines_show_only_where_the_file_can_be_read_again():
    assert "W50" in kvforensics.history(LEAK, rid="664901103e55" + "0" * 20).events[-1].text
    assert "mentioned" in [cited.role for cited in kvforensics.analyze(LEAK).findings[0].evidence]
    assert "W50" not in run("history", "-", "--rid", "66490110", stdin=LEAK.read_bytes()).stdout


def events(*options):
    return json.loads(run("events", LEAK, "--json", *options).stdout)


def test_event_filters_and_queries():
    assert [e["line"] for e in events("--rid", "6649", "--rank", "TP1")] == [333]
    assert {
        e["name"] for e in events("--kind", "free", "--slot", "14", "--since", "21:18:50", "--until", "step:40")
    } == {"free"}
    assert events("--sql", "select count(*) as n from events where kind = 'extent'") == [{"n": 183}]
    counts = {row["kind"]: row["TP2"] for row in events("--count")}
    assert (counts["extent"], counts["admit"]) == (61, 0)


def test_outputs_are_whole_and_never_overwrite(tmp_path, write):
    table, copy = tmp_path / "events.parquet", write(LEAK.read_text(), "log.csv")
    assert run("events", LEAK, "-o", table).returncode == 0
    assert pl.read_parquet(table).equals(kvforensics.read_events(LEAK))
    assert kvforensics.analyze(table) == kvforensics.analyze(LEAK)
    assert "--force" in run("events", SPLIT, "-o", table).stderr
    assert run("events", SPLIT, "-o", table, "--force", "--sql", "nonsense").returncode == 2
    assert gist(kvforensics.analyze(table)) == gist(kvforensics.analyze(LEAK))
    assert "is an input" in run("events", copy, "-o", copy, "--force").stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["events.parquet", "log.csv"]


def test_a_filtered_table_invents_no_fault(tmp_path):
    source = FIXTURES / "stations-server/healthy_tp2.log.gz"
    run("events", source, "--kind", "alloc", "--kind", "extent", "-o", tmp_path / "some.parquet")
    assert kvforensics.analyze(tmp_path / "some.parquet").findings == ()


HOSTILE = "=cmd|[bold]\x9b2J\u202e</script>```"
SECRETS = log(
    " | server_args=ServerArgs(api_key='sk-SECRET', admin_api_key='sk-SECRET', page_size=1)",
    f"TP0 | alloc {HOSTILE} 7",
    f"TP0 | Receive: rid={HOSTILE} text='SECRET prompt' input_ids=[31337, 31337] --api-key sk-SECRET",
    "TP0,TP1 | Found rank divergence for 1 events(s)! local hash: 1, events = ['token_ids=array(\\'q\\', [31337])']",
    *raises("TP0", "ValueError: pool memory leak detected! [mamba] total=8, available=7, evictable=0, protected=0, "
            "api_key: SECRET, leaked_mamba_pages={7}"),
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


def test_a_closed_pipe_is_quiet():
    arguments = ["events", FIXTURES / "stations-server/healthy_tp2_pdflip.log.gz"]
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", -signal.SIGPIPE)


def test_a_long_read_shows_progress_and_ctrl_c_is_quiet():
    screen, terminal = pty.openpty()
    options = {"stdin": subprocess.PIPE, "stderr": terminal, "env": os.environ | {"TERM": "xterm"}}
    with subprocess.Popen(
        [*COMMAND, "-"], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as child:
        os.close(terminal)
        shown = b""
        while b"Reading" not in shown:
            shown += os.read(screen, 4096)
        child.stdin.write(LEAK.read_bytes() * 4)  # returns only once the command is reading
        time.sleep(0.5)  # and now it waits for more
        child.send_signal(signal.SIGINT)
        try:
            assert child.wait(20) == 130
        finally:
            child.kill()
    with contextlib.suppress(OSError):  # the terminal has no writer left
        while True:
            shown += os.read(screen, 4096)
    assert b"Traceback" not in shown


def test_shell_completion():
    completing = {"_KVFORENSICS_COMPLETE": "complete_bash", "COMP_WORDS": "kvforensics re", "COMP_CWORD": "1"}
    assert run(env=os.environ | completing).stdout.split() == ["replay", "report", "record"]


def test_importing_the_package_or_its_plugin_loads_nothing_heavy():
    code = "import sys, kvforensics.recorder.plugin as p; p.install(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"polars", "torch", "typer", "rich", "kvforensics.recorder.hooks"} & set(loaded)
