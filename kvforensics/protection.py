"""Refuses an output that is an input. Files are compared by identity, so no link or other spelling gets past."""

import os
import stat
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.reader import read_events
from kvforensics.parsers.text.sources import STDIN, StrPath, find_sources


def check_output(
    path: Path, logs: Iterable[str], formats: Path | None, force: bool, is_ours: Callable[[Path], bool] | None = None
) -> None:
    """Called before the work starts, so that no one waits for a refusal.

    `is_ours` knows the command's earlier output, which may be replaced even where it lies among the logs of a folder.
    """
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it first")
    if not os.path.lexists(path):
        return
    sources = find_sources(logs)
    refuse_inputs(path, [*(source.path for source in sources if not source.optional), *filter(None, [formats])])
    if not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file; name a file")
    if not (is_ours and is_ours(path) and not _reads_as_a_log(path, formats)):
        refuse_inputs(path, [source.path for source in sources])
    if not force:
        raise InputError(f"{path} exists; pass --force to overwrite it")


def refuse_inputs(path: Path, inputs: Iterable[StrPath]) -> None:
    if path.exists() and _is_among(path.stat(), inputs):
        raise InputError(f"{path} is an input, and inputs are never changed; choose another name")


def check_standard_output(logs: Iterable[str], formats: Path | None) -> None:
    """For `>> boot.log`. An empty file has nothing to lose: the shell may just have made it in a folder of logs."""
    try:
        output = os.fstat(sys.stdout.fileno())
    except (OSError, ValueError):  # it is no file
        return
    if stat.S_ISREG(output.st_mode) and output.st_size:
        inputs: list[StrPath] = [*(source.path for source in find_sources(logs)), *filter(None, [formats])]
        if _is_among(output, inputs):
            raise InputError("standard output goes to an input, and inputs are never changed; redirect it elsewhere")


def _is_among(file: os.stat_result, inputs: Iterable[StrPath]) -> bool:
    return any(os.path.samestat(file, status) for status in map(_status, inputs) if status)


def _status(path: StrPath) -> os.stat_result | None:
    try:
        return os.fstat(sys.stdin.fileno()) if path == STDIN else os.stat(path)
    except (OSError, ValueError):
        return None


def _reads_as_a_log(path: Path, formats: Path | None) -> bool:
    try:
        read_events(path, formats)
    except InputError:
        return False
    return True
