"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import OpenSession, Request, Scenario, Server, find_fault

# On SGLang 0.5.14, leak: Request refused drew request row 2 at common.py:430. At idle neither a free list, the tree nor
# a session accounts for that. Its release gave back other ids, at streaming_session.py:430.
SERVER = Server(
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_running_requests": 6,
        "pp_max_micro_batch_size": 6,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "enable_streaming_session": True,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    OpenSession(at=0, session_id="75415c41346f", streaming=True),
    Request(
        at=85,
        rid="accepted",
        prompt=((12, 12),),
        output=((13, 1),),
        max_new_tokens=1,
        ignore_eos=True,
        session_id="75415c41346f",
        turn={},
    ),
    Request(
        at=85,
        rid="refused",
        prompt=((8, 12),),
        output=((14, 1),),
        max_new_tokens=1,
        ignore_eos=True,
        session_id="75415c41346f",
        turn={},
    ),
]


def test_no_leak():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=597)
    assert find_fault(scenario, variations=20) is None
