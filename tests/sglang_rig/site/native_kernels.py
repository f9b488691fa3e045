"""An SGLang plugin for a GPU without SGLang's compiled kernels: the layers run as torch's own operators.

Attention and the allocators keep their Triton kernels. Streams, graphs and the overlap scheduler are as in production.
"""


def install():
    import sgl_kernel.utils

    sgl_kernel.utils.is_arch_support_pdl = lambda: False

    from sglang.srt.layers.utils.multi_platform import MultiPlatformOp

    MultiPlatformOp.dispatch_forward = lambda layer: layer.forward_native

    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.model_executor import forward_batch_info

    # These two would need nvcc.
    memory_pool.can_use_store_cache = lambda _: False
    forward_batch_info.clamp_position = forward_batch_info._clamp_position_native
