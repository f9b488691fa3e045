"""Feeds a recording's inputs to SGLang's own scheduler. A written regression test imports these names.
May import: the API and the recorder. This file loads nothing heavy, since `inside` is imported in SGLang's process."""

from pathlib import Path

from kvforensics.parsers.errors import InputError

from .scenario import Abort, CloseSession, Continue, Expiry, Flush, OpenSession, Pause, Request, Scenario, Server

__all__ = [
    "Abort",
    "CloseSession",
    "Continue",
    "Expiry",
    "Flush",
    "OpenSession",
    "Pause",
    "Request",
    "Scenario",
    "Server",
    "find_fault",
]


def find_fault(scenario: Scenario, variations: int = 0, sglang_path: str | Path | None = None) -> str | None:
    """The first finding or crash of the scenario, or of a variation that moves its last inputs by a few passes.

    Raises an InputError where a run with no fault shows nothing.
    """
    from .runner import Runner
    from .variations import vary

    with Runner(scenario.server, sglang_path=Path(sglang_path) if sglang_path else None) as runner:
        for each in (scenario, *(variation.scenario for variation in vary(scenario, variations))):
            run = runner.run(each)
            if run.trouble:
                return run.trouble
            if doubt := run.doubt if each is scenario else run.doubt_as_a_variation:
                raise InputError(doubt)
    return None
