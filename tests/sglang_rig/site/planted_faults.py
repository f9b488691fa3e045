"""An SGLang plugin that plants one fault and writes down where. The recorder knows nothing of it.

PLANT=<fault>:<rank or all>:<n> strikes at the nth chance. PLANT_TRUTH is the folder for `<rank>.json`.
The fault `forget` needs neither rank nor n: it skips the whole release of the request named `forgotten`.
"""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace

FAULT, RANKS, NTH = (os.environ.get("PLANT") or "::0").split(":")
# A leak on one rank may make the very next batches differ. Gloo then aborts that rank, and its trace lacks the leak.
SLOW_BATCHES = 3


class Plant:
    def __init__(self):
        self.chances = 0
        self.batches = 0
        self.prefills = 0
        self.releasing = None
        self.slow_batches = 0

    def strikes(self, fault, req, **facts):
        import torch.distributed

        rank = torch.distributed.get_rank()
        if fault != FAULT or req is None or RANKS not in ("all", str(rank)):
            return False
        self.chances += 1
        if self.chances == int(NTH):
            truth = {"rid": req.rid, "batch": self.batches, "step": self.prefills, **facts}
            Path(os.environ["PLANT_TRUTH"], f"{rank}.json").write_text(json.dumps(truth))
            self.slow_batches = SLOW_BATCHES if fault == "skip_kv_free" else 0
        return self.chances == int(NTH)

    def extend(self, original, batch):
        self.prefills += 1
        return self.decode(original, batch)

    def decode(self, original, batch):
        self.batches += 1
        if self.strikes("device_assert", batch.reqs[0]):
            index_out_of_bounds_on_the_gpu()
        prepared = original(batch)
        if self.slow_batches:
            self.slow_batches -= 1
            time.sleep(0.5)  # the recorder writes meanwhile
        return prepared

    def release(self, original, req, *arguments, **named):
        if FAULT == "forget" and req.rid == "forgotten":
            return None
        self.releasing = req if req.finished() else None
        try:
            return original(req, *arguments, **named)
        finally:
            self.releasing = None

    def free_kv(self, original, allocator, ids):
        if ids.numel() and self.strikes("skip_kv_free", self.releasing):
            return None
        if ids.numel() and self.strikes("double_free", self.releasing):
            original(allocator, ids)
        return original(allocator, ids)

    def free_mamba(self, original, allocator, ids, **named):
        return None if self.strikes("skip_mamba_free", self.releasing) else original(allocator, ids, **named)

    def free_host(self, original, group, ids, **named):
        """An eviction from the host pool has no request."""
        skips = self.strikes("skip_host_free", SimpleNamespace(rid=None), tokens=len(ids))
        return len(ids) if skips else original(group, ids, **named)

    def unlock(self, original, cache, node, *arguments, **named):
        if FAULT != "skip_unlock":  # the path of a node on the host makes the Rust core panic
            return original(cache, node, *arguments, **named)
        cached = len(cache.path_device_indices(node)) if isinstance(node, int) else node.parent is not None
        if cached and self.strikes("skip_unlock", self.releasing):
            return None
        return original(cache, node, *arguments, **named)

    def match(self, original, cache, params):
        from sglang.srt.mem_cache.base_prefix_cache import EvictParams

        if FAULT == "evict" and cache.evictable_size() and self.strikes("evict", params.req):
            make_room(cache, EvictParams(num_tokens=1), params.req)
        return original(cache, params)


def index_out_of_bounds_on_the_gpu():
    """The host learns of it at a later call, and from then on every call fails."""
    import torch

    torch.zeros(1, device="cuda")[torch.full((1,), 7, device="cuda")]


def make_room(cache, params, req):
    cache.evict(params)


def swap_cache(original, scheduler):
    """Not a fault: the tree becomes a class that nobody has seen."""
    scheduler.tree_cache.__class__ = type("HomeMadeCache", (type(scheduler.tree_cache),), {})
    return original(scheduler)


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    plant = Plant()
    hooks = {
        "managers.schedule_batch.ScheduleBatch.prepare_for_extend": plant.extend,
        "managers.schedule_batch.ScheduleBatch.prepare_for_decode": plant.decode,
        "mem_cache.common.release_kv_cache": plant.release,
        "mem_cache.allocator.token.TokenToKVPoolAllocator.free": plant.free_kv,
        "mem_cache.allocator.mamba.MambaSlotAllocator.free": plant.free_mamba,
    }
    for tree in ("radix_cache.RadixCache", "unified_radix_cache.UnifiedRadixCache"):
        hooks |= {f"mem_cache.{tree}.dec_lock_ref": plant.unlock, f"mem_cache.{tree}.match_prefix": plant.match}
    if FAULT == "skip_host_free":
        hooks["mem_cache.pool_host.group.HostPoolGroup.free"] = plant.free_host
    if FAULT == "unknown_cache":
        hooks["managers.scheduler.Scheduler.run_event_loop"] = swap_cache
    for path, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{path}", hook, HookType.AROUND)
