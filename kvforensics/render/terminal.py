"""The first screen of `analyze`, and those of `replay` and `history`."""

import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from kvforensics.api import History
from kvforensics.render import words
from kvforensics.render.page import Page
from kvforensics.replay.findings import PROVEN, Analysis, BootSummary, Crash, Evidence, Finding
from kvforensics.replay.names import camps, counted, spell_ranks

if TYPE_CHECKING:
    from kvforensics.replaying import Replay

MAX_CITATIONS, MAX_OTHERS, MAX_BLIND_SPOTS, MAX_BOOTS = 5, 4, 4, 8
COLOURS = {"defect": "red", "crash": "red", "inconclusive": "yellow", "clean": "green"}
ANSWERS = {True: "yes", False: "no", None: "n/a"}


def _page(analysis: Analysis) -> Page:
    return Page(tuple(file for boot in analysis.boots for file in boot.files))


def show_analysis(analysis: Analysis, logs: Sequence[str]) -> None:
    page = _page(analysis)
    for number, boot in enumerate(analysis.boots[:MAX_BOOTS]):
        findings = [finding for finding in analysis.findings if finding.boot == boot.boot]
        page.gap()
        if len(analysis.boots) > 1:
            span = f", {boot.start:%Y-%m-%d %H:%M:%S} to {words.clock(boot.end)}" if boot.start else ""
            page.say(
                f"Boot {boot.boot} of {len(analysis.boots)} ({spell_ranks(boot.ranks)}{span}): {boot.verdict}", hang=2
            )
        if findings:
            _findings(page, analysis, findings)
        elif boot.crash:
            _crash(page, boot.crash)
        elif not number and analysis.verdict == boot.verdict:
            page.heading(*words.headline(analysis), COLOURS[boot.verdict])
    page.gap()
    if len(analysis.boots) > MAX_BOOTS:
        page.say(f"{counted(len(analysis.boots) - MAX_BOOTS, 'more boot')}: see --json or --boot N.")
    page.say(words.checked(analysis))
    spots = analysis.coverage.blind_spots
    for spot in spots[:MAX_BLIND_SPOTS]:
        page.say(f"- {spot}", hang=2, dim=True)
    if len(spots) > MAX_BLIND_SPOTS:
        page.say(f"- {counted(len(spots) - MAX_BLIND_SPOTS, 'more blind spot')} in --json.", dim=True)
    if analysis.findings and "-" not in logs:
        for label, command in zip(("Next:", ""), _next_steps(analysis.findings[0], analysis.boots, logs), strict=False):
            page.verbatim(f"{label:<5} kvforensics {command}")
    page.show()


def _findings(page: Page, analysis: Analysis, findings: list[Finding]) -> None:
    first = findings[0]
    page.heading(words.title(first), words.subject(first), "red" if first.certainty == PROVEN else "yellow")
    page.gap()
    cited = words.citations(first.evidence)
    mentioned = [c for c in cited if c.first.role == "mentioned"][1:]
    cited = [c for c in cited if c not in mentioned]
    for citation in words.abridged(cited, MAX_CITATIONS):
        page.cite(citation)
    page.gap()
    for text in filter(None, (first.summary, first.blind_spot, words.aftermath(analysis, first))):
        page.say(text, 2, most=8)
    page.gap()
    for other in findings[1 : 1 + MAX_OTHERS]:
        page.say(words.sequel(other, page.files), 2, 2)
    if len(findings) > 1 + MAX_OTHERS:
        page.say(f"{counted(len(findings) - 1 - MAX_OTHERS, 'more finding')} in --json.", 2)


def _crash(page: Page, crash: Crash) -> None:
    page.heading("CRASH", words.crash_subject(crash), "red")
    page.gap()
    failure = Evidence(role="first", rank=None, file=crash.file, line=crash.line, time=crash.time, text=crash.error)
    page.cite(words.Citation(failure, crash.origin))
    page.gap()
    page.say(crash.explanation, 2)
    if crash.victims:
        page.say(f"Victims: {spell_ranks(crash.victims)}.", 2, 2)


def _next_steps(finding: Finding, boots: Sequence[BootSummary], logs: Sequence[str]) -> list[str]:
    given = (shlex.join(logs) if len(logs) < 4 else "LOG...") + (f" --boot {finding.boot}" if len(boots) > 1 else "")
    steps = []
    if finding.kind == "divergence":
        steps.append(f"diff {given} --at first")
    elif finding.slots and finding.pool == "mamba":
        steps.append(f"history {given} --slot {finding.slots[0]}")
    elif finding.rids:
        steps.append(f"history {given} --rid {shlex.quote(finding.rids[0])}")
    replayable = (finding.slots and finding.rids) or any(cited.role == "batch" for cited in finding.evidence)
    return [*steps, f"replay {given} --until first" if replayable else f"report {given} -o report.html"]


def show_replay(result: "Replay") -> None:
    analysis, replay, layout = result.analysis, result.replay, result.replay.layout
    page = _page(analysis)
    page.heading(*words.headline(analysis), COLOURS[analysis.verdict])
    page.gap()
    engine = " ".join(filter(None, (replay.engine, replay.engine_version)))
    pools = [f"{layout.kv:,} tokens in pages of {layout.page_size} ({layout.allocator})"] * bool(layout.kv)
    pools += [counted(layout.mamba, "Mamba slot")] * bool(layout.mamba)
    sizes = ", ".join(pools) or "no pools"
    page.say(f"Replayed {counted(replay.operations, 'operation')} on {engine}, {replay.device}: {sizes}.")
    page.gap()
    for line in replay.shown:
        page.say(line, 2, 2)
    told = {
        run.rank: (*run.faults, *run.corruption[:2], *run.mismatches[:2], *filter(None, [run.raised]))
        for run in replay.ranks
    }
    for camp in camps(told)[:4]:
        for line in told[camp[0]]:
            page.say(f"{spell_ranks(camp)}: {line}", 2, 2)
    if replay.first_bad:
        page.cite(words.Citation(replay.first_bad, tuple(filter(None, [replay.first_bad.rank]))))
    page.gap()
    reproduced = {
        True: "the engine's own state shows the finding",
        False: "the engine's state does not show the finding",
        None: "the log holds too little to replay the finding" if analysis.findings else "there is no finding",
    }
    confirmed = {
        True: f"it matches {counted(replay.figures, 'figure')} that the server printed",
        False: f"it differs from some of {counted(replay.figures, 'figure')} that the server printed",
        None: "the log steered the engine, and has no independent figure to check it by"
        if replay.operations
        else "nothing was replayed",
    }
    page.say(f"reproduced: {ANSWERS[replay.reproduced]:<4}{reproduced[replay.reproduced]}", hang=16)
    page.say(f"confirmed:  {ANSWERS[replay.confirmed]:<4}{confirmed[replay.confirmed]}", hang=16)
    stand_ins = "" if replay.exact or not layout.kv else " The KV side has stand-in tokens, and proves nothing."
    page.say(
        f"{replay.forced:,} forced, {replay.invented:,} invented.{stand_ins} Peak memory "
        f"{replay.peak_bytes >> 20:,} MiB ({'device' if replay.device != 'cpu' else 'whole process'}).",
        dim=True,
    )
    page.show()


def show_history(history: History) -> None:
    page = Page(tuple(event.file for event in history.events))
    what = f"request {history.rid}" if history.rid else f"slot {history.slot}"
    page.say(f"{counted(len(history.events), 'line')} of {what}, among {counted(history.examined, 'event')}.")
    page.gap()
    # The nth time that a rank prints a line folds with the nth time that another does.
    seen: dict[tuple[str | None, str], int] = {}
    folded: dict[tuple[str, int], list[Evidence]] = {}
    for event in history.events:
        seen[event.rank, event.text] = nth = seen.get((event.rank, event.text), 0) + 1
        folded.setdefault((event.text, nth), []).append(event)
    for _, repeats in groupby(folded.values(), lambda same: same[0].text):
        same, *again = repeats
        page.cite(words.Citation(same[0], tuple(event.rank for event in same if event.rank)))
        if again:
            page.say(f"and {counted(len(again), 'more time')}", 6)
    page.show()
