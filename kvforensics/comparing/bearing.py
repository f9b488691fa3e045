"""Which differences are of a sort that could lead to a failure. It orders them, and proves nothing."""

import re
from typing import NamedTuple

from kvforensics.parsers.formats.signatures import Cause, Manner
from kvforensics.replay.analysis import Case
from kvforensics.replay.findings import FindingKind

from .differences import Difference, Topic


class Concern(NamedTuple):
    failures: tuple[str, ...]  # a crash's cause, detail or activity, or a kind of finding
    topics: tuple[Topic, ...]
    words: str  # in an argument's name, or in a warning


CONCERNS = (
    Concern(
        (Cause.DEVICE_OOM, Manner.OCCUPIED),
        (Topic.MEMORY, Topic.POOL, Topic.BATCHES, Topic.RANKS),
        r"mem|prefill|graph|max_running|max_total|context|dtype|quantiz|model_path|speculative|lora|_size$",
    ),
    Concern(
        (Cause.POOL_EXHAUSTED, FindingKind.OVER_ADMISSION, "in a retraction"),
        (Topic.POOL, Topic.USAGE, Topic.RETRACTIONS, Topic.BATCHES),
        r"mem_fraction|prefill|max_running|max_total|page_size|schedule|speculative|mamba|swa|radix",
    ),
    Concern(
        (Cause.LEDGER_CHECK, *(kind for kind in FindingKind if kind != FindingKind.DIVERGENCE)),
        (Topic.RETRACTIONS, Topic.USAGE),
        r"cache|radix|page_size|mamba|swa|speculative|session|overlap|disaggregation|priority|chunk|pp_size",
    ),
    Concern(
        (Cause.COLLECTIVE, Cause.WATCHDOG, Cause.HANG, Cause.PEER_LOST, FindingKind.DIVERGENCE),
        (Topic.RANKS,),
        r"[tpde]p_size|nnodes|dp_attention|timeout|nccl|all_?reduce|a2a|deepep|overlap|disaggregation|hicache",
    ),
    Concern(
        (Manner.DEVICE_FAULT, Manner.NATIVE_CRASH), (), r"backend|graph|compile|dtype|quantiz|speculative|page_size"
    ),
    Concern((Manner.MODEL,), (), r"model_path|load_format|quantiz|dtype|revision|[te]p_size|remote_code"),
)


def bears_on(difference: Difference, bad: Case) -> bool:
    """Another release may bear on any failure, and so may an argument that the error names."""
    failures: set[str | None] = {found.kind for found in bad.findings[:1]}
    failures |= {bad.crash.cause, bad.crash.detail, bad.crash.activity} if bad.crash else set()
    if not failures:
        return False
    concerns = [concern for concern in CONCERNS if failures.intersection(concern.failures)]
    has_their_words = any(re.search(concern.words, difference.what, re.IGNORECASE) for concern in concerns)
    if difference.topic == Topic.ARGUMENT:
        return has_their_words or _is_named(difference.what, bad.crash.message or bad.crash.error if bad.crash else "")
    if difference.topic == Topic.WARNING:
        return has_their_words and difference.good is None
    return difference.topic == Topic.RELEASE or any(difference.topic in concern.topics for concern in concerns)


def _is_named(argument: str, error: str) -> bool:
    return re.search(rf"\b{argument.replace('_', '[-_ ]')}\b", error, re.IGNORECASE) is not None
