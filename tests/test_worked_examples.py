"""The worked examples of docs/architecture.md, applied to a copy of the sources."""

import json
import os
import re
import shutil

import pytest
from support import BOOT, ROOT, log, raises, spawn, trace

DOC = (ROOT / "docs/architecture.md").read_text()


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    """Runs a command of the patched copy on a log, and gives its JSON."""
    copy = tmp_path_factory.mktemp("patched")
    for name in ("kvforensics", "parsers", "replay"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True)
    for name, hunk in re.findall(r"(?m)^--- (\S+)\n((?:[ +].*\n|-(?!--).*\n)+)", DOC):
        lines, path = hunk.splitlines(keepends=True), copy / name
        before, after = ("".join(line[1:] for line in lines if line[0] in marks) for marks in (" -", " +"))
        source = path.read_text() if path.exists() else ""
        assert source.count(before) == 1, name
        path.write_text(source.replace(before, after))

    def ask(command, text, *options):
        (copy / "boot.log").write_text(text)
        environment = os.environ | {"PYTHONPATH": str(copy)}
        return json.loads(spawn(command, "boot.log", "--json", *options, cwd=copy, env=environment).stdout)

    return ask


def test_the_line_format(ask):
    [event] = ask("events", log("TP0 | Grammar compiled rid=x9 states=7"))
    assert (event["kind"], event["rid"], event["count"]) == ("grammar", "x9", 7)


def test_the_failure_signature(ask):
    assert ask("analyze", log(*raises("TP0", "OSError: peer went away")))["crash"]["cause"] == "peer_lost"


def test_the_check(ask):
    refusal = "Cache not flushed because there are pending requests. #queue-req: 0, #running-req: {}".format
    [found] = ask("analyze", log(f"TP0 | {BOOT}", f"TP0 | {refusal(1)}", f"TP0 | {refusal(0)}"))["findings"]
    assert (found["kind"], found["certainty"], found["line"]) == ("leak", "suspected", 3)


@pytest.mark.parametrize(
    ("head", "states", "certainties"),
    [
        ([f"TP0,TP1 | {BOOT}"], {"TP0": [12, 5], "TP1": [11, 5]}, ["proven"]),
        ([f"TP0,TP1 | {BOOT}"], {"TP0": [12, 5], "TP1": [12]}, []),
        ([], {"TP0": [5], "TP1": [12]}, ["suspected"]),
    ],
    ids=["faulty", "lagging", "cut"],
)
def test_the_check_that_compares_ranks(head, states, certainties, ask):
    lines = [f"{rank} | Grammar compiled rid=x9 states={count}" for rank in states for count in states[rank]]
    assert [found["certainty"] for found in ask("analyze", log(*head, *lines))["findings"]] == certainties


def test_the_pool_in_a_trace(ask):
    text = trace(
        "TP0", "pool pool=draft size=8 page_size=1", "draw pool=draft rid=a ids=5", "finish rid=a", "idle 16/0/0"
    )
    result = ask("replay", text, "--device", "cpu")
    assert [(found["kind"], found["pool"], found["slots"]) for found in result["findings"]] == [("leak", "draft", [5])]
    assert result["replay"]["reproduced"] is True
    assert [(held["pool"], held["ids"]) for held in ask("diff", text)["ranks"][0]["holdings"]] == [("draft", [5])]
    assert [line["role"] for line in ask("history", text, "--slot=5", "--pool=draft")["events"]] == ["draw"]


def test_the_pool_in_an_idle_check(ask):
    message = "ValueError: pool memory leak detected! [draft] total=8, available=7, evictable=0, protected=0"
    [found] = ask("analyze", log(f"TP0 | {BOOT}", *raises("TP0", message)))["findings"]
    assert (found["kind"], found["pool"], found["amount"]) == ("leak", "draft", 1)
