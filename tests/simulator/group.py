"""The ranks together: the clock, the lock step, and how the group ends once it falls out of step."""

import random
from itertools import accumulate

from .config import EVENTS, Tick, choose_config, choose_waves
from .emitter import Crash
from .faults import NEEDS, SCOPES
from .scheduler import Scheduler

MAX_PASSES = 4000
MAX_CUTOVERS = 4  # each one restarts every prefill, so more could starve a long prompt
EVENT_NAMES, EVENT_WEIGHTS = list(EVENTS), list(accumulate(EVENTS.values()))


class Ended(Exception):
    pass


def classify(ours, theirs):
    """How two plans differ, in the fork's order of precedence."""
    if not (ours and theirs and ours.mode == theirs.mode):
        return "missing_batch"
    for column, name in enumerate(("rid", "start", "width")):
        if [member[column] for member in ours.members] != [member[column] for member in theirs.members]:
            return name
    return "microbatch"


class Group:
    def __init__(self, rng, fault):
        self.rng, self.fault = rng, fault
        self.config = config = choose_config(rng, NEEDS[fault and fault.needs])
        self.ranks = [Scheduler(i, config, random.Random(rng.random())) for i in range(config.ranks)]
        self.waves = choose_waves(rng, config)
        self.targets = [self.ranks[i] for i in SCOPES[fault.scope](rng, config.ranks)] if fault else []
        self.fuse = rng.randrange(sum(map(len, self.waves)))  # arrivals to go until the fault is armed
        self.now, self.lag, self.passes = config.start + 1.0, 0.0, 0
        self.split = None  # (pass, how the plans differed)
        self.ending = None

    def run(self):
        try:
            for wave in self.waves:
                self.serve(list(wave), cut=self.config.live and wave is self.waves[-1])
                self.step([], "flush" if self.rng.random() < 0.25 else None)
                self.now += self.rng.uniform(1, 90)
        except Ended as ended:
            self.ending = str(ended)
        else:
            self.ending = "idle"
        return self

    def serve(self, wave, cut):
        rng = self.rng
        while wave or any(rank.requests for rank in self.ranks):
            # Stopping right after a fault would leave it looking like lag.
            settled = all(rank.tripped is None or rank.tripped + 8 < self.passes for rank in self.targets)
            if (cut and not wave and settled) or self.passes > MAX_PASSES:
                assert self.targets or self.passes <= MAX_PASSES, "a healthy group is stuck"
                raise Ended("live")
            arrivals = [wave.pop(0) for _ in range(min(len(wave), rng.choice((0, 0, 0, 0, 1, 1, 3))))]
            (event,) = rng.choices(EVENT_NAMES, cum_weights=EVENT_WEIGHTS)
            if self.config.chunk == 64 and rng.random() < 0.8:  # as many events per request as with large chunks
                event = None
            if event == "cutover" and not (self.config.flips and self.ranks[0].out.counts[event] < MAX_CUTOVERS):
                event = None
            self.step(arrivals, event)

    def step(self, arrivals, event):
        self.passes += 1
        tick = Tick(self.passes, arrivals, event, self.rng.random(), self.rng.random() < 0.2)
        if 0 <= self.fuse < len(arrivals):
            for rank in self.targets:
                rank.armed = self.fault.site
        self.fuse -= len(arrivals)
        self.advance_clocks(barrier=event == "cutover")
        plans = self.on_each(lambda rank: rank.plan(tick))
        if any(plan != plans[0] for plan in plans):
            self.fall_apart(plans)
        self.on_each(lambda rank: rank.execute(plans[0]))
        for rank in self.ranks:
            rank.audit()

    def advance_clocks(self, barrier):
        self.now += self.rng.uniform(0.1, 1.5)
        self.lag = min(max(self.lag + self.rng.uniform(-0.1, 0.2) * self.config.lag, 0), self.config.lag)
        if barrier:
            self.now = self.latest()
        if barrier or not self.ranks[0].pipelined:
            self.lag = 0
        for rank in self.ranks:
            rank.out.clock = max(rank.out.clock, self.now + self.lag * rank.index / (self.config.ranks - 1))

    def latest(self):
        return max(self.now, *(rank.out.clock for rank in self.ranks))

    def on_each(self, action):
        results, dead = [], {}
        for rank in self.ranks:
            try:
                results.append(action(rank))
            except Crash as crash:
                dead[rank] = str(crash)
                if crash.starves:
                    break
        if dead:
            self.die(dead)
        return results

    def die(self, errors):
        for rank, error in errors.items():
            rank.out.traceback(error)
        noticed = self.latest() + 1
        for rank in self.ranks:
            if rank not in errors:
                rank.out.clock = noticed
                rank.out.traceback("RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer")
        raise Ended("crash")

    def fall_apart(self, plans):
        odd = next(i for i, plan in enumerate(plans) if plan != plans[0])
        how = classify(plans[0], plans[odd])
        self.split = self.passes, how
        members = [set(plan.members if plan else ()) for plan in plans]
        for rank in self.targets:
            rank.bad_rids.update(rid for rid, _, _ in set.union(*members) - set.intersection(*members))
        if self.ranks[0].pipelined:
            self.drain_pipeline(plans, odd, how)
        # A log that just stops after a missing batch could not be told from lag.
        ending = self.rng.choice(("timeout", "hang") if how == "missing_batch" else ("timeout", "hang", "live"))
        if ending != "live":
            spinning = [rank for rank in self.ranks if plans[rank.index] is None] or self.ranks[odd:]
            self.spin(spinning, seconds=120 if ending == "timeout" else 400)
        if ending == "timeout":
            error = "RuntimeError: Timed out waiting 120000ms for recv operation to complete"
            blocked = [rank for rank in self.ranks if rank not in spinning]
            for rank in blocked:
                rank.out.clock = self.latest()
            self.die(dict.fromkeys(blocked, error))
        raise Ended(ending)

    def drain_pipeline(self, plans, odd, how):
        """Each stage launches once its upstream has; the first that disagrees passes nothing on."""
        sent, ours, stage = plans[0], plans[odd], self.ranks[odd]
        flows = True
        for rank, plan in zip(self.ranks, plans, strict=True):
            if not plan or plan.mode == "deferred":
                flows = False
            elif not flows or rank.index > odd:
                rank.out.hide("admit")
            elif rank is stage and how == "microbatch" and self.rng.random() < 0.5:
                rids = ",".join(stage.out.batch_id(rid) for rid, _, _ in ours.members)
                self.stop(
                    stage,
                    f"#1004 SLOT DISAGREEMENT: PP{odd} is launching slot {ours.microbatch} (fwd_ct={stage.forwards}, "
                    f"rids=[{rids}], extend={ours.width}) but the upstream's proxy names slot {sent.microbatch} "
                    "(same pass)",
                )
            else:
                rank.launch(plan)
        if how in ("rid", "start", "width") and ours.mode == "prefill" and sent.width != ours.width:
            geometry = [(stage.out.batch_id(rid), *span) for rid, *span in (sent.members[0], ours.members[0])]
            if self.rng.random() < 0.6:
                self.stop(
                    stage,
                    f"#1233 W27 PP WIDTH DIVERGENCE REFUSED: received hidden_states with {sent.width} row(s) for a "
                    f"batch of {ours.width} token(s) (sender_geom={geometry[0]} receiver_geom={geometry[1]}). "
                    "The stages planned different batches.",
                )

    def stop(self, rank, message):
        rank.out.signs.add("failure")
        self.die({rank: f"RuntimeError: {message}"})

    def spin(self, ranks, seconds):
        """Ranks that are stuck outside the collective look alive, while those inside it fall silent."""
        start = self.latest()
        for rank in ranks:
            for i in range(1, seconds // 20 + 1):
                rank.out.clock, seen = start + 20 * i, 25 * i
                rank.out.say(
                    f"#1000 SLOT-OCCUPANT rank={rank.index} seen={seen} reasons={{'no-statement': {seen}}} "
                    "specimens=-. Counts are cumulative."
                    if rank.pipelined
                    else f"#969H BACKUP n={i} mamba_value=EMPTY counts={{'EMPTY': {i}}}"
                )
