"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Expiry, Request, Scenario, Server, find_fault

# On SGLang 0.5.14, divergence: TP0 cancelled request long-002-0 at scheduler.py:1440 after batch 11. TP1 went on to the
# next batch without doing so.
SERVER = Server(
    ranks=2,
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_running_requests": 6,
        "pp_max_micro_batch_size": 6,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4", "SGLANG_REQ_RUNNING_TIMEOUT": "0.25"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(at=0, rid="long-002-0", prompt=((18, 8),), output=((19, 9),), max_new_tokens=300),
    Expiry(at=12, timer="running", of="long-002-0"),
]


def test_no_divergence():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=525)
    assert find_fault(scenario, variations=20) is None
