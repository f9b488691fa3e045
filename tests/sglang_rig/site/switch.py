"""An SGLang plugin for the benchmark. At each flush it takes the recorder's hooks out or puts them back.

They are out, and the writer sleeps, while the file `off` exists in the server's folder.
"""

import inspect
import sys
from pathlib import Path


def is_the_recorders(value):
    code = value.__code__ if inspect.isfunction(value) else None
    return type(value).__module__ == "kvforensics.recorder.hooks" or (code and "/recorder/" in code.co_filename)


def hooks_in_sglang():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sglang.srt")]
    classes = {value for module in modules for value in vars(module).values() if inspect.isclass(value)}
    for owner in (*modules, *classes):
        yield from ((owner, name, value) for name, value in vars(owner).items() if is_the_recorders(value))


def install():
    from sglang.srt.managers.scheduler import Scheduler

    from kvforensics.recorder.writer import FLUSH_SECONDS as flush_seconds

    flush_cache, hooks = Scheduler.flush_cache, []

    def switch_and_flush(*arguments, **named):
        hooks[:] = hooks or hooks_in_sglang()
        is_off = Path("off").exists()
        recorder = sys.modules["kvforensics.recorder.hooks"]
        sys.modules["kvforensics.recorder.writer"].FLUSH_SECONDS = 600 if is_off else flush_seconds
        recorder._current.writer.hurry()
        for owner, name, hook in hooks:
            if not is_off:
                setattr(owner, name, hook)
            elif inspect.isfunction(hook):
                setattr(owner, name, inspect.unwrap(hook, stop=lambda function: not is_the_recorders(function)))
            elif name in vars(owner):
                delattr(owner, name)
        return flush_cache(*arguments, **named)

    Scheduler.flush_cache = switch_and_flush
