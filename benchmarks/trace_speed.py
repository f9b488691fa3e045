"""What a trace takes on disk, and what an hour of it takes to analyse. Needs tests/ on the path."""

import multiprocessing
import sys
import tempfile
from pathlib import Path

from analysis_speed import COMMAND, measure
from long_traces import Server, write_packed

HOUR = 180_000  # steps
RANKS = 8
SIZES = {"pool": 500_000, "prompt": 500, "output": 1000}
# The least that any reader must do.
UNZIP = (
    "import gzip, pathlib, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir():\n    sum(1 for _ in gzip.open(path))"
)


def write(path, running, steps, faults=()):
    server = Server(running=running, faults=dict(faults), **SIZES)
    size = write_packed(path, path.stem, server.records(steps)).stat().st_size
    tokens = server.prompt_tokens + server.output_tokens
    return (
        f"{running:4} running: {size / tokens:4.1f} bytes a token; {size / server.output_tokens:4.1f} a generated one"
    )


def main(folder):
    # Other processes write the traces, since a child's peak memory would include this one's.
    with multiprocessing.Pool() as pool:
        print(*pool.starmap(write, [(folder / f"TP{n}.kvt", n, 3_000_000 // n) for n in (1, 8, 40, 256)]), sep="\n")
        for name, faults in (("healthy", {}), ("leaks", {HOUR // 3: "leak"})):
            (folder / name).mkdir()
            pool.starmap(write, [(folder / name / f"TP{rank}.kvt", 40, HOUR, faults) for rank in range(RANKS)])
    commands = {
        "an hour of 8 ranks": (0, COMMAND, folder / "healthy"),
        "with a leak after 20 minutes": (1, COMMAND, folder / "leaks"),
        "gzip alone, line by line": (0, sys.executable, "-c", UNZIP, folder / "healthy"),
    }
    healthy, _, unzipping = measure(commands, runs=1).values()
    print(f"{healthy / unzipping:.1f} times gzip alone")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
