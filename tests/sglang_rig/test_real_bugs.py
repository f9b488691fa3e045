"""Real bugs of an unpatched release, brought out by traffic alone; and that traffic on a release that has none."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import pytest
from reruns import rerun, run_written_test, source_of
from server import Spec, serve
from test_features import BOOTSTRAP, NO_TRANSFER, TRACKED

import kvforensics

pytestmark = pytest.mark.slow

WRITTEN = Path(__file__).with_name("written")
HAS_THE_BUGS, HAS_THE_FIXES = "0.5.14", "1.0.1"
OFFLOADING = (
    "--disaggregation-mode decode --disaggregation-transfer-backend nixl --num-reserved-decode-tokens 8 "
    "--disaggregation-decode-enable-radix-cache --disaggregation-decode-enable-offload-kvcache --page-size 4 "
    "--hicache-storage-backend file --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout layer_first "
    "--skip-server-warmup"  # whose own request would meet the bug first
)


class Bug(NamedTuple):
    spec: Spec
    kinds: tuple[str, ...]
    request: str  # how its id begins
    function: str
    gone_in: str = HAS_THE_FIXES


BUGS = {
    "session-timeout": Bug(
        Spec(hybrid=True, trigger="session_turn_times_out", env={"SGLANG_REQ_WAITING_TIMEOUT": "2"}),
        ("leak",),
        "turn",
        "_abort_on_waiting_timeout",
    ),
    "own-clock": Bug(
        Spec(
            "--tp 2 --skip-server-warmup",
            trigger="requests_outrun_their_timeout",
            env={"SGLANG_REQ_RUNNING_TIMEOUT": "0.25"},
        ),
        ("divergence",),
        "long-",
        "_abort_on_running_timeout",
    ),
    "pause": Bug(
        Spec("--pp-size 2", trigger="pause_during_a_last_chunk"),
        ("aliasing",),
        "chunked-",
        "pause_generation",
    ),
    "window": Bug(
        Spec(
            "--page-size 4 --swa-full-tokens-ratio 0.8",
            window=True,
            release="0.5.18",
            trigger="window_pages_replaced_in_one_batch",
        ),
        ("leak",),
        "shared-long",
        "free_swa",
    ),
    "preemption": Bug(
        Spec("--enable-priority-scheduling --max-running-requests 2", trigger="preemption_in_vain"),
        ("lost_request",),
        "lowly",
        "_get_new_batch_prefill_raw",
    ),
    "refused-turn": Bug(
        Spec("--enable-streaming-session", trigger="two_first_turns_in_one_batch"),
        ("leak",),
        "refused",
        "try_cache_finished_req",
    ),
    "full-queue": Bug(
        Spec("--enable-priority-scheduling --max-queued-requests 1", hybrid=True, trigger="session_turn_is_pushed_out"),
        ("leak",),
        "turn",
        "_abort_on_queued_limit",
    ),
    "offload": Bug(
        Spec(
            OFFLOADING,
            shims=("decode_alone", "host_cache_on_cpu"),
            fields=BOOTSTRAP | {"bootstrap_host": NO_TRANSFER},
            release="0.5.18",
            trigger="cached_prompt_ends_on_a_decode_server",
            env={"SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR": "storage"},
        ),
        ("aliasing",),
        "cached",
        "_release_finished_req",
    ),
    "aborted-turn": Bug(
        Spec("--enable-streaming-session", hybrid=True, release="0.5.12", trigger="first_turn_is_aborted"),
        ("leak",),
        "aborted",
        "try_cache_finished_req",
    ),
    "empty-slot": Bug(
        Spec(
            f"--enable-streaming-session {TRACKED} extra_buffer_lazy",
            hybrid=True,
            shims=("extra_buffer_on_cpu",),
            trigger="first_turn_is_aborted",
        ),
        ("aliasing",),
        "aborted",
        "_free_slot_mamba",
        gone_in="0.5.23",  # 1.0.1 dies of this abort for a reason of its own, in `_select_finished_checkpoint`
    ),
}


def only_on(release):
    return pytest.mark.skipif(version("sglang") != release, reason=f"it is about SGLang {release}")


@only_on(HAS_THE_BUGS)
@pytest.mark.parametrize("name", BUGS)
def test_a_real_bug_is_named_down_to_its_function_and_comes_back_in_a_rerun(name, tmp_path):
    bug = BUGS[name]
    serve(tmp_path, bug.spec)
    first = json.loads((tmp_path / "verdict.json").read_text())["findings"][0]
    assert first["certainty"] == "proven" and first["kind"] in bug.kinds
    assert first["rids"][0].startswith(bug.request)
    assert bug.function in {frame["function"] for line in first["evidence"] for frame in line["stack"] or ()}

    source, test = source_of(bug.spec.release), tmp_path / "test_written.py"
    result = rerun(tmp_path / "run", "--sglang-path", source, "--shrink", tmp_path / "small", "--pytest", test)
    assert (result["rerun"]["outcome"], result["findings"][0]["kind"]) == ("reproduced", first["kind"])
    assert 0 < result["shrunk"]["messages"] <= 10
    assert kvforensics.analyze(tmp_path / "small").findings[0].kind == first["kind"]
    assert f"AssertionError: assert '{first['kind']}: " in run_written_test(test, source).stdout


@pytest.mark.parametrize("name", [pytest.param(name, marks=only_on(bug.gone_in)) for name, bug in BUGS.items()])
def test_its_written_test_passes_once_the_bug_is_gone(name):
    """`kvforensics rerun --pytest` wrote each of them from a recording of the faulty release."""
    assert run_written_test(WRITTEN / f"test_{name.replace('-', '_')}.py").returncode == 0


@pytest.mark.parametrize("name", [pytest.param(name, marks=only_on(bug.gone_in)) for name, bug in BUGS.items()])
def test_the_same_traffic_gives_no_finding_once_the_bug_is_gone(name, tmp_path):
    assert serve(tmp_path, replace(BUGS[name].spec, release=""))["unanswered"] == []
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["findings"]) == ("clean", [])


@only_on(HAS_THE_FIXES)
def test_an_aborted_first_turn_still_kills_a_server_with_an_extra_buffer(tmp_path):
    serve(tmp_path, BUGS["empty-slot"].spec)
    verdict = json.loads((tmp_path / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["crash"]["cause"]) == ("crash", "exception")
    assert "_select_finished_checkpoint" in {frame["function"] for frame in verdict["crash"]["frames"]}


@pytest.mark.slow
@only_on(HAS_THE_FIXES)
def test_a_preempted_first_turn_still_kills_a_server_whose_rows_are_all_in_use(tmp_path):
    flags = "--enable-priority-scheduling --enable-streaming-session --max-running-requests 2"
    serve(tmp_path, Spec(flags, trigger="first_turn_is_preempted"))
    crash = kvforensics.analyze(tmp_path / "run").crash
    assert crash.cause == "pool_exhausted" and "a prefill for urgent" in crash.lead_up[-1].says
    assert rerun(tmp_path / "run")["rerun"]["outcome"] == "reproduced"
