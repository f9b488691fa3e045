"""Stands in for copies that leave the device: to the host, to storage, and between prefill and decode.

The pools' slots and the tree stay real. No bytes move, and no peer is ever called.
"""

from typing import Any

from ..scenario import Server
from .parts import module, nothing, replace

# The fields of a request that SGLang's own fake transfer serves. The host is its mark for that, and nobody's address.
NO_PEER = {"bootstrap_host": "2.2.2.2", "bootstrap_port": 1, "bootstrap_room": 1}
HOST_POOLS = (
    *("mem_cache.pool_host.mha.MHATokenToKVPoolHost", "mem_cache.pool_host.mamba.MambaPoolHost"),
    *("mem_cache.memory_pool_host.MHATokenToKVPoolHost", "mem_cache.memory_pool_host.MambaPoolHost"),  # up to 0.5.14
)


def is_disaggregated(server: Server) -> bool:
    return server.arguments.get("disaggregation_mode", "null") != "null"


def _has_a_host_pool(server: Server) -> bool:
    return is_disaggregated(server) or "enable_hierarchical_cache" in server.arguments


def arguments_of(server: Server) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    if _has_a_host_pool(server):
        layout = "page_first_direct" if server.family == "hybrid" else "layer_first"
        arguments |= {"hicache_io_backend": "direct", "hicache_mem_layout": layout}
    if "hicache_storage_backend" in server.features:
        arguments["hicache_storage_backend"] = "file"
    if is_disaggregated(server):  # with the fake one by name, SGLang refuses a tree
        arguments["disaggregation_transfer_backend"] = "nixl"
    return arguments


def stand_in(server: Server) -> None:
    if _has_a_host_pool(server):
        replace("mem_cache.pool_host.common", _cuda_host_register=nothing)
        for path in HOST_POOLS:
            replace(path, load_to_device_per_layer=nothing, backup_from_device_all_layer=nothing)
    if is_disaggregated(server):
        fake, nixl = module("disaggregation.fake"), module("disaggregation.nixl")
        fake.FakeKVManager.deferred_bootstrap = None
        nixl.NixlKVManager, nixl.NixlKVSender = fake.FakeKVManager, fake.FakeKVSender
        nixl.NixlKVReceiver, nixl.NixlKVBootstrapServer = fake.FakeKVReceiver, nothing
