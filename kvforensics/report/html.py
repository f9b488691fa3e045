"""Puts the page together from its template, style, script and data."""

import json
from html import escape
from importlib.resources import files
from string import Template

import polars as pl

from kvforensics.api import conclude
from kvforensics.render import words
from kvforensics.replay.analysis import open_cases
from kvforensics.replay.findings import Analysis
from kvforensics.report.charts import charts
from kvforensics.report.summary import summary

MAX_BYTES = 1_800_000
COLUMNS = (44, 22, 10, 4)  # tried in turn until the page fits


def render_report(events: pl.DataFrame, boot: int | None = None) -> tuple[Analysis, str]:
    cases = open_cases(events, boot)
    analysis = conclude(events, cases)
    assets = {
        name: files(__package__).joinpath("assets", f"report.{name}").read_text("utf-8")
        for name in ("html", "css", "js")
    }
    for columns in COLUMNS:
        shown, column_of = charts(cases[0], columns)
        # With `<` escaped, no text from a log can end the script element that holds the data.
        data = json.dumps(summary(analysis, column_of) | shown, separators=(",", ":")).replace("<", "\\u003c")
        if len(data) <= MAX_BYTES:
            break
    title = escape(words.safe(": ".join(words.headline(analysis))))
    return analysis, Template(assets["html"]).substitute(
        title=title, style=assets["css"], script=assets["js"], data=data
    )
