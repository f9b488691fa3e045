"""The engine beside SGLang's allocator, on the same operations at a pool of 500,000 tokens. Needs SGLang."""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from logs import write_trace
from sglang import __version__
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator

import kvforensics
from kvforensics.replay.engine import Engine, Layout
from kvforensics.replay.ops import Do, Op

POOL, RUNNING, REQUESTS = 500_000, 32, 10_000


def bare_allocator(ops, drawn=None):
    """Nothing but `alloc` and `free`."""
    allocator, held = TokenToKVPoolAllocator(POOL, torch.float16, "cpu", None, False), {}
    for op in ops:
        if op.do is Do.RELEASE:
            allocator.free(held.pop(op.rid))
            continue
        held[op.rid] = allocator.alloc(op.pages)
        if drawn is not None:
            drawn[op.rid] = held[op.rid].tolist()


def engine(ops):
    """With its request table, its buffers and an audit."""
    replay = Engine(Layout(kv=POOL))
    replay.apply(ops)
    assert replay.audit().faults == []


def workload(longest):
    """Requests that draw up to so many tokens and release them, with the ids that SGLang chose."""
    rng, ops, live = random.Random(0), [], []
    for number in range(REQUESTS):
        live.append(f"r{number}")
        ops.append(Op(Do.DRAW, rid=live[-1], pages=rng.randint(1, longest)))
        if len(live) > RUNNING:
            ops.append(Op(Do.RELEASE, rid=live.pop(rng.randrange(RUNNING))))
    bare_allocator(ops, drawn := {})
    # As when they are read from a trace, a release shares no object with its draw.
    return ops, [op._replace(ids=json.loads(str(drawn[op.rid]))) for op in ops]


def compare(name, ours, theirs):
    times = {ours: [], theirs: []}
    for _ in range(3):
        for function, taken in times.items():
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    mine, peer = map(statistics.median, times.values())
    print(f"{name:48} {mine:6.2f} s against {peer:6.2f} s: {peer / mine:5.1f} times as fast")


def main():
    print(f"SGLang {__version__}, {torch.get_num_threads()} threads")
    for longest in (16, 256, 2048):
        free, steered = workload(longest)
        for name, ops in (("the allocator's ids", free), ("logged ids", steered)):
            compare(f"up to {longest} tokens a draw, {name}", lambda o=ops: engine(o), lambda o=free: bare_allocator(o))
    with tempfile.TemporaryDirectory() as folder:
        write_trace(path := Path(folder, "TP0.kvt"), 100_000, POOL)
        events = kvforensics.read_events(path)
    ours, theirs = (lambda e=e: kvforensics.reproduce(events, device="cpu", engine=e) for e in ("torch", "sglang"))
    compare("a whole replay of a trace, against --engine sglang", ours, theirs)


if __name__ == "__main__":
    main()
