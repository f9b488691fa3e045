"""One rank's ownership: every draw, release and hand-over of a slot, and the audit of them."""

from collections import Counter
from itertools import combinations

from .emitter import Emitter
from .memory import PrefixCache, SlotPool

TRACK_INTERVAL = 64  # extra_buffer keeps states at multiples of this many tokens
RELINQUISHED = "tree took the request's own slot as the node anchor"


class Rank:
    def __init__(self, index, config):
        self.index, self.config = index, config
        self.out = Emitter(f"{config.layout}{index}", config)
        self.pool = SlotPool(config, self.out)
        self.tree = PrefixCache(first_id=3 * index if config.drift else 0)
        self.requests = {}
        self.tick = None
        self.lost_tokens = 0
        self.armed = None  # the site where this rank is about to go wrong
        self.tripped = None  # the pass in which it did
        self.culprits, self.bad_rids, self.bad_slots = set(), set(), set()
        self.overlaps = set()  # (slot, holder, holder)

    def trips(self, site, requests=(), slots=()):
        """Whether the planted fault strikes here. It does so once."""
        if self.armed != site:
            return False
        self.armed, self.tripped = None, self.tick.number
        self.culprits.update(req.rid for req in requests)
        self.bad_slots.update(slots)
        return True

    def draw(self, req):
        if not self.pool.free and not self.pool.reserve:
            if not (node := self.tree.oldest_unlocked()):
                return None
            self.out.count("eviction")
            self.pool.release(self.tree.evict(node))
        slot = self.pool.take()
        if slot in self.bad_slots:
            self.note_overlap(slot, req.rid)
        return slot

    def move_lock(self, req, node):
        if req.node:
            req.node.locks -= 1
        if node:
            node.locks += 1
        req.node = node

    def match(self, req):
        """Look the prompt up. A hit draws a provisional slot; False when there is none to draw."""
        node = self.tree.match(req.conversation, req.length - 1)
        self.move_lock(req, node)
        req.done = node.depth
        if not node.depth:
            return True
        self.tree.touch(node)
        req.slot = self.draw(req)
        if req.slot is None:
            self.forget(req)
            return False
        req.resumes = "host" if node.slot is None else "device"
        if req.resumes == "host":
            self.out.station("load_back", req.rid, [req.slot], node.id, "H->D COW target; node anchor=None")
        else:
            self.out.station("alloc_cow", req.rid, [req.slot], None, "site=finalize_match_result")
        return True

    def give_back(self, req, site):
        if req.slot is not None and not self.trips("give_back", [req], [req.slot]):
            self.pool.release(req.slot)
            self.out.station("give_back", req.rid, [req.slot], None, f"site={site}")
            if self.trips("second_free", [req], [req.slot]):
                self.free(req)
        self.forget(req)

    def allocate(self, batch):
        """Give each member its slots. When the pool runs out, undo this call's draws and name the pool."""
        drawn, wanted = [], sum(self.config.buffer)
        cold, fresh = [req for req in batch if req.slot is None], [req for req in batch if not req.has_row]
        for req in fresh:
            if req.slot is None:
                req.slot = self.draw(req)
                if req.slot is None:
                    return self.roll_back(drawn, cold, fresh, "mamba state")
                drawn.append(req.slot)
                self.out.station("alloc", req.rid, [req.slot])
            if wanted:
                slots = [slot for _ in range(wanted) if (slot := self.draw(req))]
                drawn += slots
                if len(slots) < wanted:
                    return self.roll_back(drawn, cold, fresh, "mamba ping-pong")
                req.buffer = slots + [-1] * (len(self.config.buffer) - wanted)
                self.out.station("alloc_pingpong", req.rid, slots, None, f"n={wanted} buf={req.buffer}")
        for req in fresh:
            req.has_row = True
            self.resume(req)
        return None

    def roll_back(self, drawn, cold, fresh, pool):
        for slot in drawn:
            self.pool.release(slot)
        for req in fresh:
            req.buffer = []
        for req in cold:
            self.forget(req)
        return pool

    def resume(self, req):
        node = req.node
        if req.resumes == "device":
            source = [(node.name, node.slot)]
            self.out.station("first_state", req.rid, [req.slot], node.id, f"cow_src=[{node.slot}]", source)
            if node.slot in self.bad_slots and (node.slot in self.pool.free or self.holders(node.slot)):
                self.bad_rids.add(req.rid)
        elif req.resumes == "host" and node.slot is None:
            node.slot = self.draw(req)
        req.resumes = None

    def offer(self, req, depth, slot):
        node, taken = self.tree.insert(req.conversation, depth, slot)
        if taken and self.trips("insert", [req], [slot]):
            self.pool.release(slot)
        return node, taken

    def back_up(self, node):
        if self.config.host_cache and not node.backed_up and self.tick.coin < 0.6:
            node.backed_up = True
            self.out.station("backup", node.name, [node.slot], node.id)

    def cacheable_depth(self, req):
        depth = req.done - req.done % TRACK_INTERVAL if req.buffer else req.done
        return depth if req.conversation is not None and depth > req.node.depth else 0

    def checkpoint(self, req):
        """Offer the tree the state of a request that goes on running."""
        if not (depth := self.cacheable_depth(req)) or not (slot := self.draw(req)):
            return
        self.out.station("alloc_component", "nodeNone", [slot], None, "site=_alloc_mamba_slot")
        if req.buffer:
            old = req.buffer[req.track]
            extra = f"donate_idx={req.track} old={old} new={slot} buf_before={req.buffer}"
            self.out.station("donate", req.rid, [old], req.node.id, extra, [(req.rid, slot)])
            req.buffer[req.track] = req.replacement = slot
            req.track = (req.track + 1) % len(req.buffer) if all(self.config.buffer) else req.track
            slot = old
        node, taken = self.offer(req, depth, slot)
        if not taken:
            self.out.count("refused_donation" if req.buffer else "refused_checkpoint")
            self.pool.release(slot)
        self.move_lock(req, node)
        self.back_up(node)

    def swap_lazy_buffer(self, req):
        if slot := self.draw(req):
            self.out.count("lazy_swap")
            self.pool.release(req.buffer[req.track])
            req.buffer[req.track], req.buffer[1 - req.track] = -1, slot
            req.track = 1 - req.track

    def free(self, req):
        self.out.station("free", req.rid, [req.slot], req.node.id)
        self.pool.release(req.slot)

    def release(self, req, insert=False):
        """End a request's tenancy: at its finish (`insert`), an abort or a retraction."""
        if req.has_row:
            lost = insert and self.trips("free", [req], [req.slot])
            depth = self.cacheable_depth(req) if insert and (req.buffer or not lost) else 0
            state = req.buffer[req.track] if req.buffer else req.slot
            node, taken = self.offer(req, depth, state) if depth else (None, False)
            if taken and not req.buffer:
                self.out.station("relinquish", req.rid, [req.slot], req.node.id, RELINQUISHED)
            elif not lost:
                self.free(req)
                if self.trips("second_free", [req], [req.slot]):
                    self.free(req)
            if req.buffer:
                self.free_buffer(req, req.track if taken else None)
            if taken:
                self.back_up(node)
        elif req.slot is not None:  # without a request row the release passes no station
            self.out.count("silent_release")
            self.pool.release(req.slot)
        self.forget(req)

    def free_buffer(self, req, keep):
        slots = [slot for i, slot in enumerate(req.buffer) if slot > 0 and i != keep]
        if req.replacement in slots and self.trips("free_pingpong", [req], [req.replacement]):
            slots.remove(req.replacement)
            req.buffer[req.buffer.index(req.replacement)] = -1
        self.out.station("free_pingpong", req.rid, slots, None, f"keep_idx={keep} buf={req.buffer}")
        for slot in slots:
            self.pool.release(slot)

    def forget(self, req):
        self.move_lock(req, None)
        req.slot = req.resumes = req.replacement = None
        req.buffer, req.has_row, req.done, req.track = [], False, 0, 0

    def holders(self, slot):
        return [req.rid for req in self.requests.values() if slot in req.slots]

    def note_overlap(self, slot, *drawer):
        rids = [*self.holders(slot), *drawer]
        nodes = [node.name for node in self.tree.on_device() if node.slot == slot]
        self.bad_rids.update(req.rid for req in self.requests.values() if req.slots.count(slot) > 1)
        for pair in combinations(sorted({*rids, *nodes}), 2):
            if (slot, *pair) not in self.overlaps:
                self.overlaps.add((slot, *pair))
                self.bad_rids.update(rids)
                # A node seen only before the overlap could have been evicted since, so that sighting is no sign.
                self.out.shown -= {(name, slot) for name in nodes}

    def audit(self):
        """Until a fault strikes, every slot has one owner and every lock one holder. After it, note what has not."""
        holders = [req for req in self.requests.values() if req.node]
        owned = [*self.pool.free, *(node.slot for node in self.tree.on_device())]
        for req in holders:
            owned += req.slots
        every = range(1, self.config.slots + 1)
        if self.tripped is None:
            assert sorted(owned) == list(every), f"{self.out.tag} owns {sorted(owned)}"
            assert self.tree.root.locks + sum(node.locks for node in self.tree.nodes.values()) == len(holders)
            return
        owners = Counter(owned)
        for slot in every:
            if owners[slot] != 1:
                self.bad_slots.add(slot)
                self.note_overlap(slot)
