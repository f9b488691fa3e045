"""An SGLang plugin for a draft model on a CPU, beside `speculation_on_cpu` and `no_attention`."""

from types import SimpleNamespace


def install():
    from sglang.srt.arg_groups import speculative_hook
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Backend
    from sglang.srt.speculative import draft_utils, eagle_utils

    def for_each_step(factory):
        backends = [Backend(factory.draft_model_runner) for _ in range(factory.speculative_num_steps)]
        return SimpleNamespace(attn_backends=backends, init_forward_metadata=lambda *_, **__: None)

    draft_utils.DraftBackendFactory.create_decode_backend = for_each_step
    draft_utils.DraftBackendFactory.create_draft_extend_backend = lambda factory: Backend(factory.draft_model_runner)
    eagle_utils._is_cpu, eagle_utils._is_xpu = False, True
    speculative_hook._disable_overlap_schedule_for_cpu = lambda _: None  # a GPU server overlaps
