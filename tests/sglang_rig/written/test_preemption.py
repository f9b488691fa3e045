"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Request, Scenario, Server, find_fault

# On SGLang 0.5.14, lost_request: Request lowly was retracted, and then was neither finished, aborted nor queued again.
# Its client gets no answer.
SERVER = Server(
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_running_requests": 2,
        "pp_max_micro_batch_size": 2,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "enable_priority_scheduling": True,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(
        at=0,
        rid="filler",
        prompt=((11, 200),),
        output=((12, 60),),
        max_new_tokens=60,
        ignore_eos=True,
        priority=9000,
    ),
    Request(at=7, rid="lowly", prompt=((12, 10),), output=((13, 2),), max_new_tokens=60, ignore_eos=True, priority=0),
    Request(
        at=10,
        rid="too-long",
        prompt=((13, 250),),
        output=((14, 4),),
        max_new_tokens=4,
        ignore_eos=True,
        priority=9000,
    ),
]


def test_no_lost_request():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=567)
    assert find_fault(scenario, variations=20) is None
