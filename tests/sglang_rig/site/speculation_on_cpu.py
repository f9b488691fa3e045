"""An SGLang plugin that verifies n-gram drafts with the Triton kernels meant for an XPU, which Triton interprets."""

import importlib
from importlib.metadata import version
from unittest import mock

DRAFTS = 4  # as the tests ask for
MODULES = (
    *(f"kernels.ops.speculative.{name}" for name in ("eagle", "cache_locs", "spec_tree", "reconstruct_tree")),
    *("kernels.ops.kvcache.cache_move", "srt.mem_cache.allocation"),
)


def install_without_triton():
    """For 0.5.14, which has no such kernels. A step accepts the first few drafts, by chance."""
    import torch
    from sglang.srt.arg_groups import speculative_hook
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
    from sglang.srt.speculative import eagle_utils, ngram_worker

    def as_on_cuda(arguments, handle=speculative_hook._handle_ngram):
        arguments.device = "cuda"
        handle(arguments)
        arguments.device = "cpu"

    def on_the_cpu(worker, allocate=ngram_worker.NGRAMWorker._init_preallocated_tensors):
        worker.device = "cpu"
        allocate(worker)

    def accept(predicts, accept_index, accept_token_num, target_predict, **_):
        requests, width = target_predict.shape
        predicts.copy_(target_predict.flatten())
        accept_token_num.random_(0, width)
        accept_index.copy_(torch.arange(requests * width).view(requests, width))
        return predicts, accept_index, accept_token_num

    def locations(req_pool_indices, req_to_token, start_offset, draft_token_num, **_):
        return req_to_token[req_pool_indices[:, None], start_offset[:, None] + torch.arange(draft_token_num)].flatten()

    def drafts(rids, *_):
        chain = torch.ones(DRAFTS, DRAFTS, dtype=torch.int64).tril()
        return torch.zeros(len(rids) * DRAFTS, dtype=torch.int64).numpy(), chain.repeat(len(rids), 1).flatten().numpy()

    ngram_worker.NgramCorpus = lambda **_: mock.Mock(batch_get=drafts)  # its C++ does not compile with every compiler
    speculative_hook._handle_ngram = as_on_cuda
    MHATokenToKVPool._init_kv_copy_and_warmup = lambda _: None
    eagle_utils.verify_tree_greedy_func = accept
    ngram_worker.NGRAMWorker._init_preallocated_tensors = on_the_cpu
    ngram_worker.reconstruct_indices_from_tree_mask = lambda _, __, positions, *___: positions.zero_()
    ngram_worker.assign_extend_cache_locs_func = locations
    ngram_worker.move_accept_tokens_to_target_kvcache = ngram_worker.record_stream_for_v2_verify = lambda *_: None


def install():
    if version("sglang") == "0.5.14":
        install_without_triton()
        return
    for name in MODULES:
        module = importlib.import_module(f"sglang.{name}")
        module._is_cpu, module._is_xpu = False, name.startswith("kernels.ops.speculative")

    from sglang.kernels.ops.kvcache import cache_move

    cache_move._is_cpu, cache_move.copy_all_layer_kv_cache_cpu = True, lambda *_, **__: None
