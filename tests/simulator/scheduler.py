"""One rank's scheduling pass: admit, plan, launch, complete."""

from typing import NamedTuple

from .cutover import cut_over
from .emitter import DECOYS, Crash
from .idle import check_ledger, flush
from .memory import Request
from .rank import Rank

MAX_NEW_MEMBERS = 4
DECODE_LOG_INTERVAL = 4


class Plan(NamedTuple):
    mode: str  # "prefill", "decode", or "deferred" for a prefill that got no slots
    microbatch: int
    members: list[tuple[str, int, int]]  # rid, start, end

    @property
    def width(self):
        return sum(end - start for _, start, end in self.members)


class Scheduler(Rank):
    def __init__(self, index, config, rng):
        super().__init__(index, config)
        self.rng = rng  # only for what healthy ranks may do differently
        self.queue, self.running, self.batch = [], [], []
        self.chunked = None
        self.pipelined = config.layout == "PP"
        self.pool_full = False
        self.forwards = self.last_width = self.cached_tokens = 0
        for _ in range(1 + config.flips):
            self.out.say(
                f"Mamba Cache is allocated. max_mamba_cache_size: {config.slots}, conv_state size: 0.02GB, "
                "ssm_state size: 0.75GB "
            )

    def plan(self, tick):
        self.tick, self.out.step = tick, tick.number
        for prompt in tick.arrivals:
            self.enqueue(prompt)
        if tick.event == "cutover":
            return cut_over(self)
        if tick.event == "abort":
            self.abort()
        if tick.event == "decoy":
            self.out.say(self.rng.choice(DECOYS))
        if not self.requests:
            check_ledger(self)
        if tick.event == "flush":
            flush(self)
        if self.queue and not (self.running or self.pool_full) and self.trips("admission", self.queue[:1]):
            return None
        microbatch = tick.number % self.config.ranks if self.pipelined else 0
        self.batch = self.admit()
        if self.batch:
            if self.pipelined and self.trips("microbatch", self.batch):
                microbatch = (microbatch + 1) % self.config.ranks
            return self.prepare(microbatch)
        if len(self.running) > 1 and (tick.event == "retract" or self.trips("retract", self.running[-1:])):
            req = self.running.pop()
            self.release(req)
            self.requeue(req, "_retract_decode_and_requeue")
        self.batch = list(self.running)
        return Plan("decode", microbatch, [(req.rid, 0, 1) for req in self.batch]) if self.batch else None

    def enqueue(self, prompt):
        req = self.requests[prompt.rid] = Request(*prompt)
        self.queue.append(req)
        return req

    def requeue(self, req, site):
        self.queue.append(req)
        self.out.compare("retract", req.rid[:8])
        self.out.say(
            f"#969AD RETRACT site={site} rank={self.index if self.config.layout == 'PP' else 0} rid={req.rid[:8]} "
            f"fwd_ct={self.forwards} prefix_len=0 n={self.out.count('retraction')}"
        )

    def retire(self, req, source):
        source.remove(req)
        del self.requests[req.rid]
        self.pool_full = False

    def abort(self):
        # Queued requests that hold a slot go first: theirs is the release that prints nothing.
        waiting = [req for req in self.queue if req.slot] or [req for req in self.queue if not req.ready]
        if source := (self.queue if waiting else self.running):
            req = (waiting or source)[0]
            self.release(req)
            self.retire(req, source)

    def admit(self):
        config, busy = self.config, bool(self.running or self.chunked)
        batch, budget = [], config.chunk
        if req := self.chunked:
            req.end = min(req.length, req.done + budget)
            batch, budget = [req], budget - (req.end - req.done)
        room = min(MAX_NEW_MEMBERS, config.max_running - len(self.running) - len(batch))
        if self.pool_full:
            room = 0 if busy else 1
        if config.drift:
            self.pool.free.rotate(-self.rng.randrange(3))
        self.pool.open_group(len(self.queue))
        for req in [req for req in self.queue if req.ready <= self.tick.number]:
            if not room:
                break
            refused, parked = not budget or (self.tick.tight and busy), req.node is not None
            if not (refused or parked or req.oversized) and self.drops(req, batch):
                continue
            if not parked and not self.match(req):
                break
            if req.oversized:
                self.give_back(req, "weg2_x_refusal")
                self.retire(req, self.queue)
            elif refused:
                self.refuse(req, parked)
                break
            else:
                self.queue.remove(req)
                req.end = min(req.length, req.done + budget)
                batch.append(req)
                budget, room = budget - (req.end - req.done), room - 1
        self.pool.close_group()
        return batch

    def refuse(self, req, parked):
        if parked:
            if (k := self.out.count("kept")) <= 8 or k % 256 == 0:
                self.out.say(f"#991 MAMBA SLOT KEPT rid={req.rid} result=NO_TOKEN occurrence={k}: drawn earlier")
            return
        site = "pp_not_named" if self.pipelined and self.index else "admission_revert"
        self.give_back(req, site)
        # A stage that spins through one more pass matches and refuses the request again.
        spins = self.pipelined and self.config.drift and self.rng.random() < 0.3
        if spins and self.tripped != self.tick.number and self.match(req):
            self.give_back(req, site)

    def drops(self, req, batch):
        """The faults that strike as a request is admitted. True when this rank leaves it out."""
        if batch and self.trips("member", [req]):
            self.retire(req, self.queue)
            return True
        if self.armed not in ("match", "told", "shortfall") or not (self.pipelined or self.armed == "match"):
            return False
        site, node = self.armed, self.tree.match(req.conversation, req.length - 1)
        if not node.depth or node.locks or node.slot is None:
            return False
        self.trips(site, [req])
        node.backed_up = False
        self.pool.release(self.tree.evict(node))
        told, local = node.depth, self.tree.match(req.conversation, req.length - 1).depth
        if site == "told":
            self.out.say(
                f"#791 PP-ADMISSION unhonourable prefix on rank {self.index}: rid={req.rid} told={told} local={local} "
                "-- the member is left out",
                sign="failure",
            )
        if site == "shortfall":
            bound = min(45, 2 + (told - local) / 1024)
            self.out.say(
                f"#1175 PREFIX-EXEC UNDER-COVERAGE rid={req.rid} local={local} scheduled={told} deficit={told - local} "
                f"bound={bound:.2f}s host_hit=0 storage=True (n=1): waiting for the rest",
                sign="failure",
            )
            self.out.clock += bound
            raise Crash(
                f"RuntimeError: #968 PREFIX MATERIALISATION SHORTFALL for rid={req.rid}: the decision names "
                f"prefix_len={told}, this rank holds {local} after waiting {bound:.2f}s of a {bound:.2f}s "
                "length-priced bound (nothing arrived; served 0 so far). host_hit_length=0 best_match_node=ABSENT "
                "storage_enabled=True. The group stops.",
                starves=True,
            )
        return site == "told"

    def prepare(self, microbatch):
        last = self.batch[-1]
        if last.end - last.done > 1 and self.trips("chunk", [last]):
            last.end -= (last.end - last.done) // 2
        plan = Plan("prefill", microbatch, [(req.rid, req.done, req.end) for req in self.batch])
        self.cached_tokens = sum(req.done for req in self.batch if req is not self.chunked)
        self.out.extent(plan.members)
        if not (pool := self.allocate(self.batch)):
            return plan
        if (k := self.out.count("rollback")) <= 3 or k % 1000 == 0:
            locked = sum(node.locks > 0 for node in self.tree.on_device())
            self.out.say(
                f"{pool} slot pool exhausted and nothing evictable (all in use): deferring this batch of "
                f"{len(self.batch)} request(s). occurrence={k} pool={self.config.slots} "
                f"available={len(self.pool.free)} mamba_evictable=0 mamba_protected={locked}"
            )
        self.pool_full = True
        self.put_back()
        return plan._replace(mode="deferred")

    def put_back(self):
        self.queue[:0] = [req for req in self.batch if req is not self.chunked]

    def execute(self, plan):
        if plan is None or plan.mode == "deferred":
            return
        if self.pipelined and plan.mode == "prefill":
            if self.tick.event == "void":
                self.void(plan)
                return
            if self.tick.event == "lone_void" and self.index == int(self.tick.coin * self.config.ranks):
                self.out.count("lone_void")
                self.report_void(plan)
                self.out.extent(plan.members, compared=False)
        self.launch(plan)
        self.complete(plan)

    def report_void(self, plan):
        for req in self.batch:
            if (seen := self.out.count(("void", req.rid))) == 1 or seen % 64 == 0:
                self.out.say(
                    f"#984 VOID-PARK rank={self.index} rid={req.rid} prefix={req.done} kept_pages=~{req.done} "
                    f"chunk_given_back=True lock_ref_returned=False from-slot={plan.microbatch} route=own-void: "
                    f"it keeps its prefix, so nobody is told=0 later (seen={seen})"
                )

    def void(self, plan):
        """Discard the pass. Its members wait at the head of the queue with their slots."""
        self.out.count("void")
        self.report_void(plan)
        self.put_back()
        req = self.batch[-1]
        if req is not self.chunked and self.trips("void", [req], req.slots):
            self.out.say(
                f"#969 voided-request release failed for {req.rid}: Committed KV cache already freed "
                f"(self.kv_committed_len={req.end})",
                sign="failure",
            )
            if self.config.build != "late":
                raise Crash("AssertionError: a request that reuses its row must be chunked or hold committed KV")
            self.release(req)
            self.out.say(f"#993 INCOMPLETE RELEASE DISOWNED rid={req.rid}: its row went back to the pool")

    def launch(self, plan):
        if plan.mode == "prefill":
            self.last_width = plan.width  # a decode batch prints this stale figure
        if self.pipelined:
            rids = ",".join([self.out.batch_id(req.rid) for req in self.batch])
            self.out.agreed(
                "admit",
                f"#969N ADMIT slot={plan.microbatch} fwd_ct={self.forwards} bs={len(self.batch)} "
                f"extend={self.last_width} input_ids=None rids=[{rids}]",
            )
        self.forwards += 1

    def complete(self, plan):
        for req in self.batch:
            if plan.mode == "prefill":
                req.done = req.end
                self.chunked = req if req.done < req.length else None
                if self.chunked:
                    self.checkpoint(req)
                    continue
                self.running.append(req)
            else:
                req.done = req.length
            req.length, req.output = req.length + 1, req.output - 1
            if not req.output:
                self.release(req, insert=True)
                self.retire(req, self.running)
            elif plan.mode == "prefill":
                self.checkpoint(req)
            elif self.trips("decode", [req], [req.slot]):
                self.pool.release(req.slot)
            elif -1 in req.buffer and req.done % 8 == 0:
                self.swap_lazy_buffer(req)
        if self.pipelined or not self.index:
            self.report_batch(plan)

    def report_batch(self, plan):
        if plan.mode == "decode" and self.out.count("decode") % DECODE_LOG_INTERVAL:
            return
        config = self.config
        used = config.slots - len(self.pool.free) - sum(not node.locks for node in self.tree.on_device())
        tokens = sum(req.done for req in self.requests.values())
        phase = f" phase={'pp' if self.pipelined else 'tp'}" if config.flips else ""
        kv, mamba = f"full token usage: {tokens / config.kv_size:.2f}", f"mamba usage: {used / config.slots:.2f}"
        running, queue = f"#running-req: {len(self.running)}", f"#queue-req: {len(self.queue)}"
        if plan.mode == "prefill":
            line = (
                f"Prefill batch{phase}, #new-seq: {len(plan.members)}, #new-token: {plan.width}, #cached-token: "
                f"{self.cached_tokens}, {kv}, {mamba}, {running}, {queue}, #pending-token: 0, cuda graph: False, "
                "input throughput (token/s): 1200.00"
            )
        else:
            line = (
                f"Decode batch{phase}, {running}, #full token: {tokens}, {kv}, mamba num: {used}, {mamba}, "
                f"cuda graph: True, gen throughput (token/s): 55.00, {queue}"
            )
        self.out.say(line, sign="negative_usage" if used < 0 else None)
