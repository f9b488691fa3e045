"""A scenario's inputs as the installed SGLang's own messages."""

from array import array
from dataclasses import fields
from typing import Any

from ...recorder.inputs.settings import defaults_of
from ..scenario import Abort, CloseSession, Continue, Flush, Input, OpenSession, Pause, Request, Server, spelt_out
from .parts import part
from .transfers import NO_PEER, is_disaggregated

# SGLang's class for each, and the fields that no input has.
CONTROLS: dict[type[Input], tuple[str, dict[str, Any]]] = {
    Abort: ("AbortReq", {}),
    OpenSession: ("OpenSessionReqInput", {"capacity_of_str_len": 1 << 30}),
    CloseSession: ("CloseSessionReqInput", {}),
    Pause: ("PauseGenerationReqInput", {}),
    Continue: ("ContinueGenerationReqInput", {"torch_empty_cache": False}),
    Flush: ("FlushCacheReqInput", {}),
}
PLAIN_REQUEST = {
    **dict.fromkeys(("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
    **{"return_logprob": False, "logprob_start_len": -1, "top_logprobs_num": 0, "stream": False},
}


def message_for(each: Input, server: Server) -> Any:
    if isinstance(each, Request):
        return _request(each, server)
    name, others = CONTROLS[type(each)]
    return _build(name, {field.name: getattr(each, field.name) for field in fields(each)} | others)


def _build(name: str, values: dict[str, Any]) -> Any:
    """With the fields that this release has."""
    kind = part(f"managers.io_struct.{name}")
    return kind(**{field: values[field] for field in defaults_of(kind) if field in values})


def _request(request: Request, server: Server) -> Any:
    sampling = part("sampling.sampling_params.SamplingParams")(
        max_new_tokens=request.max_new_tokens, ignore_eos=request.ignore_eos, temperature=0
    )
    sampling.normalize(None)
    tokens = spelt_out(request.prompt)
    takes_an_array = "array" in str(part("managers.io_struct.TokenizedGenerateReqInput").__annotations__["input_ids"])
    is_a_turn = request.turn is not None
    values = {
        "rid": request.rid,
        "input_ids": array("q", tokens) if takes_an_array else tokens,
        "sampling_params": sampling,
        "priority": request.priority,
        "extra_key": request.namespace,
        "routing_key": request.routing_key,
        "session_id": None if is_a_turn else request.session_id,
        "session_params": _build("SessionParams", {"id": request.session_id, **(request.turn or {})})
        if is_a_turn
        else None,
    }
    return _build("TokenizedGenerateReqInput", PLAIN_REQUEST | values | (NO_PEER if is_disaggregated(server) else {}))
