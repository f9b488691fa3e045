"""A real server whose traces reach their limit."""

import json

from server import Spec, serve

import kvforensics

LIMIT = 16_000  # bytes


def test_a_lock_that_leaked_before_the_trim_is_named_with_its_stack(tmp_path):
    limit = {"KVFORENSICS_RECORD_MAX_MB": str(LIMIT / 2**20)}
    serve(tmp_path, Spec("--tp 2", plant="skip_unlock:all:5", trigger="steady_requests", env=limit))
    batches = kvforensics.read_events(tmp_path / "run").filter(kind="trace_batch", rank="TP0")["n"]
    assert len(batches) < 0.7 * batches.max()
    assert all(trace.stat().st_size < 1.5 * LIMIT for trace in (tmp_path / "run").glob("*.kvt"))
    [found] = json.loads((tmp_path / "verdict.json").read_text())["findings"]
    truth = json.loads((tmp_path / "0.json").read_text())
    assert (found["kind"], found["certainty"], found["rids"]) == ("lock_leak", "proven", [truth["rid"]])
    assert all(line["stack"] for line in found["evidence"])
