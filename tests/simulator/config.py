"""What a seed decides: the server's build and settings, and the traffic it gets."""

from types import SimpleNamespace
from typing import NamedTuple

# A repeated value is a likelier one.
SETTINGS = {
    "layout": ("TP", "PP"),
    "ranks": (2, 3, 3, 4),
    "build": ("early", "middle", "late", "late", "late"),
    "buffer": ((), (), (), (1,), (1, 1), (1, 1), (1, 0)),  # ping-pong entries drawn: () is no_buffer, (1, 0) lazy
    "ids": ("hex", "hex", "short", "colliding"),
    "whole_ids": (False, True),  # in EXTENT and ADMIT, late builds only
    "trail": (True,) * 15 + (False,),  # only late builds can switch it off
    "cap": (8192,) * 8 + (30, 70),
    "chunk": (256, 512, 2048, 4096) * 4 + (64,),  # the small one runs past EXTENT's throttle
    "slots": (12, 12, 16, 20, 30),
    "max_running": (3, 5, 8),
    "host_cache": (False, True),
    "drift": (False, True),  # ranks run unequal numbers of empty passes, so slot and node ids differ
    "lag": (0, 2, 10, 30),  # seconds from the first stage to the last, at most
    "flips": (False, False, True),
    "strict": (True, True, False),  # whether a failed check stops the rank
    "live": (False, False, False, True),  # the log ends while requests still run
    "millis": (False, False, False, True),
}
ID_FORMS = {
    "hex": lambda rng, i: f"{rng.getrandbits(128):032x}",
    "short": lambda rng, i: f"weg2-{i // 10}-{i % 10}",
    "colliding": lambda rng, i: f"pdflip-24-{95 + i}",
}
EVENTS = {None: 72, "abort": 5, "retract": 7, "void": 3, "lone_void": 2, "cutover": 4, "flush": 1, "decoy": 6}


class Prompt(NamedTuple):
    """The first `length` tokens of a conversation, so prompts of one conversation share their prefix."""

    rid: str
    conversation: int | None  # None is never cached
    length: int
    output: int
    oversized: bool = False  # admission refuses it for good


class Tick(NamedTuple):
    """The input of one pass. Every rank gets the same one, which is all that keeps them in step."""

    number: int
    arrivals: list[Prompt]
    event: str | None
    coin: float
    tight: bool  # no KV room for a new request


def choose_config(rng, needs):
    config = SimpleNamespace(**{name: rng.choice(needs.get(name, values)) for name, values in SETTINGS.items()})
    config.whole_ids &= config.build == "late"
    config.trail |= config.build != "late"
    config.flips &= config.layout == "PP"
    config.longest = config.chunk * (70 if config.chunk == 64 else 3)
    config.kv_size = 2 * config.longest * (config.slots + config.max_running)
    config.start = 1_788_000_000 + rng.randrange(3_000_000)
    return config


def health_probe(coin):
    return Prompt(f"HEALTH_CHECK_{int(coin * 2**52):013x}", None, 1, 1)


def choose_waves(rng, config):
    """Bursts of traffic. The server goes idle after each."""
    prompts = []
    for i in range(rng.randint(24, 30) if config.chunk == 64 else rng.randint(20, 42)):
        rid = ID_FORMS[config.ids](rng, i)
        conversation, length, output = i, rng.randint(8, config.longest), rng.randint(1, 7)
        if prompts and rng.random() < 0.55:
            earlier = rng.choice(prompts[-12:])
            conversation = earlier.conversation
            if rng.random() < 0.4:  # a retry: the tree already has its states and refuses them
                length, output = earlier.length, earlier.output
        prompts.append(Prompt(rid, conversation, length, output, oversized=rng.random() < 0.05))
        if rng.random() < 0.04:
            prompts.append(health_probe(rng.random()))
    cuts = [0, *sorted(rng.sample(range(1, len(prompts)), rng.randint(0, 3))), len(prompts)]
    return [prompts[cuts[i] : cuts[i + 1]] for i in range(len(cuts) - 1)]
