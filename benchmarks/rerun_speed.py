"""What a rerun of a hundred thousand batches takes. Needs SGLang and tests/sglang_rig on the path."""

import random
import shutil
import tempfile
import time
from pathlib import Path

import polars as pl
from reruns import rerun
from server import Spec, serve

import kvforensics
from kvforensics.rerun import Request, Scenario, Server
from kvforensics.rerun.runner import Runner

PASSES = 100_000
PASSES_APART = 32  # with answers of 256 tokens on average, 8 requests run at a time
SIZES = {"context_length": 131_072, "max_total_tokens": 500_000, "max_running_requests": 2048}


def long_recording(folder):
    """Made by a rerun, since a server would take as long again."""
    rng, inputs = random.Random(0), []
    for number, at in enumerate(range(0, PASSES, PASSES_APART)):
        prompt = ((10 + rng.randrange(4), 200), (20 + number, rng.randint(1, 300)))
        inputs.append(Request(at=at, rid=f"{number:032x}", prompt=prompt, max_new_tokens=rng.randint(1, 512)))
    scenario = Scenario(server=Server(arguments=SIZES), inputs=inputs, until=2 * PASSES)
    with Runner(scenario.server) as runner:
        return shutil.copytree(runner.run(scenario).folder, folder / "long")


def timed(recording):
    start = time.perf_counter()
    report = rerun(recording)["rerun"]
    seconds = time.perf_counter() - start
    print(f"{report['matched']:,} of {report['batches']:,} batches equal, in {seconds:.0f} s", flush=True)
    return seconds / report["batches"]


def main(folder):
    serve(folder, Spec())
    batches = kvforensics.read_events(folder / "run").filter(kind="trace_batch")
    served = batches.select(pl.col("time").diff().median()).item().total_seconds()
    timed(folder / "run")
    taken = timed(long_recording(folder))
    print(f"{taken * 1000:.1f} ms a batch; {taken / served:.2f} of a CPU server's with a two-layer model")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
