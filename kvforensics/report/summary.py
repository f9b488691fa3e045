"""The top of the page: the verdict, the findings, the crash and the blind spots, as text."""

from collections.abc import Callable
from typing import Any

from kvforensics import __version__
from kvforensics.render import words
from kvforensics.replay.findings import Analysis, Finding
from kvforensics.replay.names import counted, spell_ranks

MAX_FINDINGS, MAX_CITATIONS, MAX_TEXT, MAX_BLIND_SPOTS = 20, 6, 500, 20


def summary(analysis: Analysis, column_of: Callable[[Finding], int | None]) -> dict[str, Any]:
    label, subject = words.headline(analysis)
    crash, spots = analysis.crash, list(analysis.coverage.blind_spots[:MAX_BLIND_SPOTS])
    if len(analysis.findings) > MAX_FINDINGS:
        spots.append(f"{counted(len(analysis.findings) - MAX_FINDINGS, 'more finding')} are in `analyze --json`.")
    if len(analysis.boots) > 1:
        verdicts = ", ".join(f"{boot.boot} {boot.verdict}" for boot in analysis.boots[:MAX_FINDINGS])
        spots.append(f"The charts show the worst of {len(analysis.boots)} boots ({verdicts}); --boot picks another.")
    return {
        "version": __version__,
        "verdict": analysis.verdict,
        "label": label,
        "subject": words.safe(subject),
        "findings": [
            _finding(analysis, finding) | {"column": column_of(finding)} for finding in analysis.findings[:MAX_FINDINGS]
        ],
        "crash": crash
        and {
            "subject": words.safe(words.crash_subject(crash)),
            "explanation": crash.explanation + (f" Victims: {spell_ranks(crash.victims)}." if crash.victims else ""),
            "lines": [
                ["first failure", words.place(crash), words.clock(crash.time), "", words.safe(crash.error[:MAX_TEXT])]
            ],
        },
        "checked": words.checked(analysis),
        "blind_spots": [words.safe(spot) for spot in spots],
    }


def _finding(analysis: Analysis, finding: Finding) -> dict[str, Any]:
    cited = words.abridged(words.citations(finding.evidence), MAX_CITATIONS)
    lines = ([*citation.heading(), citation.first.text[:MAX_TEXT]] for citation in cited)
    told = filter(None, (finding.blind_spot, words.aftermath(analysis, finding)))
    return {
        "label": words.title(finding),
        "subject": words.safe(words.subject(finding)),
        "summary": words.safe(finding.summary[:2000]),
        "notes": words.safe(" ".join(told)),
        "consequence": finding.caused_by is not None,
        "lines": [[words.safe(cell) for cell in line] for line in lines],
    }
