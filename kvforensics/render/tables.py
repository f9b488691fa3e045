"""The screens that are tables: `diff` and `events`."""

import sys
from collections.abc import Sequence

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvforensics.replay.compare.diff import Diff, Difference
from kvforensics.replay.findings import PROVEN
from kvforensics.replay.model.wording import counted, spell_ranks

from .ledgers import ledger_cells
from .screen import Screen
from .words import clock, safe, short_name

HEADING_WIDTH = 12
COLUMN_WIDTH = 21
MAX_DIFFERENCES = 10
MAX_COLUMNS = 12


def show_diff(diff: Diff, boots: int = 1) -> None:
    screen = Screen()
    at = diff.at if boots == 1 else f"{diff.at}, in boot {diff.boot} of {boots}"
    real = [difference for difference in diff.differences if not difference.lag]
    if real:
        screen.heading("DIFFERENT", f"{counted(len(real), 'real difference')} at {at}", "red")
    elif not diff.compared:
        log = "the log" if boots == 1 else f"boot {diff.boot} of {boots}"
        screen.heading("NOT COMPARED", f"{log} has no steps by which two ranks line up", "yellow")
    else:
        screen.heading("AGREE", f"no real difference between {counted(len(diff.ranks), 'rank')} at {at}", "green")
    screen.gap()
    for difference in diff.differences[:MAX_DIFFERENCES]:
        line = f" (line {difference.line})" if difference.line else ""
        screen.say(f"{_label(difference)}  {difference.summary}{line}", indent=2, hang=6)
    screen.show()
    _show_ledgers(diff, screen.width)
    _show_notes(diff)


def _label(difference: Difference) -> str:
    if difference.lag:
        return "lag "
    return "real" if difference.certainty == PROVEN else "real (suspected)"


def _show_ledgers(diff: Diff, width: int) -> None:
    """One column for each camp of ranks that agree, in as many tables as the width needs."""
    snapshots = {snapshot.rank: snapshot for snapshot in diff.ranks}
    camps = diff.columns[:MAX_COLUMNS]
    across = max((width - HEADING_WIDTH) // COLUMN_WIDTH, 1)
    for start in range(0, len(camps), across):
        shown = camps[start : start + across]
        columns = [ledger_cells(snapshots[camp[0]]) for camp in shown]
        rows = []
        for heading in columns[0]:
            if any(column[heading] for column in columns):
                rows.append([heading, *("\n".join(map(safe, column[heading])) for column in columns)])
        print()
        _print_table(["", *map(spell_ranks, shown)], rows, width)


def _print_table(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in header:
        table.add_column(Text(safe(name)), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=width, highlight=False)
    with console.capture() as capture:
        console.print(table)
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def _show_notes(diff: Diff) -> None:
    screen = Screen()
    if len(diff.columns) > MAX_COLUMNS:
        screen.say(f"{counted(len(diff.columns) - MAX_COLUMNS, 'more column')} in --json.", dim=True)
    if any(not holding.certain for snapshot in diff.ranks for holding in snapshot.holdings):
        screen.say("? marks a holder whose release may not have printed.", dim=True)
    for note in diff.notes:
        screen.say(note, dim=True)
    if screen.lines:
        print()
        screen.show()


def show_frame(frame: pl.DataFrame) -> None:
    """Counts and query results, in as many blocks of columns as the width needs. Each block repeats the first."""
    first, *others = (_padded(column) for column in frame.iter_columns())
    width = Screen().width
    blocks = [[first]]
    for column in others:
        is_full = sum(len(shown[0]) for shown in blocks[-1]) + len(column[0]) > width
        if is_full and len(blocks[-1]) > 1:
            blocks.append([first])
        blocks[-1].append(column)
    texts = ["".join(safe("".join(row).rstrip()) + "\n" for row in zip(*block, strict=True)) for block in blocks]
    sys.stdout.write("\n".join(texts))


def _padded(column: pl.Series) -> list[str]:
    cells = [column.name, *("" if value is None else safe(str(value)) for value in column.to_list())]
    width = max(map(len, cells)) + 2
    return [cell.ljust(width) for cell in cells]


def show_events(events: pl.DataFrame) -> None:
    """One line for each event, unfolded, for grep and less."""
    for file, line, time, rank, kind, text in events.select("file", "line", "time", "rank", "kind", "text").iter_rows():
        sys.stdout.write(safe(f"{file}:{line}  {clock(time)}  {rank or '-'}  {kind}  {text}") + "\n")


def show_events_to_fit(events: pl.DataFrame) -> None:
    """For a terminal: in columns, with short file names, and each text cut at the edge."""
    width, files = Screen().width, tuple(events["file"].unique())
    places = {file: short_name(file, files) for file in files}
    shown = events.select(
        place=pl.format("{}:{}", pl.col("file").cast(pl.String).replace(places), "line"),
        time=pl.col("time").dt.strftime("%H:%M:%S"),
        rank=pl.col("rank").cast(pl.String),
        kind=pl.col("kind").cast(pl.String),
        text="text",
    ).fill_null("-")
    widths = shown.select(pl.all().str.len_chars().max().fill_null(0)).row(0)
    for row in [shown.columns, *shown.iter_rows()]:
        cells = (cell.ljust(max(wide, len(name))) for cell, wide, name in zip(row, widths, shown.columns, strict=True))
        line = safe("  ".join(cells)).rstrip()
        sys.stdout.write((line if len(line) <= width else line[: width - 3] + "...") + "\n")
