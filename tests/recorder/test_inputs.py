"""The file of a scheduler's inputs: what it keeps, and what it must not."""

import gzip
import json
import random
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvforensics.parsers.packed.inputs import MARK, QUIET_PASSES
from kvforensics.parsers.text.bundles import opened
from kvforensics.parsers.text.sources import Source
from kvforensics.recorder.guard import hooked
from kvforensics.recorder.inputs.journal import Journal
from kvforensics.recorder.inputs.listening import Inputs
from kvforensics.recorder.inputs.settings import describe
from kvforensics.recorder.inputs.sharing import Prefixes
from kvforensics.rerun.reading import read_inputs
from kvforensics.rerun.scenario import Abort, Expiry, Flush, OpenSession, spelt_out

SECRET, SECRET_TOKEN = "hunter2", 31337
HEADER = {MARK: 1, "rank": "", "server": "a", "release": "1", "started": 0, "leads": True, "family": "dense"}
HEADER |= {"arguments": {}, "variables": {}, "features": []}


def message(name, **fields):
    return type(name, (), fields)()


def generate(rid, tokens, sampling=(), **fields):
    sampling = SimpleNamespace(**{"max_new_tokens": 8, "ignore_eos": False} | dict(sampling))
    usual = {"input_embeds": None, "session_params": None, "return_logprob": False, "priority": None}
    return message("TokenizedGenerateReqInput", rid=rid, input_ids=tokens, sampling_params=sampling, **usual | fields)


def req(rid, prompt, output=(), **fields):
    usual = {"to_finish": None, "finished_reason": None}
    return SimpleNamespace(rid=rid, origin_input_ids=prompt, output_ids=list(output), **usual | fields)


class Scheduler:
    """Calls the handlers through their hooks, as SGLang's methods would."""

    def __init__(self, folder, microbatches=1):
        self.path, self.batches = folder / "main.kvi", 0
        self.inputs = Inputs(Journal(self.path, dict(HEADER), 0), True, microbatches, lambda: self.batches)

    def call(self, handler, *arguments, result=None):
        hooked(lambda *_: result, handler, lambda _: self.inputs if self.inputs.is_on else None)(*arguments)

    def receive(self, *messages):
        self.call(Inputs.receive, self, result=list(messages))

    def serve(self, rid, prompt, output):
        self.receive(generate(rid, prompt))
        self.call(Inputs.queue, self, req(rid, prompt))
        self.call(Inputs.release, req(rid, prompt, output))

    def read(self):
        self.inputs.write(is_last=True)
        return next(map(read_inputs, opened(Source(str(self.path)))))


def shared(one, other):
    return max(length for length in range(min(len(one), len(other)) + 1) if one[:length] == other[:length])


@given(st.lists(st.tuples(*[st.lists(st.integers(-1, 2), min_size=1, max_size=6)] * 2), max_size=12))
def test_stand_in_tokens_share_exactly_the_prefixes_of_the_real_ones(tmp_path_factory, requests):
    scheduler = Scheduler(tmp_path_factory.mktemp("run"))
    for number, (prompt, output) in enumerate(requests):
        scheduler.serve(str(number), prompt, output)
    real = [prompt + output for prompt, output in requests]
    made_up = [spelt_out(each.prompt + each.output) for each in scheduler.read().inputs]
    assert [[shared(a, b) for a in made_up] for b in made_up] == [[shared(a, b) for a in real] for b in real]


def test_memory_is_bounded_and_what_is_in_use_is_remembered():
    prefixes, rng, system = Prefixes(max_bytes=50_000), random.Random(0), list(range(100))
    shares = [prefixes.add(array("q", [*system, 1000 + n, *rng.choices(range(9), k=50)]).tobytes()) for n in range(999)]
    assert prefixes.bytes <= 50_000 and set(shares[1:]) == {(0, 100)}
    assert prefixes.add(array("q", [*system, 1001]).tobytes()).length == 100  # long forgotten
    assert prefixes.add(array("q", [*system, 1998]).tobytes()).length == 101


def test_no_token_text_or_name_is_written(tmp_path):
    scheduler, tokens = Scheduler(tmp_path), [SECRET_TOKEN] * 3
    turn = SimpleNamespace(id=SECRET, rid=None, offset=None)
    texts = dict.fromkeys(("input_text", "extra_key", "cache_salt", "lora_id", "routing_key"), SECRET)
    scheduler.receive(
        message("OpenSessionReqInput", session_id=SECRET),
        generate("one", tokens, {"json_schema": SECRET, "stop_strs": [SECRET]}, session_params=turn, **texts),
        message("UpdateWeightFromDiskReqInput", model_path=SECRET),
    )
    scheduler.call(Inputs.queue, scheduler, req("one", tokens))
    scheduler.call(Inputs.release, req("one", tokens, tokens, finished_reason=message("FINISH_MATCHED_STR", by=SECRET)))
    read = scheduler.read()
    text = gzip.decompress(scheduler.path.read_bytes()).decode()
    assert SECRET not in text and str(SECRET_TOKEN) not in text
    session, request = read.inputs
    assert isinstance(session, OpenSession) and (request.session_id, request.stop) == (session.session_id, 3)
    assert [unknown.what for unknown in read.unknown] == ["UpdateWeightFromDiskReqInput"]


def test_a_request_that_waits_for_its_grammar_arrives_behind_those_that_overtook_it(tmp_path):
    scheduler, grammar = Scheduler(tmp_path), {"regex": "a+"}
    scheduler.receive(generate("slow", [1], grammar), generate("cached", [2], grammar), generate("plain", [3]))
    for rid in ("cached", "plain", "slow"):
        scheduler.call(Inputs.queue, scheduler, req(rid, [1]))
    assert [each.rid for each in scheduler.read().inputs] == ["cached", "plain", "slow"]


def test_grammars_that_are_ready_in_one_pass_keep_their_order(tmp_path):
    scheduler = Scheduler(tmp_path)
    for rid in ("early", "late"):
        scheduler.receive(generate(rid, [1], {"regex": rid}))
    for rid in ("early", "late"):
        scheduler.call(Inputs.queue, scheduler, req(rid, [1]))
    assert [(each.at, each.rid) for each in scheduler.read().inputs] == [(1, "early"), (1, "late")]


@pytest.mark.parametrize(
    ("name", "fields", "flushes"),
    [
        ("UpdateWeightsFromTensorReqInput", {"flush_cache": True}, True),
        ("UpdateWeightsFromTensorReqInput", {"flush_cache": False}, False),
        ("ReleaseMemoryOccupationReqInput", {"tags": None}, True),
        ("ReleaseMemoryOccupationReqInput", {"tags": ["kv_cache"]}, True),
        ("ReleaseMemoryOccupationReqInput", {"tags": ["weights"]}, False),
    ],
)
def test_a_training_step_is_rerun_as_its_flush_and_stays_a_caveat(name, fields, flushes, tmp_path):
    scheduler = Scheduler(tmp_path)
    scheduler.receive(message(name, **fields))
    read = scheduler.read()
    assert (read.inputs, [unknown.what for unknown in read.unknown]) == ([Flush(at=0)] * flushes, [name])


@pytest.mark.parametrize(("start", "kept"), [(0, 0), (2, 2), (3, None), (-1, None)])
def test_only_logprobs_of_the_prompt_are_kept(start, kept, tmp_path):
    scheduler = Scheduler(tmp_path)
    scheduler.receive(generate("one", [1, 2, 3], return_logprob=True, logprob_start_len=start))
    assert [each.logprobs_from for each in scheduler.read().inputs] == [kept]


def test_only_listed_arguments_with_plain_values_are_written(monkeypatch):
    monkeypatch.setenv("SGLANG_REQ_WAITING_TIMEOUT", "2.5")
    monkeypatch.setenv("SGLANG_API_KEY", SECRET)
    arguments = SimpleNamespace(api_key=SECRET, page_size=4, schedule_policy=f"/home/{SECRET}")
    arguments.hicache_storage_backend = SECRET
    sizes = {"model_config": SimpleNamespace(context_len=9), "max_running_requests": 2}
    scheduler = SimpleNamespace(server_args=arguments, is_generation=True, token_to_kv_pool_allocator=None, **sizes)
    described = describe(scheduler, SimpleNamespace(leaves={"kv": SimpleNamespace(size=64)}), "sglang")
    assert SECRET not in json.dumps(described)
    assert described["arguments"] == {
        "context_length": 9,
        "page_size": 4,
        "max_total_tokens": 64,
        "max_running_requests": 2,
    }
    assert described["variables"] == {"SGLANG_REQ_WAITING_TIMEOUT": "2.5"}
    assert described["features"] == ["hicache_storage_backend"]


@pytest.mark.parametrize("idle_passes", [5, 10_000, 10_001, 10_002])
def test_idle_passes_are_left_out_and_the_microbatch_stays(idle_passes, tmp_path):
    scheduler = Scheduler(tmp_path, microbatches=3)
    for _ in range(idle_passes):
        scheduler.receive()
    scheduler.receive(message("AbortReq", rid="one"))
    [abort] = scheduler.read().inputs
    assert abort == Abort(at=abort.at, rid="one") and abort.at % 3 == idle_passes % 3
    assert min(idle_passes, QUIET_PASSES) <= abort.at <= min(idle_passes, QUIET_PASSES + 3)


def test_a_timeout_is_the_clocks_and_no_message(tmp_path):
    scheduler, abort = Scheduler(tmp_path), message("AbortReq", rid="late", abort_message="Request waiting timeout")
    scheduler.call(Inputs.poll_timeouts, scheduler, result=[abort])
    scheduler.call(Inputs.receive, scheduler, [abort], result=[abort])
    assert scheduler.read().inputs == [Expiry(at=0, timer="waiting", of="late")]


def test_a_request_with_a_grammar_arrives_when_that_was_ready(tmp_path):
    scheduler = Scheduler(tmp_path)
    scheduler.receive(generate("one", [5, 6], {"regex": "a+"}))
    for _ in range(7):
        scheduler.receive()
    scheduler.call(Inputs.queue, scheduler, req("one", [5, 6]))
    assert [each.at for each in scheduler.read().inputs] == [7]


def test_a_clients_odd_values_are_written_as_what_they_mean(tmp_path):
    scheduler, turn = Scheduler(tmp_path), SimpleNamespace(id=7, rid=5, replace="yes")
    scheduler.receive(generate(12, [5], {"ignore_eos": 1, "max_new_tokens": 3.0}, priority=SECRET, session_params=turn))
    scheduler.call(Inputs.queue, scheduler, req(12, [0], to_finish="refused"))
    [request] = scheduler.read().inputs
    assert (request.rid, request.ignore_eos, request.max_new_tokens, request.priority) == ("12", True, 3, None)
    assert (request.turn, request.is_refused) == ({"rid": "5", "replace": True}, True)


def test_a_fault_in_reading_a_message_is_written_as_such(tmp_path):
    scheduler = Scheduler(tmp_path)
    scheduler.receive(message("TokenizedGenerateReqInput"))
    scheduler.receive(message("AbortReq", rid="one"))
    read = scheduler.read()
    assert (read.inputs, [unknown.what for unknown in read.unknown]) == ([], ["a fault of the recorder's"])
