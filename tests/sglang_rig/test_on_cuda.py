"""`record` and `rerun` of a server on a GPU, with its graphs, streams and overlap scheduler."""

import json
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from reruns import assert_reruns_exactly, rerun
from server import SITE, Spec, serve
from test_real_bugs import BUGS

import kvforensics

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.skipif(version("sglang") != "0.5.14", reason="the flags and shims are those of SGLang 0.5.14"),
]

HEALTHY = {"plain": Spec(), "page4": Spec("--page-size 4"), "hybrid": Spec(hybrid=True)}


def verdict_on_cuda(folder, spec):
    serve(folder, replace(spec, device="cuda"))
    return json.loads((folder / "verdict.json").read_text())


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_server_gives_no_finding_and_reruns_without_a_gpu(name, tmp_path):
    verdict = verdict_on_cuda(tmp_path, HEALTHY[name])
    assert "cuda graph: True" in (tmp_path / "run" / "server.log").read_text()
    assert (verdict["verdict"], verdict["findings"]) == ("clean", [])
    assert all("no closing line" in spot for spot in verdict["coverage"]["blind_spots"])
    replay = kvforensics.reproduce(tmp_path / "run", device="cuda").replay
    assert (replay.confirmed, replay.invented, replay.ranks[0].faults) == (True, 0, [])
    assert_reruns_exactly(tmp_path / "run")


def test_a_planted_leak_is_named(tmp_path):
    first = verdict_on_cuda(tmp_path, Spec(plant="skip_kv_free:0:3"))["findings"][0]
    truth = json.loads((tmp_path / "0.json").read_text())
    assert (first["kind"], first["certainty"]) == ("leak", "proven")
    assert (first["rids"][0], first["batch"]) == (truth["rid"], truth["batch"])


def test_the_trace_outlives_a_device_side_assert(tmp_path):
    verdict = verdict_on_cuda(tmp_path, Spec(plant="device_assert:0:60"))
    assert (verdict["verdict"], verdict["findings"]) == ("crash", [])
    batches = kvforensics.read_events(tmp_path / "run").filter(kind="trace_batch")
    assert batches.height >= json.loads((tmp_path / "0.json").read_text())["batch"] - 1


@pytest.mark.parametrize("name", ["preemption", "refused-turn"])
def test_a_real_bug_is_named_and_comes_back_on_either_device(name, tmp_path):
    bug = BUGS[name]
    first = verdict_on_cuda(tmp_path, bug.spec)["findings"][0]
    assert first["certainty"] == "proven" and first["kind"] in bug.kinds
    assert bug.function in {frame["function"] for line in first["evidence"] for frame in line["stack"] or ()}

    assert rerun(tmp_path / "run")["rerun"]["outcome"] == "reproduced"
    without_kernels = {"paths": [SITE], "RIG_DEVICE": "cuda", "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1"}
    assert rerun(tmp_path / "run", "--device", "cuda", **without_kernels)["rerun"]["outcome"] == "reproduced"
