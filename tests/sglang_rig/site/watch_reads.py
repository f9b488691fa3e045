"""An SGLang plugin that notes on which thread the recorder reads a tensor's values.

On a GPU such a read waits for the device. WATCH names the file.
"""

import os
import sys
import threading

READS = ("tolist", "item", "numpy", "cpu", "__int__", "__bool__", "__index__", "__iter__", "nonzero", "unique")


def note(text):
    with open(os.environ["WATCH"], "a") as file:
        file.write(f"{text}\n")


def watched(name, read):
    def watcher(*arguments, **named):
        caller = sys._getframe(1).f_code.co_filename
        if "/kvforensics/" in caller:
            note(f"{name} on the {'scheduler' if threading.current_thread() is threading.main_thread() else 'writer'}")
        return read(*arguments, **named)

    return watcher


def install():
    import torch

    for name in READS:
        setattr(torch.Tensor, name, watched(name, getattr(torch.Tensor, name)))
