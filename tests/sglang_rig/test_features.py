"""The features that people run. Each server is healthy at first, and then forgets to release one request."""

import json
from dataclasses import replace
from importlib.metadata import version

import polars as pl
import pytest
from reruns import assert_reruns_exactly
from server import FORGET, Spec, serve

import kvforensics

pytestmark = pytest.mark.skipif(version("sglang") != "1.0.1", reason="the flags and shims are those of SGLang 1.0.1")

HOST_CACHE = (
    "--enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout layer_first"
)
TRACKED = "--max-mamba-cache-size 32 --mamba-track-interval 64 --chunked-prefill-size 128 --mamba-radix-cache-strategy"
DRAFTS = (
    "--speculative-algorithm EAGLE --speculative-draft-model-path eagle "
    "--speculative-num-steps 2 --speculative-eagle-topk 1 --speculative-num-draft-tokens 3"
)
BOOTSTRAP = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 1}  # the fake transfer ignores it
NO_TRANSFER = "2.2.2.2"  # SGLang's mark for that; it is no peer's address
# Each one's spec, and the pools in which a request holds ids
FEATURES = {
    "window": (Spec("--page-size 4 --swa-full-tokens-ratio 0.8", window=True), {"kv", "swa"}),
    "window-kernels": (
        Spec("--page-size 4 --swa-full-tokens-ratio 0.8", window=True, shims=("allocator_kernels",)),
        {"kv", "swa"},
    ),
    "speculation": (
        Spec(
            "--speculative-algorithm NGRAM --speculative-num-draft-tokens 4",
            shims=("no_attention", "speculation_on_cpu"),
        ),
        {"kv"},
    ),
    "draft-model": (Spec(DRAFTS, shims=("no_attention", "speculation_on_cpu", "draft_model_on_cpu")), {"kv"}),
    "sessions": (Spec("--enable-streaming-session", trigger="streaming_sessions"), {"kv"}),
    "prefill": (
        Spec(
            "--disaggregation-mode prefill --disaggregation-transfer-backend nixl",
            shims=("prefill_alone",),
            fields=BOOTSTRAP,
        ),
        set(),  # it has cached the prompt, and keeps its lock
    ),
    "decode": (
        Spec(
            "--disaggregation-mode decode --disaggregation-transfer-backend fake --num-reserved-decode-tokens 8",
            shims=("host_cache_on_cpu",),
            fields=BOOTSTRAP | {"bootstrap_host": NO_TRANSFER},
        ),
        {"kv"},
    ),
    "host-cache": (Spec(HOST_CACHE, shims=("host_cache_on_cpu",)), {"kv"}),
    "extra-buffer": (Spec(f"{TRACKED} extra_buffer", hybrid=True), {"kv", "mamba"}),
    "lazy-checkpoints": (
        Spec(f"{TRACKED} extra_buffer_lazy --enable-int8-mamba-checkpoint", hybrid=True),
        {"kv", "mamba"},
    ),
    "beam-search": (Spec(trigger="beam_searches"), {"kv"}),
    "dp-attention": (Spec("--tp 2 --attn-dp-size 2", shims=("idle_ranks_on_cpu",)), {"kv"}),
}
IN_CI = ("window", "host-cache", "extra-buffer", "decode")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in FEATURES]
)
def test_a_feature_is_clean_until_a_request_leaks(name, tmp_path):
    spec, pools = FEATURES[name]
    spec.plant = FORGET
    result = serve(tmp_path, spec)
    assert result.get("answered", 40) >= 38 and not result.get("unanswered")
    healthy = kvforensics.analyze(tmp_path / "healthy")
    assert (healthy.verdict, healthy.findings) == ("clean", ())
    assert name == "dp-attention" or "match the server's counts" in " ".join(healthy.coverage.blind_spots)
    if name not in ("beam-search", "dp-attention", *IN_CI):
        assert_reruns_exactly(tmp_path / "healthy", at_least=30)

    findings = json.loads((tmp_path / "verdict.json").read_text())["findings"]
    named = [found for found in findings if found["rids"]]
    assert findings[0] in named and all(found["rids"] == ["forgotten"] for found in named)
    leaks = [found for found in named if (found["kind"], found["certainty"]) == ("leak", "proven")]
    assert {found["pool"] for found in leaks} == {*pools, "req"}
    assert pools or any(found["kind"] == "lock_leak" for found in named)
    for leak in leaks:
        stacks = {line["role"]: line["stack"] for line in leak["evidence"]}
        assert stacks["drawn"] and stacks["dropped"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["speculation", "host-cache", "extra-buffer"])
def test_a_second_release_is_proven_before_any_census(name, tmp_path):
    serve(tmp_path, replace(FEATURES[name][0], plant="double_free:0:2"))
    events = kvforensics.read_events((tmp_path / "run").glob("*.kvt"))
    while_busy = events.filter((pl.col("kind") == "trace_stray").cum_sum() == 0)
    first, truth = kvforensics.analyze(while_busy).findings[0], json.loads((tmp_path / "0.json").read_text())
    assert (first.kind, first.certainty, first.rids) == ("double_free", "proven", (truth["rid"],))
    assert all(line.stack for line in first.evidence)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "certainty"), [("", "proven"), ("--enable-streaming-session", "suspected")])
def test_a_leak_that_starves_the_queue_is_found(flags, certainty, tmp_path):
    result = serve(tmp_path, Spec(flags, plant="forget::1", trigger="the_queue_starves"))
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert result["unanswered"] == ["starved"] and "starved" in str(verdict["coverage"]["blind_spots"])
    assert {(*found["rids"], found["certainty"]) for found in verdict["findings"]} == {("forgotten", certainty)}


@pytest.mark.slow
@pytest.mark.parametrize("core", ["rust", "python"])
def test_a_page_that_the_host_pool_never_gets_back_is_found(core, tmp_path):
    env = {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": core}
    flags = f"{HOST_CACHE} --page-size 4"
    serve(tmp_path, Spec(flags, shims=("host_cache_on_cpu",), plant="skip_host_free:0:3", env=env))
    [leak] = json.loads((tmp_path / "verdict.json").read_text())["findings"]
    assert (leak["kind"], leak["pool"], leak["certainty"]) == ("leak", "host", "suspected")
    assert leak["amount"] == json.loads((tmp_path / "0.json").read_text())["tokens"]
    assert any("backup" in frame["function"] for frame in leak["evidence"][0]["stack"])
