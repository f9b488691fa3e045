"""Reads what the inputs have gained, and analyses it."""

import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.formats.table import load_formats
from kvforensics.parsers.packed import inputs
from kvforensics.parsers.packed.records import MAGIC
from kvforensics.parsers.reader import read_events
from kvforensics.parsers.text.sources import STDIN, Source, find_sources
from kvforensics.replay.analysis import Case, open_cases, summarize
from kvforensics.replay.crash.startup import phase_of
from kvforensics.replay.findings import Analysis, Crash, Finding, Phase

from ..folding.reading import NO_FOCUS
from . import glances
from .news import Memory
from .sentinels import Sentinel, Sentinels
from .tails import Gain, Tail, refuse_what_cannot_grow
from .windows import Window

WINDOW_BYTES = 8 << 20  # of all logs together
MIN_WINDOW_BYTES = 256 << 10
TRACE_BYTES = 4 << 20  # of one trace in one turn, so that ranks are read side by side
CALM_SECONDS = 30.0  # after which routine lines are analysed all the same
TELLING_BYTES = 32  # by which a trace is told from a log
ONLY_THE_END = "Only the last {:,} KiB of a log were checked at a time. `kvforensics analyze` reads it whole."


@dataclass
class _Followed:
    tail: Tail
    start: bytes = b""  # until it is known what it is
    reader: Window | Sentinel | None = None
    is_ignored: bool = False
    has_caught_up: bool = False


class Watcher:
    def __init__(
        self, paths: Sequence[str], formats: Path | None = None, among: str = "*", shows_ranks: bool = False
    ) -> None:
        """`among` is a pattern for the names of a folder's files. With `shows_ranks`, `ranks` is kept up to date."""
        load_formats(formats)  # a mistake in it is told at once
        for path in paths:
            refuse_what_cannot_grow(path)
        self._skips_routine = not shows_ranks and formats is None
        self._calm_until = 0.0  # up to this time routine lines are not analysed
        self.is_behind = False  # there is more to read at once
        self._folders = [path for path in paths if os.path.isdir(path)]
        self._formats, self._among = formats, among
        self._followed = {path: _Followed(Tail(path)) for path in paths if path not in self._folders}
        self._scratch = tempfile.TemporaryDirectory(prefix="kvforensics-")
        self._seen: set[tuple[int, int]] = set()  # the files that are followed, or were under another name
        self._windows: list[Window] = []
        self._sentinels = Sentinels()
        self._of_the_logs, self._memory = Memory(), Memory()
        self._glances: list[glances.Glance] = []

    def close(self) -> None:
        for followed in self._followed.values():
            followed.tail.close()
        self._scratch.cleanup()

    @property
    def has_ended(self) -> bool:
        return not self._folders and all(each.tail.has_ended for each in self._followed.values())

    @property
    def ranks(self) -> list[glances.Glance]:
        """A trace knows better than a log, and a later trace better than an earlier one."""
        traces = sorted(self._sentinels.all, key=lambda trace: trace.time)
        return list({each.rank: each for each in (*self._glances, *map(glances.of_a_trace, traces))}.values())

    def update(self) -> list[Finding | Crash]:
        """What is new since the last call."""
        self._read()
        may_have_news = any(map(self._may_hold_news, self._windows))
        try:
            of_the_logs = self._analyse(with_traces=False) if may_have_news else None
        except InputError:  # they hold no line of SGLang's yet
            of_the_logs = None
        if not self._sentinels.all:
            return list(self._memory.news_in(of_the_logs)) if of_the_logs else []
        logs_have_news = of_the_logs is not None and list(self._of_the_logs.news_in(of_the_logs))
        with suppress(InputError):  # a trace was deleted
            if self._sentinels.have_news() or logs_have_news:
                return list(self._memory.news_in(self._analyse(with_traces=True)))
        return []

    def _may_hold_news(self, window: Window) -> bool:
        if not window.unsaved_bytes:
            return False
        if window.has_unusual_lines or time.monotonic() >= self._calm_until:
            return True
        return window.has_lines_to_compare and not self._sentinels.all  # or else the traces are compared

    def finish(self) -> tuple[list[Finding | Crash], Analysis]:
        """The last news, and the verdict."""
        self._read()
        for followed in self._followed.values():
            if followed.start:
                self._begin(followed)
        last = self._analyse(with_traces=True, is_final=True)
        news = list(self._memory.news_in(last))
        return news, self._memory.completed(last)

    # Reading

    def _read(self) -> None:
        self.is_behind = False
        for followed in self._followed.values():
            self._read_from(followed)
        for source in self._new_files():
            with suppress(InputError):  # it is gone again
                self._followed[source.path] = _Followed(Tail(source.path))
                self._read_from(self._followed[source.path])

    def _new_files(self) -> Iterator[Source]:
        """A log that was rotated away has a new name, and its lines are known."""
        for folder in self._folders:
            with suppress(InputError, OSError):  # it is empty, or a file has just gone
                for source in find_sources([folder]):
                    status = os.stat(source.path)
                    is_new = source.path not in self._followed and (status.st_dev, status.st_ino) not in self._seen
                    if is_new and Path(source.path).match(self._among):
                        yield source

    def _read_from(self, followed: _Followed) -> None:
        """No more than half a window, so that every line is analysed with those before it."""
        taken = 0
        self._seen.add((followed.tail.status.st_dev, followed.tail.status.st_ino))
        while not followed.is_ignored and (gain := followed.tail.read()):
            self._take(followed, gain)
            taken += len(gain.data)
            is_a_trace = isinstance(followed.reader, Sentinel)
            skips_to_the_end = followed.tail.is_a_file and not (followed.has_caught_up or is_a_trace)
            if taken >= (TRACE_BYTES if is_a_trace else self._window_bytes // 2) and not skips_to_the_end:
                self.is_behind = True
                return
        followed.has_caught_up = True

    @property
    def _window_bytes(self) -> int:
        return max(WINDOW_BYTES // max(len(self._windows), 1), MIN_WINDOW_BYTES)

    def _take(self, followed: _Followed, gain: Gain) -> None:
        if followed.reader is None:
            followed.start += gain.data
            if len(followed.start) >= TELLING_BYTES:
                self._begin(followed)
        elif gain.begins_a_file:
            followed.reader.begin_a_file()
        elif isinstance(followed.reader, Window):
            followed.reader.add(gain.data, self._window_bytes)
        else:
            self._sentinels.add(followed.reader, gain.data)

    def _begin(self, followed: _Followed) -> None:
        path, start, followed.start = followed.tail.path, followed.start, b""
        if start.startswith(MAGIC.encode()) and followed.tail.is_a_file:
            followed.reader = Sentinel(path)
            self._sentinels.all.append(followed.reader)
        elif start.startswith(inputs.START.encode()):
            followed.is_ignored = True
            return
        else:
            followed.reader = Window(Source(path).name, self._place_for_a_copy(path))
            self._windows.append(followed.reader)
        self._take(followed, Gain(start))

    def _place_for_a_copy(self, path: str) -> Path:
        """Names tell which files are of one log or one server, so they stay."""
        folder, name = os.path.split(os.path.abspath("stdin" if path == STDIN else path))
        return Path(self._scratch.name, f"{hash(folder):x}", name.lstrip("."))

    # Analysing

    def _analyse(self, with_traces: bool, is_final: bool = False) -> Analysis:
        for window in self._windows:
            window.save(is_final)
        logs = [self._scratch.name] if any(window.copy.exists() for window in self._windows) else []
        traces = [trace.path for trace in self._sentinels.all if with_traces and os.path.exists(trace.path)]
        if not (logs or traces):
            raise InputError("no line came in; give a server's log or the folder of its recording")
        try:
            events = read_events([*logs, *traces], self._formats, fold=NO_FOCUS.fold)
        except InputError as error:
            raise InputError(self._with_own_names(str(error))) from None
        for window in self._windows:
            events = window.as_in_the_log(events)
        cases = open_cases(events)
        if not with_traces:
            latest = max(cases, key=lambda case: case.boot.number)
            self._glances = list(glances.of_a_log(latest.boot))
            self._calm_until = time.monotonic() + CALM_SECONDS if self._skips_routine and self._is_calm(latest) else 0.0
        return self._with_the_cut_noted(summarize(events, cases))

    def _is_calm(self, case: Case) -> bool:
        """Where a log's ranks are compared, the mere passing of time turns one's lag into a hang."""
        is_compared = case.result.compared > 0 and not self._sentinels.all
        return phase_of(case.boot) == Phase.SERVING and not (case.findings or case.crash or is_compared)

    def _with_own_names(self, message: str) -> str:
        for window in self._windows:
            message = message.replace(str(window.copy), window.name)
        return message

    def _with_the_cut_noted(self, analysis: Analysis) -> Analysis:
        if not any(window.dropped for window in self._windows):
            return analysis
        spots = (ONLY_THE_END.format(self._window_bytes >> 10), *analysis.coverage.blind_spots)
        return replace(analysis, coverage=replace(analysis.coverage, blind_spots=spots))
