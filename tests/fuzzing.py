"""What the fuzzers run on their bytes. As a script, it runs atheris: see docs/architecture.md."""

import contextlib
import gzip
import io
import random
import re
import sys
import tempfile
from pathlib import Path

from support import FIXTURES


def _seeds():
    """The ends of the fixtures, where their faults are, and every format's sample."""
    from kvforensics.parsers.formats.table import BUILT_IN

    for path in sorted([*FIXTURES.glob("st*/*.log"), *FIXTURES.glob("traces/*/*1.kvt.gz")]):
        data = path.read_bytes()
        yield b"".join(
            gzip.decompress(data).splitlines(True)[:45] if path.suffix == ".gz" else data.splitlines(True)[-45:]
        )
    for start in range(0, len(BUILT_IN), 12):
        samples = (
            f"[2026-09-04 21:00:00 PP{rank}] {form.sample}\n"
            for form in BUILT_IN[start : start + 12]
            for rank in (0, 1)
        )
        yield "".join(samples).encode()


SEEDS = list(_seeds())


def exercise(data):
    """Every command on these bytes. Returns the verdict or the refusal; any exception is a find."""
    import kvforensics
    from kvforensics.render import diffs, markdown, terminal
    from kvforensics.render.html.page import render_report

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        (path := Path(folder, "fuzz.log")).write_bytes(data)
        try:
            events = kvforensics.read_events(path)
            analysis, _ = render_report(events)
        except kvforensics.InputError as error:
            return str(error)
        terminal.show_analysis(analysis, ["fuzz.log"])
        markdown.markdown(analysis)
        terminal.show_history(kvforensics.history(events, slot=7), {})
        diffs.show_diff(kvforensics.diff(events, "first" if analysis.findings else "end"))
        if not re.search(rb"\d{7}", data):  # a legal pool of millions only makes a run slow
            with contextlib.suppress(kvforensics.InputError):  # a log may hold too little to replay
                terminal.show_replay(kvforensics.reproduce(events, device="cpu"))
    return analysis.verdict


def mutate(data, limit, seed):
    """Most faults lie behind the parser, so whole lines and numbers change more often than bytes."""
    rng, lines = random.Random(seed), data.splitlines(True) or [b""]
    for _ in range(rng.randint(1, 6)):
        at, other = rng.randrange(len(lines)), rng.choice(rng.choice((data or b" ", *SEEDS[-8:])).splitlines(True))
        number = rng.choice((b"0", b"1", b"2", b"7", b"-1", b"999", b"None", b""))
        renumbered = re.sub(rb"(?<=[=\[ P])\d+(?![-:\d])", lambda m, n=number: rng.choice((n, m[0], m[0])), lines[at])
        lines[at] = rng.choice((b"", lines[at] + other, renumbered, atheris.Mutate(lines[at], len(lines[at]) + 9)))
    return b"".join(lines)[:limit]


if __name__ == "__main__":
    import atheris

    exercise(SEEDS[0])
    for name, module in list(sys.modules.items()):
        for member in list(vars(module).values()) if name.startswith("kvforensics.") else ():
            for function in vars(member).values() if isinstance(member, type) else [member]:
                if getattr(function, "__module__", None) == name and hasattr(function, "__code__"):
                    atheris.instrument_func(function)
    for number, seed in enumerate(SEEDS):
        Path(sys.argv[1], f"seed{number}").write_bytes(seed)
    atheris.Setup(sys.argv, exercise, custom_mutator=mutate)
    atheris.Fuzz()
