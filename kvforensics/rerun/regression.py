"""Writes a scenario as a regression test."""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any

from .faults import Fault
from .outcome import VARIATIONS
from .scenario import Scenario

WIDTH = 120
INDENT = "    "
TEMPLATE = '''\
"""It fails while SGLang's scheduler has the fault, and needs no GPU and no model. `kvforensics rerun` wrote it."""

from kvforensics.rerun import {names}

{comment}
SERVER = {server}
# `at` is a pass of the event loop. Tokens are stand-ins, in runs of (token, how often).
INPUTS = {inputs}


def test_no_{kind}():
    scenario = Scenario(server=SERVER, inputs=INPUTS, until={until})
    assert find_fault(scenario, variations={variations}) is None
'''


def as_a_test(scenario: Scenario, fault: Fault, trouble: str, release: str) -> str:
    used = {type(each).__name__ for each in (scenario, scenario.server, *scenario.inputs)}
    words = "".join(c if c.isprintable() else " " for c in f"On SGLang {release}, {trouble}")
    return TEMPLATE.format(
        names=", ".join([*sorted(used), "find_fault"]),
        comment=textwrap.fill(words, WIDTH, initial_indent="# ", subsequent_indent="# "),
        server=_code(scenario.server, depth=0, taken=len("SERVER = ")),
        inputs=_code(list(scenario.inputs), depth=0, taken=WIDTH),
        kind=fault.finding.kind if fault.finding else "crash",
        until=scenario.until,
        variations=VARIATIONS,
    )


def _code(value: Any, depth: int, taken: int) -> str:
    """On one line if it fits beside the `taken` columns, and else with a line for each part."""
    opening, parts, closing = _parts_of(value)
    if not parts:
        return opening + closing
    flat = ", ".join(label + _code(part, depth, -(1 << 60)) for label, part in parts)
    flat += "," if isinstance(value, tuple) and len(parts) == 1 else ""
    if taken + len(opening + flat + closing) < WIDTH:
        return opening + flat + closing
    inner = INDENT * (depth + 1)
    if all(isinstance(part, int) and not label for label, part in parts):
        lines = textwrap.wrap(flat, WIDTH, initial_indent=inner, subsequent_indent=inner)
    else:
        lines = [f"{inner}{label}{_code(part, depth + 1, len(inner + label))}," for label, part in parts]
    return "\n".join([opening, *lines, INDENT * depth + closing])


def _parts_of(value: Any) -> tuple[str, list[tuple[str, Any]], str]:
    """Each part has what stands before it."""
    if isinstance(value, Mapping):
        return "{", [(f"{_literal(key)}: ", part) for key, part in value.items()], "}"
    if isinstance(value, list | tuple):
        brackets = "[]" if isinstance(value, list) else "()"
        return brackets[0], [("", part) for part in value], brackets[1]
    if hasattr(value, "__dataclass_fields__"):
        return f"{type(value).__name__}(", list(_arguments_of(value)), ")"
    return _literal(value), [], ""


def _arguments_of(record: Any) -> Iterator[tuple[str, Any]]:
    for each in fields(record):
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if each.repr and getattr(record, each.name) != default:
            yield f"{each.name}=", getattr(record, each.name)


def _literal(value: object) -> str:
    """A request's id is a client's text, and stays a string whatever it holds."""
    text = ascii(value)
    return f'"{text[1:-1]}"' if isinstance(value, str) and text[0] == "'" and '"' not in text else text
