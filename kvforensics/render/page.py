"""Lines of terminal output. Whatever goes through here is text, never an escape sequence."""

import os
import shutil
import sys
import textwrap
from typing import Any

from kvforensics.render.words import Citation, safe

PIPED_WIDTH = 80
ROLE_WIDTH = 12
STYLES, DIM = {"red": "1;31", "green": "1;32", "yellow": "1;33"}, "2"


class Page:
    def __init__(self, files: tuple[str, ...] = ()) -> None:
        self.files = files
        self.colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        known = sys.stdout.isatty() or "COLUMNS" in os.environ
        self.width = max(shutil.get_terminal_size().columns, 40) if known else PIPED_WIDTH
        self.lines: list[str] = []

    def _style(self, text: str, colour: str | None, dim: bool = False) -> str:
        style = STYLES[colour] if colour else DIM if dim else None
        return f"\x1b[{style}m{text}\x1b[0m" if self.colour and style else text

    def _wrap(self, text: str, first: str, rest: str, most: int | None = None) -> list[str]:
        indents: dict[str, Any] = {"initial_indent": first, "subsequent_indent": rest}
        return textwrap.wrap(
            safe(text), self.width, break_on_hyphens=False, max_lines=most, placeholder=" ...", **indents
        )

    def gap(self) -> None:
        self.lines += [""] if self.lines and self.lines[-1] else []

    def heading(self, label: str, text: str, colour: str, indent: int = 0) -> None:
        first, *rest = self._wrap(f"{label}  {text}", " " * indent, " " * (indent + 2))
        self.lines += [first.replace(label, self._style(label, colour), 1), *rest]

    def say(self, text: str, indent: int = 0, hang: int = 0, dim: bool = False, most: int | None = None) -> None:
        self.lines += [
            self._style(line, None, dim) for line in self._wrap(text, " " * indent, " " * (indent + hang), most)
        ]

    def verbatim(self, text: str) -> None:
        """A line to copy, which must not be folded."""
        self.lines.append(safe(text))

    def cite(self, citation: Citation, most: int = 3) -> None:
        role, *where = citation.heading(self.files)
        self.say("  ".join([f"{role:<{ROLE_WIDTH}}", *filter(None, where)]), 2, 4)
        self.say(citation.first.text.strip(), 6, dim=True, most=most)

    def show(self) -> None:
        sys.stdout.write("\n".join(self.lines).rstrip() + "\n")
