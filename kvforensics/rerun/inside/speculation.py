"""Lets SGLang's n-gram speculation be set up with no GPU and no compiler. `forward` answers for its worker."""

from typing import Any
from unittest import mock

from ...recorder.places import find, replace_everywhere
from ..scenario import Server
from .parts import PACKAGE, module, nothing, part, replace

# By release
ASSIGNERS = ("mem_cache.allocation", "speculative.triton_ops.cache_locs")


def arguments_of(server: Server) -> dict[str, Any]:
    """A step reserves room by the drafts' steps and breadth. `forward` reads nothing of their shape."""
    if not server.speculates:
        return {}
    breadth = server.arguments.get("speculative_eagle_topk", 1 if "draft_model" in server.features else None)
    if server.arguments.get("page_size", 1) != 1:  # then SGLang takes only a chain
        breadth = 1
    return {"speculative_algorithm": "NGRAM"} | ({"speculative_ngram_max_bfs_breadth": breadth} if breadth else {})


def stand_in(server: Server, device: str) -> None:
    if not server.speculates:
        return
    module("speculative.ngram_worker").NgramCorpus = mock.Mock()  # the recording says what each step accepts
    if "eagle" in server.features:
        _key_the_tree_by_pairs()
    if device != "cpu":
        return
    replace("arg_groups.speculative_hook", _disable_overlap_schedule_for_cpu=nothing)  # a GPU server overlaps
    replace("speculative.ngram_worker.NGRAMWorker", _init_preallocated_tensors=nothing)
    replace("mem_cache.memory_pool.MHATokenToKVPool", _init_kv_copy_and_warmup=nothing)
    for assigner in filter(None, (find(PACKAGE, f"{path}.assign_req_to_token_pool_func") for path in ASSIGNERS)):
        replace_everywhere(PACKAGE, assigner, _assign)
    if not find(PACKAGE, "arg_groups.model_override_base.resolved_view"):
        _pass_the_check_for_cuda()


def _key_the_tree_by_pairs() -> None:
    """EAGLE's cache of a token depends on the next one too, so a prefix matches one token less."""
    parameters = part("mem_cache.cache_init_params.CacheInitParams")
    build = parameters.__init__
    parameters.__init__ = lambda own, *arguments, **named: build(own, *arguments, **named | {"is_eagle": True})


def _assign(rows: Any, table: Any, starts: Any, ends: Any, locations: Any, _: int) -> None:
    """Writes each request's new locations into its row, as the kernel does."""
    taken = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=True):
        table[row, start:end] = locations[taken : taken + end - start]
        taken += end - start


def _pass_the_check_for_cuda() -> None:
    """Which older releases make as they read their arguments."""
    handle = find(PACKAGE, "arg_groups.speculative_hook._handle_ngram")

    def handle_as_on_cuda(server_args: Any) -> None:
        with mock.patch.object(server_args, "device", "cuda"):
            handle(server_args)

    replace("arg_groups.speculative_hook", _handle_ngram=handle_as_on_cuda)
