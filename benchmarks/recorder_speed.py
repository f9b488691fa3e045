"""What `record` costs a server. Needs SGLang and tests/sglang_rig on the path.

Two CPU servers, one recorded, take the same requests in turns. The idle one is suspended, since it would spin.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from server import ISOLATED, Spec, post, raise_loopback, running, traffic

ROUNDS, REQUESTS = 100, 8
LAYOUTS = ("--tp 2", "")


def turn(port, processes, seed):
    for process in processes:
        process.resume()
    post(port, "/flush_cache", {})
    start = time.perf_counter()
    assert traffic(port, REQUESTS, seed, aborts=False) == REQUESTS
    taken = time.perf_counter() - start
    for process in processes:
        process.suspend()
    return taken


def measure(flags):
    with ExitStack() as stack:
        servers = {}
        for port, record in ((30000, False), (31000, True)):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            servers[port] = stack.enter_context(running(folder, Spec(flags, record=record, port=port)))
            stack.callback(lambda processes=servers[port]: [process.resume() for process in processes])
            turn(port, servers[port], 0)
        rounds = [
            {port: turn(port, servers[port], seed) for port in sorted(servers, reverse=seed % 2)}
            for seed in range(1, ROUNDS + 1)
        ]
    plain, recorded = (sum(times[port] for times in rounds) for port in servers)
    error = statistics.stdev(1 - times[30000] / times[31000] for times in rounds) / ROUNDS**0.5
    print(f"{flags or 'one rank'}, {ROUNDS * REQUESTS} requests: {plain:.1f} s plain, {recorded:.1f} s recorded")
    print(f"throughput lost: {1 - plain / recorded:.1%}, standard error {error:.1%}")


if __name__ == "__main__":
    if sys.argv[1:]:
        raise_loopback()
        measure(sys.argv[1])
    else:
        for layout in LAYOUTS:
            subprocess.run([*ISOLATED, __file__, layout], check=True)
