"""Stands in for what a scheduler expects of its machine: a GPU, pinned memory, cores of its own, and sockets."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from ...recorder.places import find, replace_everywhere
from ..scenario import Server
from . import kernels
from .parts import PACKAGE, nothing, part, replace
from .sockets import socket_for

# Looked up as SGLang loads or starts. With no forward pass, none has any work.
OPERATORS = ("fused_gdn_gating_cpu", "fused_sigmoid_gating_delta_rule_update_cpu", "init_cpu_threads_env", "initialize")
LARGE_BYTES = 16 << 20


def prepare(device: str) -> None:
    """Before SGLang is imported."""
    kind, _, index = device.partition(":")
    if kind == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[int(index or 0)] if visible else index or "0"
        _require_a_gpu()
        return
    os.environ.update(CUDA_VISIBLE_DEVICES="", SGLANG_USE_CPU_ENGINE="1", TRITON_INTERPRET="1")
    kernels.do_without()
    _keep_torch_on_the_cpu()
    kernels.mend_the_interpreter()


def _require_a_gpu() -> None:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError("there is no such GPU; use --device cpu")


def _keep_torch_on_the_cpu() -> None:
    import torch

    def unpinned(make: Any) -> Any:
        return lambda *arguments, pin_memory=False, **named: make(*arguments, **named)

    torch_: Any = torch
    for name in OPERATORS:
        setattr(torch.ops.sgl_kernel, name, nothing)
    torch_.tensor = unpinned(torch.tensor)
    torch_.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    torch_.Tensor.record_stream = torch_.cpu.Stream.synchronize = nothing


@contextmanager
def _untouched_zeros() -> Iterator[None]:
    """A real server's pools and its table of requests take gigabytes, of which a rerun touches little."""
    import torch

    filled: Any = torch.zeros

    def zeros(*size: Any, **named: Any) -> Any:
        like = filled(*size, **named | {"device": "meta", "pin_memory": False})
        if like.nbytes < LARGE_BYTES or str(named.get("device", "cpu")) != "cpu":
            return filled(*size, **named)
        pages = mmap.mmap(-1, like.nbytes, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=like.dtype).view(like.shape)

    with mock.patch.object(torch, "zeros", zeros):
        yield


def stand_in(server: Server, device: str) -> None:
    replace_everywhere(PACKAGE, part("utils.network.get_zmq_socket"), socket_for)
    if writer := find(PACKAGE, "managers.load_snapshot.create_load_snapshot_writer"):  # of a file in /dev/shm
        replace_everywhere(PACKAGE, writer, nothing)
    if device != "cpu":
        return
    scheduler = part("managers.scheduler.Scheduler")
    scheduler.__init__ = _untouched_zeros()(scheduler.__init__)
    counts_stages = find(PACKAGE, "utils.numa_utils.init_threads_binding") is not None
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * server.ranks * (server.stages if counts_stages else 1))
    replace("arg_groups.mamba_hook", _platform_supports_mamba_cache_extra_buffer=lambda: True)
    replace("server_args.ServerArgs", _validate_mamba_extra_buffer=nothing)
