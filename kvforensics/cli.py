"""The entry point: the default command, and errors as one line and an exit code."""

import gc
import io
import os
import signal
import sys
from typing import NoReturn

from kvforensics.console import Output, print_verdict, read
from kvforensics.parsers.errors import InputError

TOP_LEVEL = ("-h", "--help", "--version", "--install-completion", "--show-completion")
ERROR, INTERRUPTED = 2, 130


def _dispatch(arguments: list[str]) -> int | None:
    # The usual call is logs alone. Loading the parser would take a fifth of the time for a small one.
    logs = [argument for argument in arguments[arguments[:1] == ["analyze"] :] if argument != "--json"]
    if logs and not logs[0].isidentifier() and not any(log.startswith("-") for log in logs):
        return print_verdict(read(logs), logs, Output.JSON if "--json" in arguments else Output.TEXT)
    import typer

    from kvforensics.commands import app

    names = [command.callback.__name__ for command in app.registered_commands if command.callback]
    if not arguments:
        arguments = ["--help"]
    elif arguments[0] not in (*TOP_LEVEL, *names):
        arguments = ["analyze", *arguments]
    try:
        code: int | None = typer.main.get_command(app).main(arguments, "kvforensics", standalone_mode=False)
    except typer.Abort:
        return INTERRUPTED
    return code


def run(arguments: list[str]) -> int:
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
        return int(code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    except SystemExit:
        raise
    except BaseException as error:  # a panic in polars is no Exception
        if os.environ.get("KVFORENSICS_DEBUG"):
            raise
        message = "".join(c if c.isprintable() else " " for c in _describe(error)[:600])
        print(f"kvforensics: {message}", file=sys.stderr)
        return ERROR


def _describe(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if hasattr(error, "format_message"):  # typer's usage errors
        return f"{error.format_message()} (see --help)"
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, OSError):
        return f"{error.filename or 'input or output'}: {error.strerror}"
    return f"internal error, please report it (KVFORENSICS_DEBUG=1 shows where): {type(error).__name__}: {error}"


def main() -> NoReturn:
    # A closed pipe ends a command quietly, as it does grep. `record` must outlive one, for its server's sake.
    if hasattr(signal, "SIGPIPE") and sys.argv[1:2] != ["record"]:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(200_000)  # a ledger is millions of objects, and none is garbage
    code = run(sys.argv[1:])
    gc.freeze()  # spares the exit a walk over everything
    sys.exit(code)
