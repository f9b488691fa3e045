"""What is kept of each message to the scheduler. A field that is not named here is never read."""

import hashlib
import math
import secrets
from collections.abc import Callable, Iterator
from typing import Any

Record = dict[str, Any]

Fields = dict[str, Callable[[Any], Any]]  # each with what is made of its value, which a client may have chosen


def alias(name: object) -> str | None:
    """Equal for equal names, and of no use to someone who guesses one."""
    return None if name is None else hashlib.blake2b(ascii(name).encode(), key=_KEY, digest_size=6).hexdigest()


# By SGLang's class: the record's type, and the fields that it keeps.
CONTROLS: dict[str, tuple[str, Fields]] = {
    "AbortReq": ("abort", {"rid": str, "abort_all": bool}),
    "OpenSessionReqInput": ("open_session", {"session_id": alias, "streaming": bool}),
    "CloseSessionReqInput": ("close_session", {"session_id": alias}),
    "PauseGenerationReqInput": ("pause", {"mode": str}),
    "ContinueGenerationReqInput": ("continue", {}),
    "FlushCacheReqInput": ("flush", {"timeout_s": float}),
}
# These change nothing that the scheduler decides by.
HARMLESS = {
    *("GetLoadReqInput", "GetLoadsReqInput", "GetInternalStateReq", "GetWeightsByNameReqInput", "CheckWeightsReqInput"),
    *("ProfileReq", "FreezeGCReq", "ConfigureLoggingReq", "ExpertDistributionReq", "SlowDownReqInput", "ShutdownReq"),
}
OF_A_TURN: Fields = {"rid": str, "offset": int, "replace": bool, "drop_previous_output": bool, "share_history": bool}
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
        yield {"type": kind} | _kept(message, fields)
    else:
        yield {"type": "harmless" if name in HARMLESS else "unknown", "what": name}
        if _flushes(message):
            yield {"type": "flush"}


def _flushes(message: Any) -> bool:
    """A training loop empties the cache at each step: by a weight update, or as it takes the pool's memory."""
    if type(message).__name__ == "ReleaseMemoryOccupationReqInput":
        return not message.tags or "kv_cache" in message.tags
    return getattr(message, "flush_cache", None) is True


def _kept(message: Any, fields: Fields) -> Record:
    values = {name: getattr(message, name, None) for name in fields}
    return {name: fields[name](value) for name, value in values.items() if value is not None}


def _number(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and math.isfinite(value) else None


def _of_a_request(message: Any) -> Iterator[Record]:
    sampling, turn = message.sampling_params, message.session_params
    length = len(message.input_embeds or message.input_ids or ())
    namespaces = [getattr(message, name, None) for name in NAMESPACES]
    if (getattr(sampling, "beam_width", None) or 1) > 1:
        yield {"type": "unknown", "what": "a beam search"}
    if message.input_embeds:  # which a retraction cannot compute again
        yield {"type": "unknown", "what": "a prompt of embeddings"}
    scores_its_prompt = message.return_logprob and 0 <= message.logprob_start_len < length
    if scores_its_prompt:
        yield {"type": "unknown", "what": "a request for its prompt's logprobs"}
    yield {
        "type": "generate",
        "rid": str(message.rid),
        "length": length,
        "max_new_tokens": _number(sampling.max_new_tokens),
        "ignore_eos": bool(sampling.ignore_eos),
        "priority": _number(message.priority),
        "namespace": alias(namespaces) if any(namespaces) else None,
        "routing_key": alias(getattr(message, "routing_key", None)),
        "session_id": alias(turn.id if turn else getattr(message, "session_id", None)),
        "turn": _kept(turn, OF_A_TURN) if turn else None,
        "logprobs_from": _number(message.logprob_start_len) if scores_its_prompt else None,
        "has_a_grammar": any(getattr(sampling, name, None) for name in GRAMMARS),
    }
