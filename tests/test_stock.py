"""Stock SGLang: leak arithmetic, failed allocations and crash triage."""

import pytest
from support import BOOT, extent, gist, log, prefill, raises

import kvforensics

OLD = "ValueError: token_to_kv_pool_allocator memory leak detected! "
NEW = "ValueError: pool memory leak detected! [full] total=100, available={}, evictable=40, protected={}, uncached=0"
SWA = "self.{0}_tokens_per_layer=100, {0}_available_size={1}, {0}_evictable_size=40, "
SWA += "self.tree_cache.{0}_protected_size()={2}"
MESSAGES = {
    "0.1": (["x.py:1: UserWarning: Warning: available_size=97, max_total_num_token=100"], ("leak", "kv", 3)),
    "0.3.6": (["ValueError: KV cache pool leak detected!available_size=104, self.max_total_num_tokens=100"],
           ("surplus", "kv", 4)),
    "0.4.6": ([f"{OLD}available_size=90, protected_size=0, self.max_total_num_tokens=100",
            "self.tree_cache.evictable_size()=40"], ("leak", "kv", 10)),
    "0.4.10": ([f"{OLD}self.max_total_num_tokens=100, available_size=50, evictable_size=40, protected_size=0, "
            "session_held=8"], ("leak", "kv", 2)),
    "SWA": ([OLD + SWA.format("full", 60, 0), SWA.format("swa", 55, 0)], ("leak", "swa", 5)),
    "SWA, a stuck lock": ([OLD + SWA.format("full", 53, 7), SWA.format("swa", 60, 0)], ("lock_leak", "kv", 7)),
    "SWA, late": ([f"{OLD}full_leaked=0, swa_leaked=5", SWA.format("full", 60, 0), SWA.format("swa", 55, 0)],
                 ("leak", "swa", 5)),
    "Mamba": ([f"{OLD}full_available_size=60, full_evictable_size=40, self.token_to_kv_pool_allocator.size=100",
            "mamba_available_size=9, mamba_evictable_size=2, self.req_to_token_pool.mamba_pool.size=10"],
           ("surplus", "mamba", 1)),
    "by pool": ([NEW.format(60, 0), "[swa-128] total=9, available=8, evictable=0, protected=0"], ("leak", "swa", 1)),
    "busy": (["AssertionError: Mem Leak Detected! total_tokens=94 vs self.max_total_num_tokens=100"],
             ("leak", "kv", 6)),
    "busy, late": (["AssertionError: Full Pool Mem Leak Detected! [full] total=100, available=50, evictable=10, "
                  "protected=20, uncached=21"], ("surplus", "kv", 1)),
    "rows": (["ValueError: Memory pool leak detected!available_size=6, total_size=8"], ("leak", "req", 2)),
}  # fmt: skip


@pytest.mark.parametrize("family", MESSAGES)
def test_each_leak_message_has_its_own_equation(family, analyze):
    lines, wanted = MESSAGES[family]
    [found] = analyze(log(*raises("TP0", *lines))).findings
    assert ((found.kind, found.pool, found.amount), found.certainty) == (wanted, "proven")


def test_a_leak_is_given_in_pages_too(analyze):
    text = log(" | server_args={'page_size': 4, 'api_key': None}", *raises("TP0", NEW.format(52, 0)))
    assert "8 tokens (2 x page size 4)" in analyze(text).findings[0].summary


@pytest.mark.parametrize(
    "lines", [raises("TP0", NEW.format("52.5", 0)), ["[kvcached][INFO] up", *raises("TP0", NEW.format(52, 0))]]
)
def test_under_kvcached_the_idle_sum_is_no_proof(lines, analyze):
    analysis = analyze(log(*lines))
    assert (analysis.verdict, analysis.findings[0].certainty) == ("crash", "suspected")


def test_a_negative_usage_dates_a_surplus(analyze):
    analysis = analyze(
        log(f"TP0 | {prefill(5)}", f"TP0 | {prefill(5, usage=-0.03)}", *raises("TP1", NEW.format(63, 0)))
    )
    assert [(found.kind, found.line, found.ranks) for found in analysis.findings] == [("surplus", 2, ("TP1",))]


def out_of_memory(phase, need, have):
    return raises(
        "TP0",
        f"RuntimeError: {phase} out of memory. Try to lower your batch size.",
        f"Try to allocate {need} tokens.",
        have,
    )


PAGE_64 = " | server_args=ServerArgs(page_size=64)"


@pytest.mark.parametrize(
    ("lines", "explanation"),
    [
        (out_of_memory("Decode", 148, "Available tokens: 100"), "The pool is full"),
        ([PAGE_64, *out_of_memory("Decode", 148, "Avaliable tokens: 2048")], "Page rounding"),
        (out_of_memory("Decode", 148, "Avaliable tokens: 2048"), "the log lacks the page size"),
        (
            out_of_memory("Prefill", 100, "Available tokens: 7810 (available_size=10 + evictable_size=7800)"),
            "freed too little",
        ),
        (raises("TP0", "RuntimeError: Prefill out of memory. Try to lower your batch size."), "lacks the figures"),
    ],
)
def test_a_failed_allocation_is_explained(lines, explanation, analyze):
    analysis = analyze(log(*lines))
    assert (analysis.verdict, analysis.crash.cause) == ("crash", "pool_exhausted")
    assert explanation in analysis.crash.explanation


@pytest.mark.parametrize("batch", [extent(1, ("a", 512, 128)), prefill(128, cached=512)])
def test_a_revived_prefix_uses_up_room(batch, analyze):
    have = "Available tokens: 0 (available_size=0 + evictable_size=0)"
    [found] = analyze(log(PAGE_64, f"TP0 | {batch}", *out_of_memory("Prefill", 128, have))).findings
    assert (found.kind, found.certainty, found.amount, found.line) == ("over_admission", "proven", 128, 2)


@pytest.mark.parametrize(
    "since",
    [
        [prefill(128), "Decode batch, #running-req: 1, #queue-req: 0"],
        [f"{prefill(128)}, input throughput (token/s): 9"],
    ],
)
def test_a_batch_that_ran_is_not_blamed(since, analyze):
    have = "Available tokens: 0 (available_size=0 + evictable_size=0)"
    assert analyze(log(*(f"TP0 | {line}" for line in since), *out_of_memory("Prefill", 128, have))).verdict == "crash"


PEER = "RuntimeError: Connection closed by peer"
OOM = "torch.OutOfMemoryError: CUDA out of memory."
NCCL = "[rank1]:[E904 21:00:00 ProcessGroupNCCL.cpp:6] [Rank 1] "
NCCL += "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)"
BEATS = ["PP1 +12 | #1000 SLOT-OCCUPANT rank=1 seen=25"] * 12
CRASHES = {
    "origin and victim": ([*raises("TP1", "KeyError: 1"), *raises("TP0", PEER)], ("exception", ("TP1",), ("TP0",))),
    "the victim prints first": ([*raises("TP0", PEER), *raises("TP1", OOM)], ("device_oom", ("TP1",), ("TP0",))),
    "interleaved": ([*raises("TP1"), *raises("TP0"), OOM, PEER], ("device_oom", ("TP1",), ("TP0",))),
    "chained": (raises("TP0", OOM, "During handling of the above exception, another exception occurred:",
                       "Traceback (most recent call last):", "KeyError: 1"), ("device_oom", ("TP0",), ())),
    "a late clock": ([*raises("TP0", PEER), *raises("TP1 +9", OOM)], ("device_oom", ("TP1",), ("TP0",))),
    "a failed collective first": ([*raises("TP0", "DistBackendError: NCCL error"), *raises("TP1", OOM)],
                                  ("device_oom", ("TP1",), ("TP0",))),
    "the parent first": ([*raises("", "EOFError"), *raises("TP1", "KeyError: 1")], ("exception", ("TP1",), ())),
    "much later": ([*raises("TP0", OOM), *raises("TP1 +600", OOM)], ("device_oom", ("TP0",), ("TP1",))),
    "a closed store": (raises("TP0", "DistNetworkError: Connection was likely closed."), ("peer_lost", (), ("TP0",))),
    "while draining": ([" | SIGTERM received.", *raises("TP0 +9", OOM)], ("device_oom", ("TP0",), ())),
    "after a restart": ([" | SIGTERM received.", " +9 | server_args=ServerArgs()", *raises("TP0", "KeyError: 1")],
                        ("exception", ("TP0",), ())),
    "only victims": (raises("TP0", PEER), ("peer_lost", (), ("TP0",))),
    "a native abort": (["TP0 | x", "Fatal Python error: Segmentation fault", *raises("TP0", PEER)],
                       ("exception", (), ("TP0",))),
    "killed": ([*raises("TP0", PEER), " | Subprocess scheduler_1 (pid=9) crashed with exit code -9."],
               ("exception", (), ("TP0",))),
    "nccl timeout": (["TP0 | x", NCCL, "terminate called after throwing an instance of 'c10::Error'"],
                     ("collective", (), ())),
    "silence": ([f"PP0,PP1 | {extent(1)}", *BEATS], ("hang", ("PP0",), ())),
    "a soft watchdog": (["TP0 | Scheduler watchdog timeout (self.watchdog_timeout=9, self.soft=True)"], None),
    "after a clean stop": ([" | SIGTERM received. signum=None", *raises("TP0 +1", PEER), " | SIGQUIT received."], None),
    "a handled error": ([f"TP0 | {prefill(1)}", "Traceback (most recent call last):", OOM, f"TP0 | {prefill(2)}"],
                        None),
}  # fmt: skip


@pytest.mark.parametrize("name", CRASHES)
def test_crash_triage(name, analyze):
    lines, wanted = CRASHES[name]
    crash = analyze(log(*lines)).crash
    assert (crash and (crash.cause, crash.origin, crash.victims)) == wanted


def test_the_origin_may_be_in_another_nodes_file(write):
    files = [
        write(log("TP1 | x", *raises("TP1 +2", "RuntimeError: sync failed")), "a.log"),
        write(log(*raises("TP0", "KeyError: 1")), "b.log"),
    ]
    analysis = kvforensics.analyze(files)
    assert (analysis.crash.origin, analysis.crash.victims) == (("TP0",), ("TP1",))
    assert "kvforensics record" in analysis.coverage.blind_spots[0]


SERVED = (f"PP0,PP1 | {BOOT}", f"PP0,PP1 | {prefill(5)}")
NCCL = "[rank1]:[E904 21:00:01.7 ProcessGroupNCCL.cpp:1] [PG ID 2 PG GUID 3 Rank 1] Process group watchdog thread "
NCCL += "terminated with exception: CUDA error: an illegal memory access was encountered"
UNHEALTHY = [" +40 | Health check failed. Server couldn't get a response from detokenizer for last 20 seconds."] * 3
ENDINGS = {
    "a kernel fault in NCCL's thread": ([NCCL, *raises("PP0 +2", "RuntimeError: Connection closed by peer")],
                                        ("exception", ())),
    "and in its rank": ([NCCL, *raises("PP1", "RuntimeError: CUDA error: an illegal access")], ("exception", ("PP1",))),
    "a ROCm fault": (["Memory access fault by GPU node-2 (Agent handle: 0x55)"], ("exception", ())),
    "a dead link": (raises("PP1", "RuntimeError: [pair.cc:538] Read error [n1]:3: Connection timed out"),
                    ("peer_lost", ())),
    "failing health checks": (UNHEALTHY, ("hang", ())),
    "one failed check": (UNHEALTHY[:1], None),
    "checks fail, then a batch": ([*UNHEALTHY, f"PP0,PP1 +1 | {prefill(6)}"], None),
    "checks fail, then no more": ([*UNHEALTHY, " +900 | INFO: GET /health 200"], None),
}  # fmt: skip


@pytest.mark.parametrize("ending", ENDINGS)
def test_endings_with_no_pool_check(ending, analyze):
    lines, crash = ENDINGS[ending]
    assert gist(analyze(log(*SERVED, *lines)))[2] == crash


@pytest.mark.parametrize(("theirs", "found"), [(3, []), (2, [("rid", "suspected")])])
def test_stages_that_decode_different_batches_are_suspected(theirs, found, analyze):
    decode = "Decode batch, #running-req: {}, #token: 50, token usage: 0.1, #queue-req: 0".format
    analysis = analyze(log(*SERVED, *[f"PP0 | {decode(3)}", f"PP1 | {decode(theirs)}"] * 6))
    assert [(f.detail, f.certainty) for f in analysis.findings] == found


def test_greps_separator_is_a_cut(analyze):
    before, after = (*SERVED, f"PP0 | {prefill(20)}"), (f"PP0,PP1 | {prefill(50)}",)
    assert analyze(log(*before, *after)).verdict == "defect"
    assert analyze(log(*before, "--", *after)).findings == ()
