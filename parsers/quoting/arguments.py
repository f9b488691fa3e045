"""A server's arguments, from its `server_args=` line as it was written, and which of their values may be shown."""

import re
from collections.abc import Iterator

from .vocabulary import ANNOUNCES_A_SECRET, WITHHELD

PIECE = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^'"()\[\]{},]+|.""")
ARGUMENT = re.compile(r"\s*'?([a-z]\w{0,79})'?(?:=|: )(.*)", re.ASCII)
SWITCH = re.compile(r"None|True|False")
FIGURE = re.compile(r"-?\d{1,12}(?:\.\d+)?(?:e-?\d+)?", re.ASCII)
CHOICE = re.compile(r"'([A-Za-z][\w+-]{0,29})'", re.ASCII)
TAKES_A_CHOICE = re.compile(
    r"(?:\w+_)?(?:backend|dtype|policy|strategy|mode|algorithm|quantization|format|device|method|layout|parser|level)"
)
MAY_BE_A_SECRET = re.compile(rf"{ANNOUNCES_A_SECRET}|key|seed|_token$")


def arguments_in(line: str) -> dict[str, str]:
    """Each value as it is printed, secrets included."""
    matches = (ARGUMENT.fullmatch(item) for item in _outermost_items(line))
    return {match[1]: match[2] for match in matches if match}


def _outermost_items(line: str) -> Iterator[str]:
    """The last is left out if the line is cut."""
    depth, item = 0, ""
    for piece in PIECE.findall(line):
        if depth == 1 and piece in ",)}":
            yield item
            item = ""
        elif depth:
            item += piece
        depth += (piece in "([{") - (piece in ")]}")


def shown_value(name: str, value: str) -> str:
    """A switch, a figure or one of a few choices. Any other may be a path, an address or a key."""
    if SWITCH.fullmatch(value) or (FIGURE.fullmatch(value) and not MAY_BE_A_SECRET.search(name)):
        return value
    choice = CHOICE.fullmatch(value) if TAKES_A_CHOICE.fullmatch(name) else None
    return choice[1] if choice else WITHHELD
