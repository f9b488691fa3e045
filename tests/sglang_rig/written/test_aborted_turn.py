"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Abort, OpenSession, Request, Scenario, Server, find_fault

# On SGLang 0.5.12, leak: Request aborted drew mamba slot 1 at common.py:417. At idle neither a free list, the tree nor
# a session accounts for that. Its release gave back other ids, at streaming_session.py:409.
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
        "enable_streaming_session": True,
        "mamba_radix_cache_strategy": "no_buffer",
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    OpenSession(at=0, session_id="e711d360c907", streaming=True),
    Request(
        at=82,
        rid="aborted",
        prompt=((11, 12),),
        output=((12, 3),),
        max_new_tokens=200,
        ignore_eos=True,
        session_id="e711d360c907",
        turn={},
    ),
    Abort(at=84, rid="aborted"),
]


def test_no_leak():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=596)
    assert find_fault(scenario, variations=20) is None
