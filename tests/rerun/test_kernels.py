"""What lets SGLang's Triton kernels run in a rerun."""

import sys
from types import ModuleType, SimpleNamespace

import torch

from kvforensics.rerun.inside import kernels


def test_a_scalar_of_an_old_interpreter_can_bound_a_loop(monkeypatch):
    def refuse(_):
        raise TypeError("only 0-dimensional arrays can be converted to Python scalars")

    class Scalar:
        handle = SimpleNamespace(data=torch.tensor([3]))

    interpreter = ModuleType("interpreter")
    interpreter._patch_lang_tensor = lambda tensor, _: setattr(tensor, "__index__", refuse)
    monkeypatch.setitem(sys.modules, "triton.runtime.interpreter", interpreter)
    kernels.mend_the_interpreter()
    interpreter._patch_lang_tensor(Scalar, "a scope")
    assert list(range(Scalar())) == [0, 1, 2]
