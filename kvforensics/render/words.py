"""Wording that the terminal, Markdown and the report share."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from kvforensics.replay.findings import PROVEN, Analysis, Crash, Evidence, Finding
from kvforensics.replay.names import ID_NOUNS, UNITS, counted, spell_duration, spell_ids, spell_ranks
from kvforensics.replay.timeline import seconds

DIFFERS = {
    "rid": "different requests",
    "start": "different prefixes",
    "width": "different widths",
    "microbatch": "different microbatch slots",
    "missing_batch": "a missing batch",
    "retraction": "a one-sided retraction",
    "prefix": "a prefix that a follower lacks",
    "residents": "different residents",
    "ledger": "different ledgers",
}
CAUSES = {
    "ledger_check": "the server's pool check failed",
    "pool_exhausted": "a pool was exhausted",
    "device_oom": "out of device memory",
    "collective": "a collective failed",
    "watchdog": "a watchdog fired",
    "hang": "a rank fell silent",
    "exception": "an exception",
    "peer_lost": "a peer was lost",
}
LAST_ROLES = ("missing", "reported", "guard", "failed")
SAME_RECORD = 5  # seconds between a check's message and its traceback


@dataclass(frozen=True)
class Citation:
    """One line of evidence, standing for the same line on several ranks."""

    first: Evidence
    ranks: tuple[str, ...]

    def heading(self, files: Iterable[str] = ()) -> list[str]:
        """Role, place, time and ranks."""
        cited = self.first
        return [cited.role, place(cited, files), clock(cited.time), spell_ranks(self.ranks) if self.ranks else ""]


def safe(text: str) -> str:
    """Text from a log, with everything that a terminal or a reader could take for something else spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def clock(time: datetime | None) -> str:
    return f"{time:%H:%M:%S}" if time else ""


def place(cited: Evidence | Finding | Crash, files: Iterable[str] = ()) -> str:
    """`boot.log:4112`, with the folder only where names repeat."""
    name = os.path.basename(cited.file)
    return f"{cited.file if sum(os.path.basename(file) == name for file in set(files)) > 1 else name}:{cited.line}"


def title(finding: Finding) -> str:
    return f"{finding.kind.replace('_', ' ').upper()} ({finding.certainty})"


def subject(finding: Finding) -> str:
    """What, where and whose, in one line."""
    requests = " and ".join(finding.rids[:2]) + (", ..." if len(finding.rids) > 2 else "")
    whose = f"request{'s' * (len(finding.rids) > 1)} {requests}"
    if finding.kind == "divergence":
        sides = " against ".join(map(spell_ranks, finding.groups[:4])) if finding.groups else spell_ranks(finding.ranks)
        planned = finding.batch is None or any(cited.text.startswith("#969 EXTENT") for cited in finding.evidence)
        at = f" at batch {finding.batch}" if not planned else f" at step {finding.step}" if finding.step else ""
        return f"{DIFFERS.get(finding.detail or '', 'a difference')}{at}, {sides}" + (f", {whose}" if requests else "")
    what = ""
    if finding.slots and finding.kind not in ("lock_leak", "lock_underflow"):
        what = (
            f"{ID_NOUNS.get(finding.pool or '', 'id')}{'s' * (len(finding.slots) > 1)} {spell_ids(finding.slots, 4)} "
        )
    elif finding.amount and finding.pool:
        what = counted(finding.amount, f"{finding.pool} {UNITS[finding.pool]}") + " "
    elif finding.pool:
        what = f"{finding.pool} pool "
    guess = finding.kind == "leak" and finding.owner_certainty != PROVEN
    owner = "" if not requests else f", last drawn by {whose}" if guess else f", {whose}"
    return f"{what}on {spell_ranks(finding.ranks)}{owner}"


def crash_subject(crash: Crash) -> str:
    return CAUSES[crash.cause] + (f" on {spell_ranks(crash.origin)}" if crash.origin else "")


def citations(evidence: Sequence[Evidence]) -> list[Citation]:
    folded: dict[tuple[str, str], list[Evidence]] = {}
    for cited in evidence:
        folded.setdefault((cited.role, cited.text), []).append(cited)
    return sorted(
        (Citation(same[0], tuple(e.rank for e in same if e.rank)) for same in folded.values()),
        key=lambda c: (c.first.role in LAST_ROLES, c.first.role != "last agreed", c.first.time or datetime.min),
    )


def abridged(cited: list[Citation], most: int) -> list[Citation]:
    """The last one stays: it is the server's own report."""
    return cited if len(cited) <= most else [*cited[: most - 1], cited[-1]]


def sequel(finding: Finding, files: Iterable[str] = ()) -> str:
    """A finding other than the first, in one line."""
    label = "Also" if finding.caused_by is None else "Then"
    return f"{label} {title(finding)} {subject(finding)} ({place(finding, files)})"


def aftermath(analysis: Analysis, finding: Finding) -> str | None:
    """How the crash relates to the first finding."""
    crash = next((boot.crash for boot in analysis.boots if boot.boot == finding.boot), None)
    if crash is None:
        return None
    if crash.cause == "hang":
        return f"The server then hung: {crash.error}."
    delay = seconds(finding.time, crash.time)
    when = (f" at {clock(crash.time)}" if crash.time else "") + (
        f", {spell_duration(delay)} later" if delay >= 1 else ""
    )
    victims = f" {spell_ranks(crash.victims)} failed after it." if crash.origin and crash.victims else ""
    link = f"{',' * (delay >= 1)} is a consequence" if _led_to(analysis, finding, crash) else ""
    return f"The crash{when}{link}: {crash_subject(crash)} ({place(crash)}).{victims}"


def _led_to(analysis: Analysis, finding: Finding, crash: Crash) -> bool:
    """Whether the check that stopped the server reports this finding, or one that followed from it."""
    chain = [finding]
    for later in analysis.findings:
        if later.caused_by is not None and any(analysis.findings[later.caused_by] is cause for cause in chain):
            chain.append(later)
    return crash.cause == "ledger_check" and any(
        cited.role in LAST_ROLES
        and (not cited.rank or not crash.origin or cited.rank in (*crash.origin, *crash.victims))
        and abs(seconds(cited.time, crash.time)) <= SAME_RECORD
        for found in chain
        for cited in found.evidence
    )


def checked(analysis: Analysis) -> str:
    coverage = analysis.coverage
    verb = "agrees" if 1 in (coverage.steps_agreed, coverage.steps_compared) else "agree"
    steps = f"{coverage.steps_agreed:,} of {counted(coverage.steps_compared, 'step')} {verb}"
    return (
        f"Checked {counted(coverage.events, 'event')} on {counted(len(coverage.ranks), 'rank')}; "
        f"{steps if coverage.steps_compared else 'no step could be compared'}; "
        f"{counted(coverage.operations, 'ledger operation')} applied."
    )


def headline(analysis: Analysis) -> tuple[str, str]:
    """The class and the one-line answer."""
    if analysis.findings:
        return title(analysis.findings[0]), subject(analysis.findings[0])
    if analysis.crash:
        return "CRASH", crash_subject(analysis.crash)
    if analysis.verdict == "clean":
        return "CLEAN", "nothing is wrong in what this log shows"
    if analysis.coverage.operations or analysis.coverage.steps_compared:
        return "INCONCLUSIVE", "the log leaves something unexplained; see the blind spots"
    return "INCONCLUSIVE", "this log holds nothing to check"
