"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import Pause, Request, Scenario, Server, find_fault

# On SGLang 0.5.14, aliasing: Request chunked-03 was released while batch 3 still had its slots in flight. It was
# admitted anew, and then took a token from that batch, so two batches ran it at once.
SERVER = Server(
    arguments={
        "context_length": 400,
        "page_size": 1,
        "max_total_tokens": 384,
        "max_running_requests": 6,
        "pp_size": 2,
        "pp_max_micro_batch_size": 3,
        "chunked_prefill_size": 48,
        "schedule_conservativeness": 0.1,
        "disable_overlap_schedule": True,
    },
    variables={"SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": "4"},
)
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = [
    Request(at=1, rid="chunked-03", prompt=((14, 140),), output=((15, 4), (16, 1)), max_new_tokens=4, ignore_eos=True),
    Pause(at=4, mode="retract"),
]


def test_no_aliasing():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until=520)
    assert find_fault(scenario, variations=20) is None
