"""The device that a replay runs on. Beside a crashed server the GPU is often full or broken."""

import gc
import re
import resource
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from kvforensics.parsers.errors import InputError
from kvforensics.replay.engine.failures import TooLittleMemoryError, is_a_device_failure

import torch  # isort: skip (after the engine, which silences a warning of its import)

MAX_REASON = 200
T = TypeVar("T")


def check_device(name: str) -> None:
    """Refuses a device that this machine cannot have, before any work is done for it."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise InputError(f"unknown device {name!r}; choose from auto, cpu, cuda, cuda:N")
    if not name.startswith("cuda"):
        return
    has_a_gpu, complaint = _look_for_a_gpu()
    if complaint:
        raise InputError(f"--device {name}: {complaint}; use --device cpu")
    if not has_a_gpu:
        why = "it sees no GPU" if torch.version.cuda or torch.version.hip else "it is a CPU-only build"
        raise InputError(f"--device {name}: torch {torch.__version__} has no CUDA here, as {why}; use --device cpu")
    if (torch.device(name).index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {name}: this machine has {torch.cuda.device_count()} GPU(s); they count from cuda:0"
        )


def _look_for_a_gpu() -> tuple[bool, str | None]:
    """Whether there is one, and if not, torch's complaint. Of a broken driver it only warns."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        has_a_gpu = torch.cuda.is_available()
    return has_a_gpu, _in_one_line(warned[0].message) if warned and not has_a_gpu else None


def run_on(name: str, work: Callable[[torch.device], T]) -> tuple[T, str | None]:
    """The work's result and, if `auto` began it again on the CPU, the reason."""
    has_a_gpu, trouble = _look_for_a_gpu() if name == "auto" else (name != "cpu", None)
    if has_a_gpu:
        try:
            return work(torch.device("cuda" if name == "auto" else name)), None
        except TooLittleMemoryError as error:
            trouble = error.shortfall
        except Exception as error:
            if not is_a_device_failure(error):
                raise
            trouble = _in_one_line(error)
        _give_the_memory_back()
        if name != "auto":
            raise InputError(f"--device {name}: {trouble}; use --device cpu")
    return work(torch.device("cpu")), trouble


def _give_the_memory_back() -> None:
    """A server may be restarting on the GPU."""
    gc.collect()  # an engine and its request tables refer to each other, which keeps their tensors alive
    with suppress(RuntimeError):  # a broken device refuses this too
        torch.cuda.empty_cache()


def _in_one_line(trouble: object) -> str:
    """torch goes on with advice on debugging its kernels and tuning its allocator."""
    first_line = str(trouble).strip().partition("\n")[0].partition(" (Triggered internally")[0]
    return ". ".join(first_line.split(". ")[:2])[:MAX_REASON].rstrip(".")


def free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        return int(torch.cuda.mem_get_info(device.index)[0])
    try:
        available = re.search(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    except OSError:
        return None
    limits = [resource.getrlimit(limit)[0] for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    return min([int(available[1]) << 10, *(limit for limit in limits if limit > 0)]) if available else None


def peak_memory(device: torch.device) -> int:
    """Of the device on CUDA, and of the whole process on CPU."""
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated(device))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
