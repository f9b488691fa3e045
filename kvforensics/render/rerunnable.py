"""Whether `rerun` would take a recording. Only first lines are read, since the inputs may be long."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kvforensics.parsers.errors import InputError
from kvforensics.parsers.packed.inputs import MARK, VERSION
from kvforensics.parsers.text.bundles import opened
from kvforensics.parsers.text.chunks import read_chunks
from kvforensics.parsers.text.sources import Source

from ..rerun.recorded import FAMILIES, LIMITS, REFUSED

TRACE_SUFFIX = ".kvt"
HEAD_BYTES = 1 << 16


def would_be_accepted(files: Sequence[Path]) -> bool:
    try:
        leaders = [header for header in map(_header, files) if header.get("leads")]
        can_run = bool(leaders) and all(map(_has_a_stand_in, leaders))
    except (InputError, ValueError, TypeError, LookupError, AttributeError, RecursionError):  # it is damaged
        return False
    return can_run and all(file.with_suffix(TRACE_SUFFIX).exists() for file in files)


def _header(file: Path) -> Any:
    chunks = (chunk for source in opened(Source(str(file))) for chunk in read_chunks(source, HEAD_BYTES))
    return json.loads(next(chunks, b"").partition(b"\n")[0])


def _has_a_stand_in(header: dict[str, Any]) -> bool:
    return (
        header[MARK] == VERSION
        and header["family"] in FAMILIES
        and REFUSED.keys().isdisjoint(header["features"])
        and all(header["arguments"].get(name, 1) <= most for name, most in LIMITS.items())
    )
