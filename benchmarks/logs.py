"""Made-up logs and traces of any size."""

import random
import re
import time
from collections import deque
from datetime import datetime, timedelta

WORDS = ("queue", "pages", "round", "bytes", "wait", "epoch", "rows", "fetch")
START = 1_790_000_000


def stamp(seconds):
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(START + seconds))


def hours_later(text, hours):
    def shifted(match):
        return str(datetime.fromisoformat(match[0]) + timedelta(hours=hours))

    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", shifted, text)


def write_log(path, megabytes, ranks=3, first=1):
    """A pipeline's boot log in which one line in ten is an event. Its last batch is narrower on PP1.

    The trail and every EXTENT print only early on, so the more ranks share a size, the more of it they fill.
    From batch `first=5000` the mix of lines is the same for any number of ranks.
    """
    rng = random.Random(0)
    fields = (
        " ".join(f"{rng.choice(WORDS)}={rng.randrange(10**5)}" for _ in range(rng.randint(8, 30))) for _ in range(4096)
    )
    chatter = [f"#{rng.randint(1200, 1400)} PROBE {text}" for text in fields]
    with open(path, "w") as log:
        for n in range(first, 10**9):
            last = log.tell() >= megabytes * 10**6
            rid, rows, clock = f"{rng.getrandbits(48):012x}", rng.randrange(2, 4096), stamp(n // 2)
            for rank in range(ranks):
                width = 1 if last and rank == 1 else rows
                station = f"#924D station={{}} rid={rid} mamba_slot=[{n % 24 + 1}] node=None"
                lines = [
                    *rng.choices(chatter, k=27),
                    *[f"#969 EXTENT n={n} fwd=1 reqs=[('{rid[:8]}', 0, {width}, 0, {width})]"]
                    * (n <= 400 or n % 64 == 0),
                    *[station.format("alloc")] * (n <= 4096),
                    f"#969N ADMIT slot={n % ranks} fwd_ct={n - 1} bs=1 extend={width} input_ids=None rids=[{rid[:8]}]",
                    f"Decode batch, #running-req: 1, #full token: {rows}, full token usage: 0.03, mamba num: 1, "
                    "mamba usage: 0.04, cuda graph: True, gen throughput (token/s): 38.00, #queue-req: 0",
                    *[station.format("free")] * (n <= 4096),
                    *["#924D CAP REACHED: 1 station event(s) suppressed after 8192 distinct pairs."] * (n == 4097),
                ]
                log.writelines(f"[{clock} PP{rank}] {line}\n" for line in lines)
            if last:
                return


def trace_lines(tokens, running=16, prompt=64, output=96):
    """The endless trace of a healthy rank: waves of requests that prefill, decode, are cached and are evicted."""
    free, cached, batches = deque(range(1, tokens + 1)), deque(), 0
    yield "begin", "version=1 sglang=1.0.1 cache=RadixCache"
    yield "pool", f"pool=kv size={tokens} page_size=1"

    def ids(pages):
        return ",".join(map(str, pages))

    def batch(mode, members):
        return (
            "batch",
            f"n={batches} mode={mode} available={len(free)} evictable={evictable} protected={protected} reqs={members}",
        )

    for wave in range(10**9):
        evictable, protected = len(cached) * (prompt + output), 0
        while len(free) < running * (prompt + output):
            free += (pages := cached.popleft())
            evictable -= len(pages)
            yield "evict", f"pool=kv ids={ids(pages)} at=radix_cache.py:590"
        held = {f"{wave:024x}{i:08x}": [] for i in range(running)}
        for rid, pages in held.items():
            batches += 1
            yield "match", f"rid={rid} tip=0 length=0 at=schedule_batch.py:1166"
            yield batch("extend", f"{rid}:0:{prompt}")
            pages += [free.popleft() for _ in range(prompt)]
            yield "draw", f"pool=kv rid={rid} ids={ids(pages)} at=common.py:282"
            yield "insert", f"rid={rid} tip=0 ids={ids(pages)} at=radix_cache.py:510"
            yield "lock", f"rid={rid} tip={pages[-1]} at=radix_cache.py:537"
            protected += prompt
        for position in range(prompt, prompt + output):
            batches += 1
            yield batch("decode", ",".join(f"{rid}:{position}:{position + 1}" for rid in held))
            for rid, pages in held.items():
                pages.append(free.popleft())
                yield "draw", f"pool=kv rid={rid} ids={pages[-1]} at=common.py:282"
        for rid, pages in held.items():
            yield "insert", f"rid={rid} tip={pages[prompt - 1]} ids={ids(pages[prompt:])} at=radix_cache.py:460"
            yield "unlock", f"rid={rid} tip={pages[prompt - 1]} at=radix_cache.py:480"
            yield "finish", f"rid={rid} at=batch_result_processor.py:868"
            cached.append(pages)


def write_trace(path, events, tokens=200_000):
    with open(path, "w") as trace:
        for seq, (op, fields) in zip(range(1, events + 1), trace_lines(tokens), strict=False):
            if seq % 1000 == 1:
                clock = stamp(seq // 1000)
            trace.write(f"[{clock}.{seq % 1000:03d} TP0] #KVT {op} seq={seq} {fields}\n")
