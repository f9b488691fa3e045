"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Request, Scenario, Server, find_fault

# On SGLang 0.5.18, leak: Request shared-long drew SWA pages 1-3 at allocation.py:198. At idle neither a free list, the
# tree nor a session accounts for that. Its release gave back other ids, at common.py:237. As many were freed at
# batch_result_processor.py:365 while they were held, perhaps in their place.
SERVER = Server(
    family="window",
    window=16,
    arguments={
        "context_length": 400,
        "page_size": 4,
        "max_total_tokens": 384,
        "swa_full_tokens_ratio": 0.79296875,
        "max_running_requests": 6,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "hicache_ratio": 2.0,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(at=0, rid="shared-long", prompt=((12, 32),), output=((13, 4),), max_new_tokens=4, ignore_eos=True),
    Request(at=0, rid="shared-short", prompt=((12, 12),), output=((13, 4),), max_new_tokens=4, ignore_eos=True),
]


def test_no_leak():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=512)
    assert find_fault(scenario, variations=20) is None
