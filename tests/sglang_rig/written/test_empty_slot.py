"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Abort, OpenSession, Request, Scenario, Server, find_fault

# On SGLang 0.5.14, aliasing: At idle the free list has mamba slot -1, which is only the mark for an empty place.
SERVER = Server(
    family="hybrid",
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_mamba_cache_size": 32,
        "max_running_requests": 6,
        "pp_max_micro_batch_size": 6,
        "chunked_prefill_size": 128,
        "schedule_conservativeness": 0.1,
        "enable_streaming_session": True,
        "mamba_radix_cache_strategy": "extra_buffer_lazy",
        "mamba_track_interval": 64,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    OpenSession(at=0, session_id="229744ca28b5", streaming=True),
    Request(
        at=45,
        rid="aborted",
        prompt=((11, 12),),
        output=((12, 3),),
        max_new_tokens=200,
        ignore_eos=True,
        session_id="229744ca28b5",
        turn={},
    ),
    Abort(at=48, rid="aborted"),
]


def test_no_aliasing():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=560)
    assert find_fault(scenario, variations=20) is None
