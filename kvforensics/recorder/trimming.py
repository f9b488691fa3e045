"""Replaces the start of a trace with a checkpoint. Another process does the work, so SGLang keeps its GIL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from .folder import create_in_use
from .settings import PYTHON

MODULE = "kvforensics.folding.trim"
IMPORT_FROM = Path(__file__).parents[2]


class Trim:
    def __init__(self, trace: Path, size: int, keep: int) -> None:
        """Of the trace's first `size` bytes, about the last `keep` stay."""
        self._trace, self._size = trace, size
        self._shorter, self._descriptor = create_in_use(trace.with_name(f".{trace.name}"))  # hidden from a reader
        command = [os.environ.get(PYTHON, sys.executable), "-P", "-m", MODULE, str(trace), str(size), str(keep)]
        environment = os.environ | {"PYTHONPATH": str(IMPORT_FROM), "POLARS_MAX_THREADS": "1"}
        try:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._descriptor,
                stderr=subprocess.DEVNULL,  # in the server's log, a traceback would read as the server's
                env=environment,
                start_new_session=True,
            )
        except OSError:
            self._remove_the_shorter()
            raise

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def put_in_place(self) -> int:
        """Adds what was written meanwhile. Returns the descriptor of the file that is the trace from now on."""
        if self._process.returncode:
            raise ChildProcessError
        with self._trace.open("rb") as longer, open(self._descriptor, "ab", closefd=False) as shorter:
            longer.seek(self._size)
            shutil.copyfileobj(longer, shorter)
        self._shorter.replace(self._trace)
        return self._descriptor

    def discard(self) -> None:
        self._process.kill()
        self._process.wait()
        self._remove_the_shorter()

    def _remove_the_shorter(self) -> None:
        os.close(self._descriptor)
        self._shorter.unlink(missing_ok=True)
