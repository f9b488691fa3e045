"""`record` on real servers."""

import json
from collections import Counter

import pytest
from reruns import assert_reruns_exactly
from server import Spec, serve

import kvforensics

HEALTHY = {
    "tp2": Spec("--tp 2"),
    "pp2-page4": Spec("--pp-size 2 --page-size 4"),
    "hybrid-tp2": Spec("--tp 2", hybrid=True),
}
# spec, then the first finding's kind, pool and ranks
FAULTY = {
    "kv-leak": (Spec("--tp 2", plant="skip_kv_free:1:3"), "leak", "kv", ["TP1"]),
    "mamba-leak": (Spec("--tp 2", hybrid=True, plant="skip_mamba_free:0:2"), "leak", "mamba", ["TP0"]),
    "double-free": (Spec("--pp-size 2", plant="double_free:1:3"), "double_free", "kv", ["PP1"]),
    "lock-leak": (Spec("--tp 2", plant="skip_unlock:all:5"), "lock_leak", "kv", ["TP0", "TP1"]),
    "lone-eviction": (Spec("--tp 2", plant="evict:1:12"), "divergence", "kv", ["TP1"]),
}


def replays(folder):
    return [kvforensics.reproduce(folder / "run", device="cpu", engine=e).replay for e in ("torch", "sglang")]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_server_gives_no_finding(name, tmp_path):
    HEALTHY[name].env["WATCH"] = str(tmp_path / "reads")
    assert serve(tmp_path, HEALTHY[name])["answered"] >= 38
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["findings"], verdict["coverage"]["malformed"]) == ("clean", [], 0)
    assert all("no closing line" in spot for spot in verdict["coverage"]["blind_spots"])
    assert verdict["coverage"]["steps_agreed"] > 100

    events = kvforensics.read_events(tmp_path / "run")
    assert {"trace_evict", "trace_lock", "trace_idle", "trace_flush", "trace_exit"} <= set(events["kind"])
    assert "retraction" in events["kind"]
    assert events.filter(kind="trace_batch", name="extend")["value"].str.contains(":[1-9][0-9]*:").any()
    reads = Counter((tmp_path / "reads").read_text().splitlines())
    assert reads.keys() == {"Snapshot.__init__", "joined"} and reads["joined"] <= 6  # each rank's pools, at the start
    for replay in replays(tmp_path):
        assert (replay.confirmed, replay.invented, [rank.faults for rank in replay.ranks]) == (True, 0, [[], []])
        assert replay.figures >= 4 * events.filter(kind="trace_batch").height
    assert_reruns_exactly(tmp_path / "run")


@pytest.mark.parametrize("name", FAULTY)
def test_a_planted_fault_is_named(name, tmp_path):
    spec, kind, pool, ranks = FAULTY[name]
    serve(tmp_path, spec)
    truth = json.loads((tmp_path / f"{ranks[0][-1]}.json").read_text())
    first = json.loads((tmp_path / "verdict.json").read_text())["findings"][0]
    assert (first["kind"], first["certainty"], first["pool"], first["ranks"]) == (kind, "proven", pool, ranks)
    assert (first["rids"][0], first["step"], first["batch"]) == (truth["rid"], truth["step"], truth["batch"])
    assert ".py:" in first["site"]
    assert any(frame["file"] == "sglang/srt/managers/scheduler.py" for frame in first["evidence"][0]["stack"])
    assert [(replay.reproduced, replay.confirmed) for replay in replays(tmp_path)] == [(True, True)] * 2


def test_a_renamed_fork_is_recorded(renamed_fork):
    serve(renamed_fork, Spec(package="forked"))
    verdict = json.loads((renamed_fork / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["coverage"]["ranks"]) == ("clean", ["main"])
    assert verdict["coverage"]["operations"] > 500


def test_a_cache_that_is_not_understood_gets_a_census(tmp_path):
    spec = Spec(plant="unknown_cache:all:1")
    assert serve(tmp_path, spec)["answered"] >= 34
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["findings"]) == ("clean", [])
    assert any("no ledger, because of HomeMadeCache" in spot for spot in verdict["coverage"]["blind_spots"])
