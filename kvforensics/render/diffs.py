"""The screen of `diff`."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvforensics.replay.compare.diff import Diff, Difference
from kvforensics.replay.findings import PROVEN
from kvforensics.replay.model.wording import counted, spell_ranks
from kvforensics.replay.ownership.snapshots import Snapshot

from .ledgers import ledger_cells
from .screen import Screen
from .words import clock, safe, short_name

HEADING_WIDTH = 12
COLUMN_WIDTH = 21
MAX_DIFFERENCES = 10
MAX_COLUMNS = 12
MAX_COUNTERS = 5  # that fit a row
MOMENTS = {"first": "the first finding", "crash": "the crash", "end": "the end"}


def show_diff(diff: Diff, boots: int = 1) -> None:
    screen = Screen()
    at = MOMENTS.get(diff.at, diff.at) + ("" if boots == 1 else f", in boot {diff.boot} of {boots}")
    files = {rank.file for rank in diff.ranks if rank.file} | {each.file for each in diff.differences if each.file}
    real = [difference for difference in diff.differences if not difference.lag]
    if real:
        screen.heading("DIFFERENT", f"{counted(len(real), 'real difference')} at {at}", "red")
    elif not diff.compared:
        log = "the log" if boots == 1 else f"boot {diff.boot} of {boots}"
        lack = "only one rank" if len(diff.ranks) == 1 else "no steps by which two ranks line up"
        screen.heading("NOT COMPARED", f"{log} has {lack}", "yellow")
    else:
        screen.heading("AGREE", f"no real difference between {counted(len(diff.ranks), 'rank')} at {at}", "green")
    screen.gap()
    for difference in diff.differences[:MAX_DIFFERENCES]:
        line = f" ({_place(difference.file, difference.line, files, alone='line ')})" if difference.line else ""
        screen.say(f"{_label(difference)}  {difference.summary}{line}", indent=2, hang=6)
    screen.show()
    left_out = 0
    if _has_many_ranks_with_only_counters(diff, screen.width):
        _show_counters(diff.ranks, files, screen.width)
    else:
        _show_ledgers(diff, files, screen.width)
        left_out = max(len(diff.columns) - MAX_COLUMNS, 0)
    _show_notes(diff, left_out)


def _place(file: str | None, line: int, files: set[str], alone: str = "") -> str:
    return f"{short_name(file, files)}:{line}" if file and len(files) > 1 else f"{alone}{line}"


def _label(difference: Difference) -> str:
    if difference.lag:
        return "lag "
    return "real" if difference.certainty == PROVEN else "real (suspected)"


def _across(width: int) -> int:
    return max((width - HEADING_WIDTH) // COLUMN_WIDTH, 1)


def _counter_names(ranks: Sequence[Snapshot]) -> list[str]:
    return list(dict.fromkeys(name for rank in ranks for name, _ in rank.counters))


def _has_many_ranks_with_only_counters(diff: Diff, width: int) -> bool:
    has_a_ledger = any(rank.holdings or rank.requests or rank.tree for rank in diff.ranks)
    return len(diff.columns) > _across(width) and not has_a_ledger and len(_counter_names(diff.ranks)) <= MAX_COUNTERS


def _show_counters(ranks: Sequence[Snapshot], files: set[str], width: int) -> None:
    """A row for each rank, so that the one that is fullest or fell silent stands out. A table for each file."""
    names = _counter_names(ranks)
    for file in dict.fromkeys(rank.file for rank in ranks):
        rows = []
        for rank in (rank for rank in ranks if rank.file == file):
            figures = [rank.step, *map(dict(rank.counters).get, names)]
            cells = ["" if figure is None else str(figure) for figure in figures]
            rows.append([safe(spell_ranks([rank.rank])), *ledger_cells(rank)["last line"], *cells])
        columns = zip(["rank", "last line", "step", *names], *rows, strict=True)
        header, *shown = zip(*(column for column in columns if any(column[1:])), strict=True)
        print(f"\n{safe(short_name(file, files))}" if file and len(files) > 1 else "")
        _print_table(header, shown, width)


def _cells(camp: Sequence[Snapshot], files: set[str]) -> dict[str, list[str]]:
    """Ranks that hold the same may have fallen silent at different times, so the line says whose it is."""
    first, cells = camp[0], ledger_cells(camp[0])
    if len({clock(rank.time) for rank in camp}) > 1:
        cells["last line"].append(f"of {spell_ranks([first.rank])}")
    if first.file and len(files) > 1:
        cells["last line"].append(f"in {short_name(first.file, files)}")
    return cells


def _show_ledgers(diff: Diff, files: set[str], width: int) -> None:
    """One column for each camp of ranks that agree, in as many tables as the width needs."""
    snapshots = {snapshot.rank: snapshot for snapshot in diff.ranks}
    camps = diff.columns[:MAX_COLUMNS]
    across = _across(width)
    for start in range(0, len(camps), across):
        shown = camps[start : start + across]
        columns = [_cells([snapshots[rank] for rank in camp], files) for camp in shown]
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


def _show_notes(diff: Diff, columns_left_out: int) -> None:
    screen = Screen()
    if columns_left_out:
        screen.say(f"{counted(columns_left_out, 'more column')} in --json.", dim=True)
    if any(not holding.certain for snapshot in diff.ranks for holding in snapshot.holdings):
        screen.say("? marks a holder whose release may not have printed.", dim=True)
    for note in diff.notes:
        screen.say(note, dim=True)
    if screen.lines:
        print()
        screen.show()
