"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Request, Scenario, Server, find_fault

# On SGLang 0.5.18, aliasing: At idle the tree or a session holds KV pages 1-3, and so does the free list, since
# decode_kvcache_offload_manager.py:264.
SERVER = Server(
    arguments={
        "context_length": 400,
        "page_size": 4,
        "max_total_tokens": 384,
        "max_running_requests": 6,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "hicache_ratio": 2.0,
        "disaggregation_mode": "decode",
        "num_reserved_decode_tokens": 8,
        "disaggregation_decode_enable_radix_cache": True,
        "disaggregation_decode_enable_offload_kvcache": True,
        "disaggregation_decode_extra_slots": 12,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
    features=("hicache_storage_backend",),
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(at=0, rid="cached", prompt=((10, 12),), max_new_tokens=3, ignore_eos=True),
]


def test_no_aliasing():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=512)
    assert find_fault(scenario, variations=20) is None
