"""Notices a server that has started and records nothing, while there is still time to start it again."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from .folder import traces_in

LISTENS = (b"Uvicorn running on", b"ready to roll", b"Dummy health check server started")  # the last on further nodes
GRACE_SECONDS = 3.0  # a scheduler begins its trace just after it has told the web server that it is ready
INSTALL = "install kvforensics beside SGLang, and set KVFORENSICS_RECORD to a folder"
IN_A_CONTAINER = f"The server runs in a container: there, {INSTALL} that is mounted."
FORKS_LAUNCHERS = ("flliper.srt.pdflip.launcher", "sglang.srt.weg2.launcher")
# By a word of the command. The first that is there wins.
CURES = {
    **dict.fromkeys(FORKS_LAUNCHERS, f"The fork's launcher gives its ranks a PYTHONPATH of their own: {INSTALL}."),
    "SGLANG_PLUGINS": "The command sets SGLANG_PLUGINS: add kvforensics to that list.",
    "FLLIPER_PLUGINS": "The command sets FLLIPER_PLUGINS: add kvforensics to that list.",
    "PYTHONPATH": f"The command sets PYTHONPATH, which brings the recorder: keep the old value, or {INSTALL}.",
    **dict.fromkeys(("docker", "podman", "kubectl", "apptainer", "singularity", "enroot"), IN_A_CONTAINER),
    **dict.fromkeys(("ray", "--use-ray"), f"Ray's workers have their own environment: on each node, {INSTALL}."),
}
ANY_CURE = (
    "The recorder needs SGLang 0.5.11 or later. If a script sets SGLANG_PLUGINS, add kvforensics to that list. If the "
    f"schedulers run in a container, under Ray or with their own PYTHONPATH, {INSTALL} there."
)


def cure_for(command: Sequence[str]) -> str:
    words = {os.path.basename(word.partition("=")[0]) for argument in command for word in argument.split()}
    return next((cure for word, cure in CURES.items() if word in words), ANY_CURE)


class Silence:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._earlier = set(traces_in(folder))
        self._printed = b""  # the end of it, as a line may come in two pieces
        self._due: float | None = None
        self.was_told = False

    @property
    def lasts(self) -> bool:
        return self._earlier.issuperset(traces_in(self._folder))

    def reason(self, command: Sequence[str], has_failed: bool) -> str:
        """Once the server has ended. Most often its start failed, and a list of cures would only mislead."""
        cure, has_listened = cure_for(command), self._due is not None
        if has_failed and not has_listened and cure == ANY_CURE:
            return "the server failed before it was up. If it did run requests, its schedulers lack the recorder."
        return f"the scheduler never ran, or it did not load the recorder. {cure}"

    def is_news_after(self, output: bytes) -> bool:
        """True once, when the server has listened for a moment and there is no trace."""
        if self._due is None:
            self._printed = self._printed[-100:] + output
            if any(words in self._printed for words in LISTENS):
                self._due = time.monotonic() + GRACE_SECONDS
        elif time.monotonic() > self._due:
            self._due = float("inf")
            self.was_told = self.lasts
            return self.was_told
        return False
