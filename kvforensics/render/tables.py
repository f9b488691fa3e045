"""The screens that are tables: `diff` and `events`."""

import sys
from collections.abc import Callable, Sequence

import polars as pl
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvforensics.render.page import Page
from kvforensics.render.words import clock, safe
from kvforensics.replay.differences import Diff
from kvforensics.replay.names import counted, spell_ids, spell_ranks
from kvforensics.replay.views import View

COLUMN_WIDTH = 21
MAX_ENTRIES, MAX_COLUMNS = 10, 12


def _holdings(view: View, pool: str) -> list[str]:
    own = (holding for holding in view.holdings if holding.pool == pool)
    return [f"{h.owner[:12]} {spell_ids(h.ids, 3)}{'' if h.certain else ' ?'}" for h in own]


def _requests(view: View) -> list[str]:
    return [
        r.rid[:12] + ("" if r.start is None else f" {r.start}..{r.end}") + (f" locks {r.locked}" if r.locked else "")
        for r in view.requests
    ]


def _tree(view: View) -> list[str]:
    locked = [f"tip {node.tip} locked x{node.locks}" for node in view.tree if node.locks]
    return [
        f"{counted(len(view.tree), 'node')}, {counted(sum(len(n.pages) for n in view.tree), 'page')}",
        *locked,
    ] * bool(view.tree)


LEDGER_ROWS: dict[str, Callable[[View], list[str]]] = {
    "last line": lambda view: [f"{view.line}  {clock(view.time)}" if view.line else "none yet"],
    "step": lambda view: (
        [f"{view.step}" + ("" if view.batch is None else f" (batch {view.batch})")] * (view.step is not None)
    ),
    "requests": _requests,
    "mamba slots": lambda view: _holdings(view, "mamba"),
    "kv pages": lambda view: _holdings(view, "kv"),
    "req rows": lambda view: _holdings(view, "req"),
    "tree": _tree,
    "counters": lambda view: [f"{name} {value}" for name, value in view.counters],
}


def ledger_cells(view: View) -> dict[str, list[str]]:
    """A view as short lines, by row heading."""
    cells = {name: row(view) for name, row in LEDGER_ROWS.items()}
    return {
        n: c if len(c) <= MAX_ENTRIES else [*c[: MAX_ENTRIES - 2], f"... {len(c) - MAX_ENTRIES + 1} more", c[-1]]
        for n, c in cells.items()
    }


def _print(header: Sequence[str], rows: Sequence[Sequence[str]], width: int) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for name in header:
        table.add_column(Text(safe(name)), overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    console = Console(width=width, highlight=False)
    with console.capture() as capture:
        console.print(table)
    sys.stdout.write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def show_diff(diff: Diff) -> None:
    page, views = Page(), {view.rank: view for view in diff.ranks}
    real = sum(not difference.lag for difference in diff.differences)
    if real:
        page.heading("DIFFERENT", f"{counted(real, 'real difference')} at {diff.at}", "red")
    elif not diff.compared:
        page.heading("NOT COMPARED", "the log has no steps by which two ranks line up", "yellow")
    else:
        page.heading("AGREE", f"no real difference between {counted(len(views), 'rank')} at {diff.at}", "green")
    page.gap()
    for difference in diff.differences[:MAX_ENTRIES]:
        label = "lag " if difference.lag else "real" if difference.certainty == "proven" else "real (suspected)"
        line = f" (line {difference.line})" if difference.line else ""
        page.say(f"{label}  {difference.summary}{line}", 2, 6)
    page.show()
    columns, across = diff.columns[:MAX_COLUMNS], max((page.width - 12) // COLUMN_WIDTH, 1)
    for start in range(0, len(columns), across):
        shown = columns[start : start + across]
        cells = [ledger_cells(views[camp[0]]) for camp in shown]
        rows = [[n, *("\n".join(map(safe, c[n])) for c in cells)] for n in LEDGER_ROWS if any(c[n] for c in cells)]
        print()
        _print(["", *map(spell_ranks, shown)], rows, page.width)
    page = Page()
    notes = [f"{counted(len(diff.columns) - MAX_COLUMNS, 'more column')} in --json."] * (
        len(diff.columns) > MAX_COLUMNS
    )
    notes += ["? marks a holder whose release may not have printed."] * any(
        not h.certain for v in diff.ranks for h in v.holdings
    )
    for note in (*notes, *diff.notes):
        page.say(note, dim=True)
    if page.lines:
        print()
        page.show()


def show_frame(frame: pl.DataFrame) -> None:
    """Counts and query results, in as many blocks of columns as the width needs."""
    width = Page().width
    columns = [
        [name, *("" if value is None else safe(str(value)) for value in frame[name].to_list())]
        for name in frame.columns
    ]
    sizes = [max(map(len, column)) + 2 for column in columns]
    blocks: list[list[int]] = [[0]]
    for i in range(1, len(columns)):
        if len(blocks[-1]) > 1 and sum(sizes[j] for j in blocks[-1]) + sizes[i] > width:
            blocks.append([0])
        blocks[-1].append(i)
    for number, block in enumerate(blocks):
        rows = ("".join(columns[i][row].ljust(sizes[i]) for i in block).rstrip() for row in range(frame.height + 1))
        sys.stdout.write("\n" * bool(number) + "".join(f"{safe(row)}\n" for row in rows))


def show_events(events: pl.DataFrame) -> None:
    """One line for each event, unfolded, for grep and less."""
    for file, line, time, rank, kind, text in events.select("file", "line", "time", "rank", "kind", "text").iter_rows():
        sys.stdout.write(safe(f"{file}:{line}  {clock(time)}  {rank or '-'}  {kind}  {text}") + "\n")
