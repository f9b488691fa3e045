"""An SGLang plugin that notes where the recorder reads a tensor's values.

On a GPU such a read waits for the device, so only Snapshot may do it. WATCH names the file.
"""

import os
import sys

READS = ("tolist", "item", "numpy", "cpu", "__int__", "__bool__", "__index__", "__iter__", "nonzero", "unique")


def note(text):
    with open(os.environ["WATCH"], "a") as file:
        file.write(f"{text}\n")


def watched(read):
    def watcher(*arguments, **named):
        caller = sys._getframe(1).f_code
        if "/kvforensics/" in caller.co_filename:
            note(caller.co_qualname)
        return read(*arguments, **named)

    return watcher


def install():
    import torch

    for name in READS:
        setattr(torch.Tensor, name, watched(getattr(torch.Tensor, name)))
