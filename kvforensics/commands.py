"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import kvforensics
from kvforensics.console import Output, print_json, print_verdict, read
from kvforensics.options import WHEN, Boot, Force, Formats, Json, Logs, Package, Rid, Slot, option
from kvforensics.parsers.errors import InputError

app = typer.Typer(
    help="Name the first leaked or rank-divergent state in an SGLang log. `kvforensics LOG...` is short for analyze.",
    epilog="Exit codes: 0 clean, 1 a defect or a crash, 2 an error, 3 inconclusive.",
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"kvforensics {kvforensics.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def analyze(
    logs: Logs,
    as_json: Json = False,
    view: Annotated[Output, option("--format", help="markdown is for pasting into an issue.")] = Output.TEXT,
    boot: Boot = None,
    formats: Formats = None,
) -> int:
    """The verdict and the first bad state, with its evidence.

    Example: kvforensics analyze node0.log node1.log.gz
    """
    return print_verdict(read(logs, formats), logs, Output.JSON if as_json else view, boot)


@app.command()
def events(
    logs: Logs,
    output: Annotated[Path | None, option("-o", "--output", help="A .parquet, .csv or .jsonl file.")] = None,
    sql: Annotated[str | None, option(help="A query on the table `events`.", metavar="QUERY")] = None,
    count: Annotated[bool, option("--count", help="Count by kind and rank, zeros included.")] = False,
    rank: Annotated[list[str] | None, option(help="Only this rank; may repeat.", metavar="TAG")] = None,
    kind: Annotated[list[str] | None, option(help="Only this kind or station; may repeat.", metavar="NAME")] = None,
    rid: Rid = None,
    slot: Slot = None,
    since: Annotated[str | None, option(help=f"From {WHEN}.", metavar="WHEN")] = None,
    until: Annotated[str | None, option(help="Up to that moment.", metavar="WHEN")] = None,
    as_json: Json = False,
    force: Force = False,
    boot: Boot = None,
    formats: Formats = None,
) -> None:
    """The event table.

    Example: kvforensics events boot.log --rank PP1 --kind extent -o pp1.csv
    """
    from kvforensics import output as files
    from kvforensics import selection
    from kvforensics.render.tables import show_events, show_frame
    from kvforensics.replay.names import in_order

    if output:
        if output.suffix not in files.TABLE_SUFFIXES:
            raise InputError(f"cannot tell the format of {output}; end its name in {', '.join(files.TABLE_SUFFIXES)}")
        files.check_output(output, logs, force)
    whole = read(logs, formats)
    chosen = selection.wanted(whole, rank or (), kind or (), rid, slot, since, until, boot)
    derived = bool(count or sql)
    if output and output.suffix == ".parquet" and not derived:
        table = selection.storable(whole, chosen, lossy=bool(kind or rid or since or slot is not None))
    else:
        table = whole.filter(chosen)
    if count:
        table = selection.count(table, in_order((table if rank else whole)["rank"].unique()), kind or ())
    if sql:
        table = selection.query(table if count else files.only_events(table), sql)
    if output:
        files.export(table, output, not derived)
    elif as_json:
        print("[" + ",\n".join(files.records(table if derived else files.only_events(table))) + "]")
    elif derived:
        show_frame(table)
    else:
        show_events(files.only_events(table))


@app.command()
def diff(
    logs: Logs,
    at: Annotated[str, option(help=f"The moment: {WHEN}. Default: end.", metavar="WHEN")] = "end",
    as_json: Json = False,
    boot: Boot = None,
    formats: Formats = None,
) -> int:
    """The ranks' ledgers side by side. Exits 1 on a difference that is not lag.

    Example: kvforensics diff boot.log --at 21:29:28
    """
    from kvforensics.render.tables import show_diff

    result = kvforensics.diff(read(logs, formats), at, boot=boot)
    if as_json:
        print_json(result.to_dict())
    else:
        show_diff(result)
    return result.exit_code


@app.command()
def history(
    logs: Logs,
    slot: Slot = None,
    rid: Rid = None,
    pool: Annotated[str | None, option(help="The pool of --slot.", metavar="mamba|kv|req")] = None,
    as_json: Json = False,
    boot: Boot = None,
    formats: Formats = None,
) -> None:
    """One slot's or one request's life on every rank.

    Example: kvforensics history boot.log --slot 7
    """
    from kvforensics.render.terminal import show_history

    result = kvforensics.history(read(logs, formats), slot=slot, rid=rid, pool=pool, boot=boot)
    if as_json:
        print_json(result.to_dict())
    else:
        show_history(result)


@app.command()
def replay(
    logs: Logs,
    device: Annotated[str, option(help="auto takes CUDA if there is a GPU.", metavar="auto|cpu|cuda[:N]")] = "auto",
    engine: Annotated[str, option(help="sglang drives the installed SGLang.", metavar="torch|sglang")] = "torch",
    allocator: Annotated[
        str | None, option(help="refcount, bitmap, freelist, paged or elastic. Default: from the log.", metavar="NAME")
    ] = None,
    until: Annotated[str | None, option(help=f"Stop at {WHEN}.", metavar="WHEN")] = None,
    page_size: Annotated[int | None, option(help="For a log that lost its head.", metavar="N", min=1)] = None,
    pool_size: Annotated[int | None, option(help="KV tokens, likewise.", metavar="N", min=1)] = None,
    sglang_package: Package = "sglang",
    as_json: Json = False,
    boot: Boot = None,
    formats: Formats = None,
) -> int:
    """Reproduce the finding on a real allocator and radix tree.

    Example: kvforensics replay boot.log --device cuda --until first
    """
    from contextlib import redirect_stdout

    from kvforensics.render.terminal import show_replay

    table = read(logs, formats)
    with redirect_stdout(sys.stderr):  # SGLang may print as it loads
        result = kvforensics.reproduce(
            table,
            device=device,
            engine=engine,
            allocator=allocator,
            until=until,
            page_size=page_size,
            pool_size=pool_size,
            sglang_package=sglang_package,
            boot=boot,
        )
    if as_json:
        print_json(result.to_dict())
    else:
        show_replay(result)
    return result.exit_code


@app.command()
def shrink(
    logs: Logs,
    output: Annotated[Path, option("-o", "--output", help="The short log.")],
    test: Annotated[Path | None, option("--pytest", help="Also write a test that replays it.")] = None,
    as_json: Json = False,
    force: Force = False,
    boot: Boot = None,
    formats: Formats = None,
) -> None:
    """The fewest lines that still give the same finding.

    Example: kvforensics shrink boot.log -o small.log --pytest test_leak.py
    """
    from kvforensics import shrinking
    from kvforensics.output import check_output, whole_file
    from kvforensics.render import words
    from kvforensics.replay.findings import SCHEMA, plain

    if test and test.resolve() == output.resolve():
        raise InputError("-o and --pytest name the same file")
    for path in filter(None, (output, test)):
        check_output(path, logs, force)
    shrunk = shrinking.shrink(read(logs, formats), boot, formats)
    contents = {output: "".join(f"{line}\n" for line in shrunk.lines)}
    if test:
        from kvforensics.regression import regression_test

        contents[test] = regression_test(shrunk)
    for path, text in contents.items():
        with whole_file(path) as file:
            file.write(text.encode())
    finding, before = shrunk.original.findings[0], shrunk.original.boot.events.height
    if as_json:
        sizes = {"events": before, "lines": len(shrunk.lines), "minimal": not shrunk.exhausted}
        print_json({"schema": SCHEMA, **sizes, "finding": plain(finding)})
    else:
        print(words.safe(f"{words.title(finding)}  {words.subject(finding)}"))
        print(f"Cut {before:,} events to {len(shrunk.lines)} lines{'; fewer may do' * shrunk.exhausted}.")


@app.command()
def report(
    logs: Logs,
    output: Annotated[Path, option("-o", "--output", help="The HTML file.")],
    as_json: Json = False,
    force: Force = False,
    boot: Boot = None,
    formats: Formats = None,
) -> None:
    """One self-contained page to attach to a bug report.

    Example: kvforensics report boot.log -o report.html
    """
    from kvforensics.output import check_output, whole_file
    from kvforensics.render import words
    from kvforensics.report.html import render_report

    check_output(output, logs, force)
    analysis, page = render_report(read(logs, formats), boot)
    with whole_file(output) as file:
        file.write(page.encode())
    if as_json:
        print_json(analysis.to_dict())
    else:
        print(words.safe("  ".join(words.headline(analysis))))
        print(words.safe(f"Wrote {output} ({len(page) >> 10:,} KiB)."))


@app.command(context_settings={"allow_interspersed_args": False})
def record(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The server's command line.")],
    output: Annotated[Path, option("-o", "--output", help="The folder for the traces and the log.", metavar="DIR")],
    max_mb: Annotated[
        int | None, option(help="Stop a rank's trace at this size. Default: 4096.", metavar="N", min=1)
    ] = None,
    sglang_package: Package = "sglang",
    as_json: Json = False,
    force: Force = False,
) -> int:
    """Run stock SGLang with a lossless ledger trace of every rank. Exits as the server does.

    Example: kvforensics record -o run -- python -m sglang.launch_server --model-path M --tp 2
    """
    from kvforensics.recorder import launch, plugin

    code = launch.record(command, output, sglang_package, max_mb, force)
    if not any(output.glob(f"*{plugin.SUFFIX}")):
        print(
            f"kvforensics: no trace was written: the scheduler never ran, or {sglang_package} predates 0.5.11",
            file=sys.stderr,
        )
    try:
        analyze([str(output)], as_json)
    except InputError as error:
        print(f"kvforensics: no verdict: {error}", file=sys.stderr)
    return code
