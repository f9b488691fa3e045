"""What `record` costs a server. Needs SGLang and tests/sglang_rig on the path.

Two CPU servers, one recorded, take the same requests in turns. The idle one is suspended, since it would spin.
Two servers that are alike in all else can differ by 2%, so several pairs are started, one after the other.
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from server import ISOLATED, Spec, post, raise_loopback, running

PAIRS, REQUESTS = 4, 8
ROUNDS = {"": 80, "--tp 2": 16}  # for each pair, by layout
PLAIN, RECORDED = 30000, 31000  # ports


def requests(seed):
    """In one message, so that both servers form the same batches. Prompts share prefixes."""
    rng = random.Random(seed)
    systems = [rng.choices(range(100, 500), k=length) for length in (32, 64, 0)]
    prompts = [rng.choice(systems) + rng.choices(range(100, 500), k=rng.randint(5, 70)) for _ in range(REQUESTS)]
    lengths = rng.choices((2, 6, 12, 50), k=REQUESTS)
    sampling = [{"max_new_tokens": length, "temperature": 0, "ignore_eos": True} for length in lengths]
    return {"input_ids": prompts, "sampling_params": sampling}


def turn(port, processes, seed):
    for process in processes:
        process.resume()
    post(port, "/flush_cache", {})
    start = time.perf_counter()
    assert post(port, "/generate", requests(seed)) == 200
    taken = time.perf_counter() - start
    for process in processes:
        process.suspend()
    return taken


def measure_a_pair(flags, order):
    """Prints the share of throughput that is lost, and one rank's bytes for each generated token."""
    seeds = range(ROUNDS[flags] + 1)
    with ExitStack() as stack:
        servers = {}
        folders = {port: Path(stack.enter_context(tempfile.TemporaryDirectory())) for port in order}
        for port, folder in folders.items():
            servers[port] = stack.enter_context(running(folder, Spec(flags, record=port == RECORDED, port=port)))
            stack.callback(lambda processes=servers[port]: [process.resume() for process in processes])
            turn(port, servers[port], seeds[0])
        rounds = [
            {port: turn(port, servers[port], seed) for port in sorted(servers, reverse=seed % 2)} for seed in seeds[1:]
        ]
        size = max(path.stat().st_size for path in (folders[RECORDED] / "run").glob("*.kvt"))
    plain, recorded = (sum(times[port] for times in rounds) for port in (PLAIN, RECORDED))
    tokens = sum(each["max_new_tokens"] for seed in seeds for each in requests(seed)["sampling_params"])
    print(1 - plain / recorded, size / tokens)


def measure(flags):
    orders = [(PLAIN, RECORDED), (RECORDED, PLAIN)] * (PAIRS // 2)  # in which they start
    outputs = (subprocess.check_output([*ISOLATED, __file__, flags, *map(str, order)]) for order in orders)
    losses, sizes = zip(*(map(float, output.split()) for output in outputs), strict=True)
    error = statistics.stdev(losses) / PAIRS**0.5
    print(f"{flags or 'one rank'}: throughput lost {statistics.mean(losses):.1%}, standard error {error:.1%}")
    print(
        f"  by pair: {' '.join(f'{loss:.1%}' for loss in losses)}; {max(sizes):.1f} bytes a generated token", flush=True
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        raise_loopback()
        measure_a_pair(sys.argv[1], list(map(int, sys.argv[2:])))
    else:
        for layout in ROUNDS:
            measure(layout)
