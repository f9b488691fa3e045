"""Which events a user asks for. It loads nothing, so that the command line can build it before polars is needed."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Filters(NamedTuple):
    ranks: Sequence[str] = ()
    kinds: Sequence[str] = ()
    rid: str | None = None
    slot: int | None = None
    since: str | None = None
    until: str | None = None
    boot: int | str | None = None

    @property
    def leave_holes(self) -> bool:
        """Whether they drop lines from the start or the middle of a rank's own."""
        return bool(self.kinds or self.rid or self.since or self.slot is not None)


def listed(values: Sequence[str] | None) -> list[str]:
    """An option may repeat, or have commas."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def rank_as_printed(typed: str) -> str:
    return re.sub(r"\b[a-z_]+\d+\b", lambda tag: tag[0].upper(), typed)


def rid_as_printed(pasted: str | None) -> str | None:
    """Less what a log puts around an id, as in `rid='a1b2',`."""
    labelled = re.fullmatch(r"""rid=['"]?([^'",]+)['"]?,?""", pasted or "")
    return labelled[1] if labelled else pasted
