"""What the commands are given. It loads nothing, since --help needs it and the usual call does too."""

from enum import StrEnum
from pathlib import Path
from typing import NamedTuple


class View(StrEnum):
    TEXT = "text"
    MARKDOWN = "markdown"
    JSON = "json"


class ExitOn(StrEnum):
    PROVEN = "proven"
    ANY = "any"


class Inputs(NamedTuple):
    logs: list[str]
    formats: Path | None = None
    boot: int | str | None = None
