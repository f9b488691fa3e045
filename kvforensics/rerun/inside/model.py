"""A tiny model of the recorded one's family. SGLang builds its pools for it, and it is never run."""

import pkgutil
from collections.abc import Iterator
from typing import Any
from unittest import mock

from ..scenario import Server
from .parts import module

# fmt: off
DENSE = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "hidden_act": "silu",
    "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16,
    "vocab_size": 512, "bos_token_id": 1, "eos_token_id": 2,
}
HYBRID = {
    "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2,
    "linear_num_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64, "partial_rotary_factor": 0.5,
}
# fmt: on
MODULES = {"dense": "llama", "window": "llama", "hybrid": "qwen3_next"}
DEFAULT_CONTEXT = 4096


def config_of(server: Server) -> dict[str, Any]:
    """Each stage gets one layer of either kind."""
    window = {"is_hybrid_swa": True, "hybrid_layer_pattern": [1, 0] * server.stages, "sliding_window": server.window}
    sizes = {
        "num_hidden_layers": 2 * server.stages,
        "max_position_embeddings": server.arguments.get("context_length", DEFAULT_CONTEXT),
    }
    of_the_family: dict[str, dict[str, Any]] = {"dense": {}, "window": window, "hybrid": HYBRID}
    return DENSE | sizes | of_the_family[server.family]


def load(server: Server) -> None:
    """SGLang would import all its models, which takes longer than all the rest."""
    list_modules = pkgutil.iter_modules

    def only_the_stand_in(path: Any = None, prefix: str = "") -> Iterator[pkgutil.ModuleInfo]:
        is_of_models = prefix.endswith(".srt.models.")
        return (each for each in list_modules(path, prefix) if not is_of_models or each.name == prefix + wanted)

    wanted = MODULES[server.family]
    with mock.patch.object(pkgutil, "iter_modules", only_the_stand_in):
        module("models.registry")
