"""The server's arguments, variables and shape that bear on scheduling. Only these are written, and only these rerun."""

import os
import re
import sys
from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from .. import fork, host
from ..pools import Pools

Value = bool | int | float | str

# fmt: off
ARGUMENTS = (
    # Sizes
    "context_length", "page_size", "max_total_tokens", "swa_full_tokens_ratio", "max_mamba_cache_size",
    "max_running_requests", "max_queued_requests", "pp_size", "pp_max_micro_batch_size", "pp_async_batch_depth",
    # Batches
    "chunked_prefill_size", "max_prefill_tokens", "prefill_max_requests", "enable_mixed_chunk", "schedule_policy",
    "schedule_conservativeness", "disable_overlap_schedule", "scheduler_recv_interval", "allow_auto_truncate",
    "retraction_policy", "prefill_decode_interval", "prefill_decode_interval_min_bs", "min_free_slots_delay",
    "shortest_prefill_aging_factor", "enable_prefill_delayer", "prefill_delayer_max_delay_passes",
    # Priorities
    "enable_priority_scheduling", "disable_priority_preemption", "abort_on_priority_when_disabled",
    "schedule_low_priority_values_first", "priority_scheduling_preemption_threshold",
    # The tree
    "disable_radix_cache", "radix_eviction_policy", "enable_streaming_session", "enable_session_radix_cache",
    "hybrid_cache_checkpoints_level", "swa_prefix_tails", "mamba_radix_cache_strategy", "mamba_track_interval",
    "mamba_max_states_per_path", "disable_mamba_decode_tracking", "enable_int8_mamba_checkpoint",
    "int8_mamba_ckpt_size", "enable_hierarchical_cache", "hicache_ratio", "hicache_write_policy",
    # Speculation, and prefill and decode apart
    "speculative_num_draft_tokens", "speculative_num_steps", "speculative_eagle_topk",
    "disaggregation_mode", "num_reserved_decode_tokens",
    "disaggregation_decode_enable_radix_cache", "disaggregation_decode_enable_offload_kvcache",
    "disaggregation_decode_extra_slots", "disaggregation_decode_allocation_policy",
)
VARIABLES = (
    *(f"SGLANG_{name}" for name in (
        "CLIP_MAX_NEW_TOKENS_ESTIMATION", "INIT_NEW_TOKEN_RATIO", "MIN_NEW_TOKEN_RATIO_FACTOR",
        "NEW_TOKEN_RATIO_DECAY_STEPS", "RETRACT_DECODE_STEPS", "DECODE_PROJECTION_HEADROOM", "MAX_NEW_TOKENS_LIMIT",
        "REQ_WAITING_TIMEOUT", "REQ_RUNNING_TIMEOUT", "SCHEDULER_MAX_RECV_PER_POLL",
        "DISABLE_CONSECUTIVE_PREFILL_OVERLAP", "DISABLE_OVERLAP_AFTER_PREFILL", "ENABLE_SPEC_V2",
        "ENABLE_UNIFIED_RADIX_TREE", "UNIFIED_RADIX_TREE_CORE_BACKEND", "RADIX_FORCE_MISS", "SWA_EVICTION_INTERVAL",
        "OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS", "OPT_RELEASE_PREFILL_SWA", "OPT_MAMBA_SKIP_DECODE_LOCK",
        "OPT_SWA_EVICT_DROP_PAGE_MARGIN", "OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW", "OPT_SWA_SPLIT_LEAF_ON_INSERT",
        "ENABLE_STRICT_MEM_CHECK_DURING_BUSY", "ENABLE_STRICT_MEM_CHECK_DURING_IDLE",
        "TEST_RETRACT", "TEST_RETRACT_INTERVAL", "TEST_RETRACT_NO_PREFILL_BS",
    )),
    "IN_BATCH_PREFIX_CACHING_CHECK_THRESHOLD", "IN_BATCH_PREFIX_CACHING_DEPRIORITIZE_THRESHOLD",
)
# Of these arguments, only whether they are set is written.
FEATURES = (
    "enable_lmcache", "dllm_algorithm", "enable_hisparse", "enable_unified_cache_external_linker",
    "enable_unified_memory", "enable_pdmux", "enable_lora", "enable_dynamic_chunking", "enable_dp_attention",
    "hicache_storage_backend", "enable_deterministic_inference", "strip_thinking_cache", "radix_cache_backend",
)
# fmt: on
FORMER_NAMES = {"mamba_radix_cache_strategy": "mamba_scheduler_strategy"}
WORD = re.compile(r"[\w-]{1,40}|-?\d{0,20}\.\d{1,20}", re.ASCII)  # a choice or a number; no path, module or host


def is_plain(value: object) -> bool:
    return isinstance(value, bool | int | float) or (isinstance(value, str) and WORD.fullmatch(value) is not None)


def defaults_of(record: type) -> dict[str, Any]:
    """Of a dataclass or a msgspec Struct: SGLang has both. A field with no default has that library's mark for it."""
    if hasattr(record, "__struct_fields__"):
        return {field.name: field.default for field in sys.modules["msgspec"].structs.fields(record)}
    return {name: field.default for name, field in getattr(record, "__dataclass_fields__", {}).items()}


def describe(scheduler: Any, pools: Pools, package: str) -> dict[str, Any]:
    # From 0.5.23 on, what SGLang has made of the arguments is kept beside them.
    views = sys.modules.get(f"{package}.srt.arg_groups.model_override_base")
    resolved = views.resolved_view(scheduler.server_args) if views else scheduler.server_args
    given = {name: getattr(resolved, name, getattr(resolved, FORMER_NAMES.get(name, name), None)) for name in ARGUMENTS}
    defaults = defaults_of(type(scheduler.server_args))
    changed = {name: value for name, value in given.items() if value != defaults.get(name)}
    return {
        "family": "+".join(family for pool, family in (("mamba", "hybrid"), ("swa", "window")) if pool in pools.leaves)
        or "dense",
        "window": getattr(scheduler, "sliding_window_size", None) if "swa" in pools.leaves else None,
        "arguments": _plain(ChainMap(_sizes(scheduler, pools, resolved), changed), ARGUMENTS),
        "variables": _plain(os.environ, VARIABLES),
        "features": _features(scheduler, resolved),
    }


def _plain(values: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Value]:
    return {name: values[name] for name in names if is_plain(values.get(name))}


def _sizes(scheduler: Any, pools: Pools, resolved: Any) -> dict[str, Any]:
    """The arguments that give these pools whatever the model and the memory."""
    size = {name: leaf.size for name, leaf in pools.leaves.items() if hasattr(leaf, "size")}
    tokens = size["kv"]
    sizes = {
        "context_length": scheduler.model_config.context_len,
        "max_running_requests": scheduler.max_running_requests,
        "max_total_tokens": tokens,
        "max_mamba_cache_size": size.get("mamba"),
    }
    # SGLang rounds a product with a ratio down.
    if "swa" in size:
        sizes["swa_full_tokens_ratio"] = min((size["swa"] + 0.5) / tokens, 1.0)
    if host.NAME in size and getattr(resolved, "hicache_size", None):
        sizes["hicache_ratio"] = (size[host.NAME] - 0.5) / tokens
    return sizes


def _features(scheduler: Any, resolved: Any) -> list[str]:
    algorithm = getattr(resolved, "speculative_algorithm", None)
    others = {
        "ngram_speculation": algorithm == "NGRAM",
        "draft_model": algorithm not in (None, "NGRAM"),
        "eagle": algorithm is not None and scheduler.spec_algorithm.is_eagle(),  # as MTP is too
        "embedding_model": not scheduler.is_generation,
        "encoder_decoder_model": getattr(scheduler.model_config, "is_encoder_decoder", False),
        "enable_dp_attention": getattr(scheduler, "attn_dp_enabled", False),
        "fork": fork.is_the_fork(scheduler),
    }
    flags = {name: getattr(resolved, name, None) for name in FEATURES}
    return sorted({name for name, is_on in (*flags.items(), *others.items()) if is_on})
