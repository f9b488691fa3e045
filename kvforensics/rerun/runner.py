"""Runs scenarios in a process that has loaded SGLang, and analyses the trace that each run records."""

import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from site import getuserbase
from types import TracebackType
from typing import Any

from kvforensics.parsers.errors import InputError
from kvforensics.replay.findings import Analysis, Frame, Verdict

from .. import api
from ..recorder.folder import LOG, traces_in
from ..recorder.launch import recording_environment
from .inside.jobs import HOST_LOG, Ended, Ending, Job, Progress, Stop
from .scenario import Scenario, Server

HUNG = "the scheduler hung, never came to rest, or left a request waiting for good"
NO_BATCH = "the scheduler ran no batch"
NO_LIMIT_MB = 1 << 20


@dataclass(frozen=True)
class Run:
    folder: Path  # a recording of its own, until the runner is closed
    analysis: Analysis
    has_hung: bool
    doubt: str | None = None  # why it shows nothing if it has no fault

    @property
    def trouble(self) -> str | None:
        """In a sentence."""
        if self.analysis.findings:
            return f"{self.analysis.findings[0].kind}: {self.analysis.findings[0].summary}"
        if self.analysis.crash:
            return f"crash: {self.analysis.crash.error}"
        return f"hang: {HUNG}" if self.has_hung else None

    @property
    def doubt_as_a_variation(self) -> str | None:
        """One may well abort its only request before that runs."""
        return None if self.doubt == NO_BATCH else self.doubt

    def discard(self) -> None:
        shutil.rmtree(self.folder)


class Runner:
    def __init__(
        self,
        server: Server,
        device: str = "cpu",
        sglang_path: Path | None = None,
        on_progress: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.release = ""  # of the SGLang that was loaded
        self._on_progress = on_progress
        self._server, self._device = server, device
        self.is_a_copy = sglang_path is not None
        if device != "cpu" and server.stages * server.ranks > 1:
            raise InputError("one GPU cannot hold several ranks, which this rerun needs; use --device cpu")
        self._source = _source_in(sglang_path) if sglang_path else None
        if not (self._source or importlib.util.find_spec("sglang")):
            raise InputError("SGLang is not installed here; install kvforensics beside it, or pass --sglang-path")
        self._scratch = tempfile.TemporaryDirectory(prefix="kvforensics-")
        self._root = Path(self._scratch.name)
        self._numbers = itertools.count(1)
        self._host: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, _: object, __: object, ___: TracebackType | None) -> None:
        self._end_the_host()
        self._scratch.cleanup()

    def run(self, scenario: Scenario, what: str = "", notes_passes: bool = False) -> Run:
        """`what` names it in the progress."""
        folder, ended = self._perform(scenario, what, notes_passes, stop=None)
        if not traces_in(folder):
            raise InputError(f"SGLang's scheduler did not start: {_last_error(folder / LOG)}")
        self.release = ended.release
        # Without a death the log holds nothing but a start-up that never finishes.
        analysis = api.analyze(folder if ended.how is Ending.DIED else traces_in(folder))
        if analysis.crash and any(_is_ours(frame, folder / LOG) for frame in analysis.crash.frames[-1:]):
            raise InputError(f"the stand-in model does not fit SGLang {self.release}: {analysis.crash.error}")
        if ended.how is Ending.DIED and not (analysis.crash or analysis.findings):
            raise InputError(f"a rank of the rerun died: {_last_error(folder / LOG)}")
        if ended.how is not Ending.DIED:
            (folder / LOG).rename(folder / f".{LOG}")
        return Run(folder, analysis, ended.how is Ending.HUNG, _doubt(ended, analysis))

    def debug(self, scenario: Scenario, stop: Stop) -> None:
        self._on_progress("")
        self._perform(scenario, "", notes_passes=False, stop=stop)

    def _perform(self, scenario: Scenario, what: str, notes_passes: bool, stop: Stop | None) -> tuple[Path, Ended]:
        if self._host is None:
            self._start_the_host()
        folder = self._root / f"run{next(self._numbers)}"
        folder.mkdir()
        self._channel.send(Job(scenario, folder, notes_passes, stop))
        while isinstance(answer := self._receive(), Progress):
            if what:
                self._on_progress(f"{what}: pass {answer.passes:,} of at most {scenario.until:,}")
        return folder, answer

    def _start_the_host(self) -> None:
        self._on_progress("loading SGLang")
        self._channel, theirs = Pipe()
        command = [sys.executable, "-m", "kvforensics.rerun.inside.host", str(theirs.fileno())]
        self._host = subprocess.Popen(command, cwd=self._root, env=self._environment(), pass_fds=[theirs.fileno()])
        theirs.close()
        self._channel.send((self._server, self._device))
        self._receive()

    def _receive(self) -> Any:
        try:
            return self._channel.recv()
        except (EOFError, OSError):
            raise InputError(f"SGLang could not be set up: {_last_error(self._root / HOST_LOG)}") from None

    def _end_the_host(self) -> None:
        if self._host:
            self._channel.close()  # it then kills its ranks
            with suppress(subprocess.TimeoutExpired):
                self._host.wait(2)
            self._host.kill()
            self._host.wait()

    def _environment(self) -> dict[str, str]:
        """SGLang's variables are the recording's, not the user's, and all its files go into the scratch folder."""
        site = self._root / "site"
        site.mkdir()
        inherited = recording_environment(site, self._root, "sglang", NO_LIMIT_MB)
        environment = {name: value for name, value in inherited.items() if not name.startswith("SGLANG_")}
        paths = [os.path.abspath(path) for path in environment["PYTHONPATH"].split(os.pathsep)]
        environment["PYTHONPATH"] = os.pathsep.join([paths[0], *filter(None, [self._source]), *paths[1:]])
        environment["PYTHONUSERBASE"] = getuserbase()  # which Python would look for in the new home
        return environment | dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(self._root))


def _doubt(ended: Ended, analysis: Analysis) -> str | None:
    if ended.is_blind:
        return "some of the recorder's hooks do not fit this SGLang, so a fault could pass unseen"
    if not ended.batches:
        return NO_BATCH
    return "the pools were not checked at the end of a run" if analysis.verdict == Verdict.INCONCLUSIVE else None


def _source_in(path: Path) -> str:
    """The folder to import from, in a clone or in the package itself."""
    for folder in (path / "python", path, path.parent):
        if (folder / "sglang" / "srt").is_dir() and (folder != path.parent or path.name == "sglang"):
            return str(folder.resolve())
    raise InputError(f"{path} is no copy of SGLang: it has neither python/sglang/srt nor sglang/srt")


def _is_ours(frame: Frame, log: Path) -> bool:
    """A frame outside SGLang keeps only its file's name."""
    return f'/rerun/inside/{frame.file}", line {frame.line},' in log.read_text(errors="replace")


def _last_error(log: Path) -> str:
    text = log.read_text(errors="replace") if log.exists() else ""
    if os.environ.get("KVFORENSICS_DEBUG"):
        sys.stderr.write(text)
    last = next((line.strip() for line in reversed(text.splitlines()) if line.strip()), "it said nothing")
    return f"{last[:300]} (KVFORENSICS_DEBUG=1 shows its log)"
