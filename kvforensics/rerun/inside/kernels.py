"""Lets SGLang be imported with no GPU, whether its compiled kernels are missing or built for CUDA."""

import importlib.abc
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, NoReturn

KERNELS = "sgl_kernel"


class _Absent(type):
    """Any name from the kernels. SGLang imports many, and a scheduler calls none."""

    def __getattr__(cls, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(name, (), {})

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"the kernel {cls.__name__} needs a GPU")


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if name == "torchvision._meta_registrations":
            _declare_vision_operators()
        if name.partition(".")[0] != KERNELS or _is_a_probe():
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: getattr(_Absent(module.__name__, (), {}), name)


def _is_a_probe() -> bool:
    """An import must succeed, but the question whether the package is installed must get its true answer."""
    frame = sys._getframe(2)
    while "importlib._bootstrap" in frame.f_code.co_filename and frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name == "find_spec"


def _declare_vision_operators() -> None:
    """A torchvision for CUDA cannot load its operators beside a torch for the CPU, and looks two of them up."""
    import torch

    for name in ("nms", "qnms"):
        if not hasattr(torch.ops.torchvision, name):
            torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")


def do_without() -> None:
    sys.meta_path.insert(0, _Finder())


def mend_the_interpreter() -> None:
    """Triton 3.6, which comes with SGLang 0.5.14, takes `int` of an array of one element. NumPy 2.4 refuses that."""
    try:
        interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    except ImportError:
        return
    patch: Any = vars(interpreter).get("_patch_lang_tensor")

    def patch_and_mend(tensor: Any, *others: Any) -> None:
        patch(tensor, *others)
        tensor.__index__ = lambda scalar: int(scalar.handle.data.item())

    interpreter._patch_lang_tensor = patch_and_mend
