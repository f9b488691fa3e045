"""Slips on the command line, and what was probably meant. Nothing is run on a guess."""

import glob
import os
import re
import shlex
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path

from kvforensics.parsers.errors import InputError

# By command: what a stray word looks like, and the option that takes it.
STRAY_VALUES = {
    "history": ((r"\d{1,6}", "--slot"), (r"[\w-]*\d[\w-]*", "--rid")),
    "diff": ((r".*\d:\d.*|\w+:\d+|first|crash|end", "--at"),),
}
SAME_NAME = 0.85


def refuse_a_misplaced_command(arguments: Sequence[str], commands: Sequence[str]) -> None:
    """For arguments that begin with no command."""
    for position, word in enumerate(arguments):
        if word in commands and not os.path.lexists(word):
            meant = shlex.join([word, *arguments[:position], *arguments[position + 1 :]])
            raise InputError(f"the command comes first: `kvforensics {meant}`")
    word = arguments[0]
    if word.isalpha() and not os.path.lexists(word) and (likely := get_close_matches(word.lower(), commands, n=1)):
        raise InputError(f"there is no command or file `{word}`; did you mean `kvforensics {likely[0]}`?")


def refuse_a_stray_value(command: str, logs: Sequence[str]) -> None:
    for word in logs[1:]:
        for pattern, option in STRAY_VALUES[command]:
            if re.fullmatch(pattern, word) and not os.path.lexists(word):
                raise InputError(f"there is no file {word}; did you mean `{option} {shlex.quote(word)}`?")


def refuse_missing_logs(logs: Sequence[str]) -> None:
    """Only where there is a hint to give. Otherwise the reader says why it cannot read one."""
    for log in logs:
        if log != "-" and not os.path.lexists(log) and (hint := _hint_for(log)):
            raise InputError(f"cannot read {log}: No such file or directory; {hint}")


def _hint_for(log: str) -> str | None:
    if next(glob.iglob(os.path.expanduser(log)), None):
        return "leave out the quotes, so that the shell expands it"
    folder, name = os.path.split(log)
    try:
        names = os.listdir(folder or ".")
    except (OSError, ValueError):
        return None
    with_a_suffix = sorted(other for other in names if other.startswith(f"{name}."))
    likely = with_a_suffix or get_close_matches(name, names, n=1, cutoff=SAME_NAME)
    return f"did you mean {os.path.join(folder, likely[0])}?" if likely else None


def refuse_a_dash(*outputs: Path | None) -> None:
    """Other tools take it for standard output. Here it would leave a file named `-`."""
    if Path("-") in outputs:
        raise InputError("an output cannot be `-`; name a file")


def usage_error(message: str, command: str) -> InputError:
    """The parser's own complaint, with the help that lists the command's options."""
    if command == "compare" and "extra argument" in message:
        return InputError("compare takes GOOD and BAD; put the logs of a boot's nodes into one folder, and name that")
    message = message.replace("Value error, ", "").rstrip(".")
    message = re.sub(r"Input should be a valid integer.*", "it takes a whole number", message)
    return InputError(f"{message}; see `{' '.join(filter(None, ('kvforensics', command, '--help')))}`")
