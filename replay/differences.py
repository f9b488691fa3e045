"""The ranks' ledgers at one moment, and which of their differences are only lag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kvforensics.replay.analysis import Case
from kvforensics.replay.findings import SCHEMA, Finding, plain
from kvforensics.replay.names import camps, counted, spell_ranks
from kvforensics.replay.tenancy import TREE
from kvforensics.replay.timeline import Group
from kvforensics.replay.views import View, Viewer


@dataclass(frozen=True)
class Difference:
    lag: bool
    what: str
    groups: tuple[tuple[str, ...], ...]
    summary: str
    certainty: str | None = None
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True, kw_only=True)
class Diff:
    schema: int = SCHEMA
    at: str
    boot: int
    ranks: tuple[View, ...]
    columns: tuple[tuple[str, ...], ...]  # ranks whose ledgers are equal
    differences: tuple[Difference, ...]
    notes: tuple[str, ...]
    compared: bool  # the steps of some two ranks could be lined up

    @property
    def exit_code(self) -> int:
        return int(any(not difference.lag for difference in self.differences))

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return dict(plain(self))


def compare_at(case: Case, cut: Mapping[str, int], at: str) -> Diff:
    """`cut` gives each rank's last row. The rest of the log decides whether a difference there is real."""
    viewer = Viewer(case)
    views = {rank: viewer.view(rank, cut.get(rank, -1)) for rank in case.boot.ranks}
    differences: list[Difference] = []
    compared = False
    notes = ["DP replicas serve different requests, and are not compared."] * (len(case.boot.groups) > 1)
    for group in case.boot.groups:
        real = [d for finding in case.findings if (d := _real(group, finding, cut))]
        differences += real
        printing = {rank: views[rank] for rank in group.ranks if group.reach(rank)[1] is not None}
        compared = compared or len(printing) > 1
        positions = {rank: (view.batch if group.clock == "forward" else view.step) for rank, view in printing.items()}
        owners = {
            rank: tuple((h.owner, len(h.ids)) for h in view.holdings if h.owner != TREE)
            for rank, view in printing.items()
        }
        if len(set(positions.values())) > 1:
            ahead, unit = max(p or 0 for p in positions.values()), "batch" if group.clock == "forward" else "step"
            behind = (camp for camp in camps(positions) if positions[camp[0]] != ahead)
            told = "; ".join(
                f"{spell_ranks(c)}: {counted(ahead - (positions[c[0]] or 0), unit)} behind" for c in behind
            )
            differences.append(Difference(True, "step", camps(positions), f"{told}."))
        elif len(set(owners.values())) > 1 and not real:
            differences.append(
                Difference(True, "slots", camps(owners), "The ranks are at different points of one step.")
            )
        elif len({view.state for view in printing.values()}) > 1 and not real:
            notes.append("Slot ids, tree contents and printed counters are rank-local; their differences are no fault.")
    return Diff(
        at=at,
        boot=case.boot.number,
        ranks=tuple(views.values()),
        columns=camps({rank: view.state for rank, view in views.items()}),
        differences=tuple(differences),
        notes=tuple(dict.fromkeys(notes)),
        compared=compared and case.tally.compared > 0,
    )


def _real(group: Group, finding: Finding, cut: Mapping[str, int]) -> Difference | None:
    if not set(finding.ranks) & set(group.ranks):
        return None
    # A rank that was killed before its own idle check prints nothing, so the message of one sets it apart from none.
    roles = {cited.role for cited in finding.evidence}
    checked = any(group.boot.events["kind"][row] == "ledger" for row in finding.anchors.values())
    if checked and not (finding.groups or roles & {"peer", "negative"}):
        return None
    shown = {cited.rank: cited.row or 0 for cited in finding.evidence if cited.role == "batch"}
    groups = finding.groups or camps({rank: rank in finding.ranks for rank in group.ranks})
    reached = {rank for rank, row in finding.anchors.items() if cut.get(rank, -1) >= shown.get(rank, row)}
    sides = [camp for camp in groups if set(camp) & set(finding.anchors)]
    if len(groups) < 2 or sum(bool(reached & set(camp)) for camp in sides) < max(min(len(sides), 2), 1):
        return None
    what = finding.detail if finding.kind == "divergence" and finding.detail else finding.kind
    return Difference(False, what, groups, finding.summary, finding.certainty, finding.file, finding.line)
