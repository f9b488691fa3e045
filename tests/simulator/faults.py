"""The faults that can be planted. Each strikes once, where a rank calls `trips` with its site."""

from typing import NamedTuple

# Which ranks go wrong, given how many there are.
SCOPES = {
    "one": lambda rng, size: [rng.randrange(size)],
    "all": lambda rng, size: list(range(size)),
    "any": lambda rng, size: SCOPES[rng.choice(("one", "all"))](rng, size),
    "follower": lambda rng, size: [rng.randrange(1, size)],
    "followers": lambda rng, size: list(range(1, size)),
}
# The settings that a fault needs.
NEEDS = {
    None: {},
    "pipeline": {"layout": ("PP",)},
    "flips": {"layout": ("PP",), "flips": (True,)},
    "extra_buffer": {"buffer": ((1,), (1, 1), (1, 0))},
}


class Fault(NamedTuple):
    description: str
    site: str
    scope: str
    kinds: str
    needs: str | None = None
    split: str | None = None  # how the plans must differ in the pass where it strikes


ALIASING = "aliasing surplus double_free"
# fmt: off
CATALOGUE = {
    "start_split": Fault(
        "one rank has lost a cached prefix and starts the request earlier",
        "match", "one", "divergence", split="start"),
    "width_split": Fault(
        "one rank narrows a chunk",
        "chunk", "one", "divergence", split="width"),
    "rid_split": Fault(
        "one rank drops a request that the others admit",
        "member", "one", "divergence", split="rid"),
    "microbatch_split": Fault(
        "one stage launches a batch in another microbatch slot",
        "microbatch", "one", "divergence", "pipeline", split="microbatch"),
    "missing_batch": Fault(
        "one rank stays alive and never plans a batch",
        "admission", "one", "divergence", split="missing_batch"),
    "prefix_told": Fault(
        "a follower is told a longer prefix than it holds and leaves the member out",
        "told", "follower", "divergence", "pipeline"),
    "prefix_shortfall": Fault(
        "a follower waits for a prefix that never arrives, then raises",
        "shortfall", "follower", "divergence", "pipeline"),
    "lone_retraction": Fault(
        "one rank retracts a running request",
        "retract", "one", "divergence"),
    "skipped_give_back": Fault(
        "no rank returns the provisional slot of a refused request",
        "give_back", "all", "leak"),
    "skipped_free_one": Fault(
        "one rank neither caches nor releases the slot of a finished request",
        "free", "one", "leak"),
    "skipped_free_all": Fault(
        "no rank caches or releases the slot of a finished request",
        "free", "all", "leak"),
    "pingpong_lost": Fault(
        "the slot that replaced a donated one is never released",
        "free_pingpong", "all", "leak", "extra_buffer"),
    "residents_kept": Fault(
        "the followers keep their residents at a cutover and refuse the rebind",
        "residents", "followers", "leak", "flips"),
    "failed_release": Fault(
        "the release of a voided request raises on one stage",
        "void", "one", "failed_release", "pipeline"),
    "health_probe": Fault(
        "only the followers queue a health probe at a cutover",
        "intake", "followers", "divergence", "flips"),
    "lock_leak": Fault(
        "a resident's tree lock outlives it, and the cutover loses the locked rows",
        "unlock", "all", "lock_leak leak", "flips"),
    "free_and_cached": Fault(
        "a cutover frees the tree's slots and leaves the nodes naming them",
        "drop", "all", ALIASING, "flips"),
    "cached_slot_freed": Fault(
        "a slot that the tree has just taken also goes to the free list",
        "insert", "any", ALIASING),
    "live_slot_freed": Fault(
        "a running request's slot goes to the free list, for a second request to draw",
        "decode", "any", ALIASING),
    "double_free": Fault(
        "a request's slot is released twice in a row",
        "second_free", "any", "double_free"),
}
# fmt: on
FAULTS = {name: fault.description for name, fault in CATALOGUE.items()}
