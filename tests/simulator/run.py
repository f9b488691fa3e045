"""A finished run: its log, and what really happened."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import chain, count, product
from types import SimpleNamespace

from .faults import CATALOGUE
from .group import Group


@dataclass(frozen=True)
class Truth:
    kinds: frozenset[str]  # the finding kinds that would be right
    ranks: tuple[str, ...]  # where the fault was planted
    slots: dict[str, frozenset[int]]  # per planted rank, with the slots corrupted later
    rids: frozenset[str]  # `culprits`, and those that later shared a slot or were in a batch that split
    visible: bool  # whether `signs` has anything
    culprits: frozenset[str]  # the requests that the fault itself struck
    signs: frozenset[str]  # of: ledger, guard, failure, negative_usage, difference, last_step, both_tenancies


@dataclass(frozen=True)
class Run:
    truth: Truth | None
    config: SimpleNamespace
    ending: str  # idle, live (the log just stops), hang or crash
    counts: Counter  # how often each loss and event occurred, over all ranks
    records: list[list[tuple[float, str]]]  # per rank

    def text(self, shuffle: int | None = None) -> str:
        """The log in time order, or with `shuffle` another interleaving of the same per-rank records."""
        if shuffle is None:
            return "".join([text for _, text in sorted(chain(*self.records), key=lambda record: record[0])])
        rng, parts = random.Random(shuffle), []
        longest_burst = rng.choice((1, 8, 60))
        pending = [records[::-1] for records in self.records]
        while pending:
            records = rng.choice(pending)
            parts += [records.pop()[1] for _ in range(min(len(records), rng.randint(1, longest_burst)))]
            pending = [records for records in pending if records]
        return "".join(parts)


def simulate(seed: int, fault: str | None = None) -> Run:
    """Run one server. A seed whose traffic gives the fault no place to strike is retried with derived seeds."""
    planned = None if fault is None else CATALOGUE[fault]
    for attempt in count():
        group = Group(random.Random(f"{seed} {fault} {attempt}"), planned).run()
        if planned is None or is_planted(group):
            break
    records = [rank.out.records for rank in group.ranks]
    if planned is None and group.ending == "live":  # copied from a running server: lagging stages end sooner
        records = [[record for record in own if record[0] <= group.now + 1] for own in records]
    counts = sum((rank.out.counts for rank in group.ranks), Counter())
    return Run(planned and truth_of(group), group.config, group.ending, counts, records)


def is_planted(group):
    struck = {rank.tripped for rank in group.targets}
    if None in struck or len(struck) > 1:
        return False
    return not group.fault.split or group.split == (*struck, group.fault.split)


def truth_of(group):
    targets = group.targets
    healthy = [rank for rank in group.ranks if rank not in targets]
    signs = set().union(*(rank.out.signs for rank in group.ranks))
    for bad, good in product(targets, healthy):
        last = min(bad.out.step, good.out.step)
        signs |= {"difference" if step < last else "last_step" for step in steps_that_differ(bad.out, good.out)}
    if any({(a, slot), (b, slot)} <= rank.out.shown for rank in targets for slot, a, b in rank.overlaps):
        signs.add("both_tenancies")
    culprits = frozenset().union(*(rank.culprits for rank in targets))
    return Truth(
        kinds=frozenset(group.fault.kinds.split() + ["divergence"] * bool(healthy)),
        ranks=tuple(rank.out.tag for rank in targets),
        slots={rank.out.tag: frozenset(rank.bad_slots) for rank in targets},
        rids=culprits.union(*(rank.bad_rids for rank in targets)),
        visible=bool(signs),
        culprits=culprits,
        signs=frozenset(signs),
    )


def steps_that_differ(ours, theirs):
    for key in ours.compared.keys() | theirs.compared.keys():
        a, b = ours.compared.get(key, []), theirs.compared.get(key, [])
        if a != b and a is not None and b is not None:
            yield key[0]
