"""What the runner and its host say to each other."""

from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from ..scenario import Scenario

HOST_LOG = "host.log"


class Stop(NamedTuple):
    """Where the debugger opens."""

    stage: int
    rank: int
    at: int  # a pass


class Job(NamedTuple):
    scenario: Scenario
    folder: Path
    notes_passes: bool  # each rank writes to `passes_file` the `seq` with which each pass begins
    stop: Stop | None


class Progress(NamedTuple):
    passes: int


class Ending(Enum):
    SETTLED = auto()
    DIED = auto()
    HUNG = auto()


class Ended(NamedTuple):
    how: Ending
    release: str  # of the SGLang that ran
    batches: int
    is_blind: bool  # some of the recorder's hooks did not fit it


def passes_file(folder: Path, stage: int, rank: int) -> Path:
    return folder / f".passes-{stage}-{rank}"
