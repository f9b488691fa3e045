"""Loads SGLang once, and forks new ranks for each run: loading takes most of a short run's time.

usage: python -m kvforensics.rerun.inside.host DESCRIPTOR
"""

import ctypes
import functools
import gc
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from ...recorder.folder import LOG
from ..scenario import Server
from .driver import Status
from .jobs import HOST_LOG, Ended, Ending, Job, Progress
from .loading import Loaded, load

Loader = Callable[[], Loaded]

POLL_SECONDS = 0.02
REPORT_SECONDS = 0.2
START_SECONDS = 300.0
HANG_SECONDS = 30.0  # with no pass on any rank
LAST_WORDS_SECONDS = 1.0  # for the other ranks, after one has died


def main(channel: Connection) -> None:
    terminal = os.dup(sys.stderr.fileno())
    _print_to(Path(HOST_LOG))
    signal.signal(signal.SIGQUIT, signal.SIG_IGN)  # by which a rank tells its parent that it has failed
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the runner, or for the debugger
    server, device = channel.recv()
    loader = functools.cache(lambda: _load(server, device))
    if device == "cpu":  # CUDA does not survive a fork, so there each run loads for itself
        loader()
    channel.send(Progress(0))
    with suppress(EOFError, BrokenPipeError):
        while True:
            channel.send(_perform(channel.recv(), loader, channel, terminal))


def _load(server: Server, device: str) -> Loaded:
    """SGLang collects garbage as it starts and at each flush. Leaving out all this saves a third of a short run."""
    gc.disable()
    loaded = load(server, device)
    gc.freeze()
    gc.enable()
    return loaded


def _print_to(log: Path) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
        os.dup2(descriptor, stream.fileno())
    os.close(descriptor)


def _perform(job: Job, loader: Loader, channel: Connection, terminal: int) -> Ended:
    server = job.scenario.server
    places = [(stage, rank) for stage in range(server.stages) for rank in range(server.ranks)]
    statuses = [Status.from_buffer(mmap.mmap(-1, ctypes.sizeof(Status))) for _ in places]
    ranks = []
    try:
        for place, status in zip(places, statuses, strict=True):
            if (pid := os.fork()) == 0:
                channel.close()
                _be_a_rank(job, loader, place, status, terminal)
            ranks.append(pid)
        how = _watch(ranks, statuses, channel, is_debugged=job.stop is not None)
        return Ended(
            how, statuses[0].release.decode(), statuses[0].batches, any(status.is_blind for status in statuses)
        )
    finally:
        for pid in ranks:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def _be_a_rank(job: Job, loader: Loader, place: tuple[int, int], status: Status, terminal: int) -> NoReturn:
    try:
        _print_to(job.folder / LOG)
        loader().run_a_rank(job, place, status, terminal)
    except Exception:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(1)


def _has_died(pid: int) -> bool:
    """It stays a zombie, so that its id is ours until it is killed."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _watch(ranks: list[int], statuses: list[Status], channel: Connection, is_debugged: bool) -> Ending:
    passes, deadline, reports_at = 0, time.monotonic() + START_SECONDS, 0.0
    while not all(status.has_ended for status in statuses):
        if channel.poll(POLL_SECONDS):
            raise EOFError  # the runner says nothing meanwhile, so it has gone
        now, latest = time.monotonic(), min(status.passes for status in statuses)
        if any(map(_has_died, ranks)):
            time.sleep(LAST_WORDS_SECONDS if len(ranks) > 1 else 0)
            return Ending.DIED
        if latest > passes:
            passes, deadline = latest, now + HANG_SECONDS
        elif now > deadline and not is_debugged:
            return Ending.HUNG
        if now > reports_at:
            reports_at = now + REPORT_SECONDS
            channel.send(Progress(passes))
    return Ending.HUNG if any(status.is_restless for status in statuses) else Ending.SETTLED


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
    os._exit(0)  # SGLang takes seconds to unload
