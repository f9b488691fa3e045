"""What is kept of each message to the scheduler. A field that is not named here is never read."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Any

Record = dict[str, Any]

# By SGLang's class: the record's type, and the fields that it keeps.
CONTROLS = {
    "AbortReq": ("abort", ("rid", "abort_all")),
    "OpenSessionReqInput": ("open_session", ("session_id", "streaming")),
    "CloseSessionReqInput": ("close_session", ("session_id",)),
    "PauseGenerationReqInput": ("pause", ("mode",)),
    "ContinueGenerationReqInput": ("continue", ()),
    "FlushCacheReqInput": ("flush", ("timeout_s",)),
}
# These change nothing that the scheduler decides by.
HARMLESS = {
    *("GetLoadReqInput", "GetLoadsReqInput", "GetInternalStateReq", "GetWeightsByNameReqInput", "CheckWeightsReqInput"),
    *("ProfileReq", "FreezeGCReq", "ConfigureLoggingReq", "ExpertDistributionReq", "SlowDownReqInput", "ShutdownReq"),
}
OF_A_TURN = ("rid", "offset", "replace", "drop_previous_output", "share_history")
NAMESPACES = ("extra_key", "cache_salt", "lora_id")  # each keeps a part of the tree to itself
GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag")
_KEY = secrets.token_bytes(32)  # never written


def records_of(message: Any) -> Iterator[Record]:
    name = type(message).__name__
    if name == "TokenizedGenerateReqInput":
        yield from _of_a_request(message)
    elif name == "BatchTokenizedGenerateReqInput":
        yield from (record for each in message.batch for record in _of_a_request(each))
    elif name in CONTROLS:
        kind, fields = CONTROLS[name]
        record = {"type": kind} | {field: getattr(message, field, None) for field in fields}
        yield record | {"session_id": alias(record.get("session_id"))}
    else:
        yield {"type": "harmless" if name in HARMLESS else "unknown", "what": name}


def alias(name: object) -> str | None:
    """Equal for equal names, and of no use to someone who guesses one."""
    return None if name is None else hashlib.blake2b(ascii(name).encode(), key=_KEY, digest_size=6).hexdigest()


def _of_a_request(message: Any) -> Iterator[Record]:
    sampling, turn = message.sampling_params, message.session_params
    length = len(message.input_embeds or message.input_ids or ())
    namespaces = [getattr(message, name, None) for name in NAMESPACES]
    if (getattr(sampling, "beam_width", None) or 1) > 1:
        yield {"type": "unknown", "what": "a beam search"}
    if message.return_logprob and 0 <= message.logprob_start_len < length:
        yield {"type": "unknown", "what": "a request for its prompt's logprobs"}
    yield {
        "type": "generate",
        "rid": message.rid,
        "length": length,
        "max_new_tokens": sampling.max_new_tokens,
        "ignore_eos": sampling.ignore_eos,
        "priority": message.priority,
        "namespace": alias(namespaces) if any(namespaces) else None,
        "routing_key": alias(getattr(message, "routing_key", None)),
        "session_id": alias(turn.id if turn else getattr(message, "session_id", None)),
        "turn": {name: value for name in OF_A_TURN if (value := getattr(turn, name, None))} if turn else None,
        "has_a_grammar": any(getattr(sampling, name, None) for name in GRAMMARS),
    }
