"""What `watch` prints: a line for each finding or crash, and at a terminal the ranks as they stand."""

from collections.abc import Sequence

from rich import box
from rich.table import Table
from rich.text import Text

from kvforensics.replay.findings import Analysis, Crash, Finding
from kvforensics.replay.model.ranks import in_order
from kvforensics.replay.model.wording import counted

from ..watching.glances import Glance
from .headline import headline_of_one_boot
from .story import crash_headline
from .words import clock, place, safe, subject, title

MAX_RANKS = 16
BAR = 20


def news_line(news: Finding | Crash) -> str:
    what = (title(news), subject(news)) if isinstance(news, Finding) else crash_headline(news)
    return safe("  ".join(filter(None, (clock(news.time), *what, f"({place(news)})"))))


def last_line(analysis: Analysis) -> str:
    if not analysis.findings:  # a count of none says nothing, least of all why a verdict is inconclusive
        return safe("  ".join(headline_of_one_boot(analysis)))
    crash = f", and a {'hang' if analysis.crash.cause == 'hang' else 'crash'}" if analysis.crash else ""
    return f"{analysis.verdict.upper()}  {counted(len(analysis.findings), 'finding')}{crash}"


def ranks_table(glances: Sequence[Glance]) -> Table | Text:
    """Of many ranks, those that have been silent longest."""
    if not glances:
        return Text("Waiting for a rank's first line. Ctrl-C gives the verdict.", style="dim")
    by_rank = {each.rank: each for each in sorted(glances, key=lambda each: str(each.time))[:MAX_RANKS]}
    more = f"{counted(len(glances) - MAX_RANKS, 'more rank')}. " if len(glances) > MAX_RANKS else ""
    table = Table(
        "rank", "at", "KV in use", "last line", box=box.SIMPLE_HEAD, caption=f"{more}Ctrl-C gives the verdict."
    )
    for rank, position, usage, time in map(by_rank.__getitem__, in_order(by_rank)):
        bar = "" if usage is None else f"{'#' * round(BAR * min(max(usage, 0), 1)):.<{BAR}} {usage:4.0%}"
        table.add_row(*(Text(safe(cell)) for cell in (rank, position, bar, clock(time))))
    return table
