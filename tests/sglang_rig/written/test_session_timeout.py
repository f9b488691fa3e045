"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Expiry, OpenSession, Request, Scenario, Server, find_fault

# On SGLang 0.5.14, leak: Request turn drew mamba slot 10 at mamba_radix_cache.py:1114 and ended without releasing or
# caching it.
SERVER = Server(
    family="hybrid",
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_mamba_cache_size": 18,
        "max_running_requests": 6,
        "pp_max_micro_batch_size": 6,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "disable_overlap_schedule": True,
        "mamba_radix_cache_strategy": "no_buffer",
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4", "SGLANG_REQ_WAITING_TIMEOUT": "2"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(at=0, rid="earlier", prompt=((11, 40),), output=((12, 1),), max_new_tokens=1, ignore_eos=True),
    OpenSession(at=14, session_id="42a8b1430595"),
    Request(at=43, rid="filler", prompt=((12, 200),), output=((13, 60),), max_new_tokens=60, ignore_eos=True),
    Request(
        at=49,
        rid="turn",
        prompt=((11, 40), (13, 260)),
        max_new_tokens=4,
        ignore_eos=True,
        session_id="42a8b1430595",
        turn={},
    ),
    Expiry(at=69, timer="waiting", of="turn"),
]


def test_no_leak():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=611)
    assert find_fault(scenario, variations=20) is None
