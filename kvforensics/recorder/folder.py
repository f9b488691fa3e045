"""A recording's folder, which several nodes may share. No file is overwritten, and none in use is deleted."""

import contextlib
import fcntl
import itertools
import os
import re
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.packed import inputs
from kvforensics.parsers.packed.records import is_gzipped_trace

from .settings import SUFFIX

LOG = "server.log"
FURTHER_LOG = re.compile(r"server-run\d+\.log")
CLAIM = ".kvforensics"  # says that the folder's log is a recording's, though no rank got as far as a trace
SIGN_OF_LIFE = ".kvforensics-running"  # one for each `record`, which touches it until its server ends
QUIET_SECONDS = 60.0  # after which a file's writer is taken for dead; an idle one writes every ten
HEAD_BYTES = 512
TRACE_START = re.compile(rb"\[[^]\n]*\] #KVT \w+ seq=1\b|\Z")
TRACE_END = re.compile(rb"#KVT end seq=\d+ why=exit\n\Z|\d end seq=\d+ why=exit\n.{8}\Z", re.DOTALL)  # format 1, or 2


class Created(NamedTuple):
    path: Path
    descriptor: int  # the file is in use until this is closed


def this_process() -> str:
    """For a file's name."""
    return f"{socket.gethostname()}-{os.getpid()}"


def own_traces() -> str:
    """A pattern for the names of this host's."""
    return f"*-{socket.gethostname()}-*{SUFFIX}"


def create_in_use(wanted: Path) -> Created:
    """A new file of that name, or else with `-run2` and so on: a restarted container has the same process ids."""
    others = (wanted.with_stem(f"{wanted.stem}-run{number}") for number in itertools.count(2))
    for path in itertools.chain([wanted], others):
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND, 0o644)
        except FileExistsError:
            continue
        with contextlib.suppress(OSError):  # some shared file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return Created(path, descriptor)
    raise AssertionError("the names never run out")


def traces_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{SUFFIX}"))


def is_being_recorded(folder: Path, own_sign: Path) -> bool:
    """By another `record`, or by a server that has the plugin's variable."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        now = os.fstat(probe.fileno()).st_mtime  # by the file server's clock
    files = [*folder.glob(f"{SIGN_OF_LIFE}-*"), *traces_in(folder)]
    return any(_is_in_use(path, now) for path in files if path != own_sign and path.is_file())


def _is_in_use(path: Path, now: float) -> bool:
    """A lock may not be seen from another node, so there a recent write counts too."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            file.seek(max(status.st_size - 100, 0))
            is_closed = TRACE_END.search(file.read()) is not None
            is_locked = _is_locked(file.fileno())
    except FileNotFoundError:
        return False
    is_recent = now - status.st_mtime < QUIET_SECONDS and not is_closed
    if is_locked is None:
        return is_recent
    return is_locked or (is_recent and _is_of_another_host(path))


def _is_locked(descriptor: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def _is_of_another_host(path: Path) -> bool:
    names_a_process = re.search(r"-.+-\d+(?:-run\d+)?\.\w+$", path.name) is not None
    return names_a_process and f"-{socket.gethostname()}-" not in path.name


def earlier_recording(folder: Path, command: Sequence[str]) -> list[Path]:
    """The files that a new recording would replace. Refuses if one of them is not provably an earlier one's."""
    traces = traces_in(folder)
    logs = [path for path in sorted(folder.glob("server*.log")) if path.name == LOG or FURTHER_LOG.fullmatch(path.name)]
    named = ["/dev/stdin", *command, *(argument.partition("=")[2] for argument in command)]
    files = [*traces, *sorted(folder.glob(f"*{inputs.SUFFIX}")), *logs]
    for path in files:
        is_a_file = path.is_file() and not path.is_symlink()
        if not (is_a_file and ((traces or (folder / CLAIM).exists()) if path in logs else _is_a_ranks(path))):
            raise InputError(f"{path} was not written by `record`, so it stays; move it, or choose another folder")
        if any(os.path.exists(name) and path.samefile(name) for name in named):
            raise InputError(f"{path} is an input of the command, and inputs are never changed; choose another folder")
    return files


def _is_a_ranks(path: Path) -> bool:
    """It begins as a trace or its inputs do, or its rank died before it wrote one."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    return is_gzipped_trace(head) or inputs.are_gzipped_inputs(head) or TRACE_START.match(head) is not None
