"""An analysis to paste into an issue."""

import re

from kvforensics.render import words
from kvforensics.replay.findings import Analysis
from kvforensics.replay.names import counted, spell_ranks

MAX_FINDINGS, MAX_CITATIONS, MAX_TEXT = 10, 8, 400


def _text(text: str) -> str:
    """Log text may not become markup, a link or a mention."""
    escaped = re.sub(r"[\\`*_\[\]<>|#~&!$]", r"\\\g<0>", words.safe(text))
    return re.sub(r"@|://|(?<=www)\.", lambda match: f"{match[0]}<!-- -->", escaped)


def _block(lines: list[str]) -> list[str]:
    body = "\n".join(words.safe(line)[:MAX_TEXT] for line in lines)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
    return [f"{fence}text\n{body}\n{fence}"]


def markdown(analysis: Analysis) -> str:
    parts = ["### {}: {}".format(*map(_text, words.headline(analysis)))]
    if analysis.findings:
        first = analysis.findings[0]
        lines = []
        for citation in words.abridged(words.citations(first.evidence), MAX_CITATIONS):
            lines += ["  ".join(citation.heading()), f"    {citation.first.text}"]
        parts += _block(lines)
        parts += map(_text, filter(None, (first.summary, first.blind_spot, words.aftermath(analysis, first))))
    items = [words.sequel(finding) for finding in analysis.findings[1:MAX_FINDINGS]]
    if (more := len(analysis.findings) - MAX_FINDINGS) > 0:
        items.append(f"{counted(more, 'more finding')} in --json.")
    parts.append("\n".join(f"- {_text(item)}" for item in items))
    for crash in filter(None, (boot.crash for boot in analysis.boots[:MAX_FINDINGS])):
        victims = f" Victims: {spell_ranks(crash.victims)}." if crash.victims else ""
        parts.append("**Crash:** " + _text(f"{words.crash_subject(crash)}. {crash.explanation}{victims}"))
        parts += _block([f"{words.place(crash)}  {crash.error}"])
    parts.append(f"**Verdict: {analysis.verdict}.** {words.checked(analysis)}")
    parts.append("\n".join(f"- {_text(spot)}" for spot in analysis.coverage.blind_spots))
    return "\n\n".join(filter(None, parts)) + "\n"
