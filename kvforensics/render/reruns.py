"""The screen of `rerun`: its outcome, and below that the fault as the rerun's own trace shows it."""

from collections.abc import Iterator
from pathlib import Path

from kvforensics.replay.model.wording import counted

from ..rerun.outcome import Outcome, Report, Rerun, Tally
from .screen import Screen
from .terminal import show_analysis

COLOURS = {Outcome.REPRODUCED: "red", Outcome.CLEAN: "green", Outcome.DEPARTED: "yellow"}


def show_rerun(result: Rerun, kept_in: Path | None, is_a_copy: bool) -> None:
    report, screen = result.rerun, Screen()
    code = "your working copy" if is_a_copy else f"SGLang {report.sglang}"
    screen.heading(report.outcome.upper(), _headline(result, code), COLOURS[report.outcome])
    screen.gap()
    for label, text in _rows(report, code):
        screen.row(label, text, "")
    screen.gap()
    for caveat in report.caveats:
        screen.say(f"- {caveat[0].upper()}{caveat[1:]}.", hang=2, dim=True)
    if report.outcome == Outcome.CLEAN and report.fault_after is not None and not report.baseline:
        if not report.variations.runs:
            screen.say("One run may miss a race; --variations N tries others.", dim=True)
        screen.say("--baseline SRC also shows that the code before has the fault in these runs.", dim=True)
    screen.show()
    if result.is_faulty:
        print()
        show_analysis(result.analysis, [str(kept_in)] if kept_in else [])


def _headline(result: Rerun, code: str) -> str:
    report = result.rerun
    if report.outcome == Outcome.REPRODUCED:
        return f"the recording's fault came back with {code}"
    if result.is_faulty:
        return f"{code} has a fault, and it is not the recording's first"
    if result.run.has_hung:
        return f"the scheduler did not finish its work with {code}"
    if report.outcome == Outcome.DEPARTED:
        return f"no fault with {code}, but these runs do not show that there is none"
    return f"no fault with {code}" + ("" if report.fault_after is None else ", where the recording has one")


def _rows(report: Report, code: str) -> Iterator[tuple[str, str]]:
    other_release = "" if report.recorded_sglang == report.sglang else f", of SGLang {report.recorded_sglang}"
    fault = "" if report.fault_after is None else f"; its fault follows batch {report.fault_after:,}"
    yield "batches", f"{report.matched:,} of {report.batches:,} are as in the recording{other_release}{fault}"
    if departure := report.departure:
        where = " on ".join(filter(None, (f"batch {departure.batch:,}", departure.rank)))
        yield "departs", f"at {where}\nrecorded: {departure.recorded}\nrerun: {departure.rerun or 'it ended before'}"
    if report.baseline and report.variations.runs:
        after = f"{report.variations.faulty} of {report.variations.runs}"
        yield "varied", f"before: {_share(report.baseline.variations)}; with {code}: {after}"
    elif report.variations.runs:
        yield "varied", _share(report.variations)
    if report.variation:
        yield "shown", f"the variation in which {report.variation}"


def _share(tally: Tally) -> str:
    return f"{tally.faulty} of {counted(tally.runs, 'variation')} {'is' if tally.faulty == 1 else 'are'} faulty"


def cut_line(messages: int, of: int, minimal: bool) -> str:
    return f"\nCut {counted(of, 'message')} to {messages}{'' if minimal else '; fewer may do'}.\n"
