"""What an analysis returns. Terminal, JSON and HTML are views of these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from typing import Any

SCHEMA = 1
PROVEN, SUSPECTED = "proven", "suspected"
TOO_MANY = ("double_free", "aliasing", "surplus")  # the kinds that count an id twice
EXIT_CODES = {"clean": 0, "defect": 1, "crash": 1, "inconclusive": 3}
INTERNAL = {"internal": True}  # positions in the event table, which mean nothing to a reader of the JSON


@dataclass(frozen=True, kw_only=True)
class Evidence:
    role: str
    rank: str | None
    file: str
    line: int
    time: datetime | None
    text: str
    step: int | None = None
    row: int | None = field(default=None, metadata=INTERNAL)


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    detail: str | None = None
    certainty: str = PROVEN
    owner_certainty: str | None = None
    caused_by: int | None = None
    boot: int
    ranks: tuple[str, ...]
    groups: tuple[tuple[str, ...], ...] | None = None
    pool: str | None = None
    slots: tuple[int, ...] = ()
    rids: tuple[str, ...] = ()
    amount: int | None = None
    file: str
    line: int
    time: datetime | None
    step: int | None = None
    batch: int | None = None
    site: str | None = None
    summary: str
    blind_spot: str | None = None  # what keeps a suspected finding or owner from being proven
    evidence: tuple[Evidence, ...]
    row: int = field(metadata=INTERNAL)
    # For each rank, the row from which its state shows the fault.
    anchors: Mapping[str, int] = field(metadata=INTERNAL)
    # Too weak to stand alone: reported only where it explains a proven finding or a crash.
    hint: bool = field(default=False, metadata=INTERNAL)


@dataclass(frozen=True, kw_only=True)
class Crash:
    cause: str
    origin: tuple[str, ...]
    victims: tuple[str, ...]
    file: str
    line: int
    time: datetime | None
    error: str
    explanation: str
    row: int = field(metadata=INTERNAL)


@dataclass(frozen=True, kw_only=True)
class Coverage:
    lines: int
    events: int
    malformed: int
    ranks: tuple[str, ...]
    steps_compared: int
    steps_agreed: int
    operations: int
    blind_spots: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class BootSummary:
    boot: int
    verdict: str
    files: tuple[str, ...]
    ranks: tuple[str, ...]
    start: datetime | None
    end: datetime | None
    crash: Crash | None


@dataclass(frozen=True, kw_only=True)
class Analysis:
    schema: int = SCHEMA
    verdict: str
    findings: tuple[Finding, ...]
    crash: Crash | None
    coverage: Coverage
    boots: tuple[BootSummary, ...]

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return dict(plain(self))


def plain(value: Any) -> Any:
    """Dataclasses, tuples and times as the types of JSON."""
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value) if not f.metadata.get("internal")}
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, datetime):
        return value.isoformat(timespec="milliseconds" if value.microsecond else "seconds")
    return value
