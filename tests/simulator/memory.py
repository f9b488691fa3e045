"""A rank's real state: the slot free list, the prefix cache and the requests."""

from collections import deque
from dataclasses import dataclass, field

from .emitter import Crash


@dataclass(eq=False, slots=True)
class Node:
    id: int
    conversation: int | None = None
    depth: int = 0
    slot: int | None = None  # None: on the host only
    locks: int = 0
    backed_up: bool = False

    @property
    def name(self):
        return f"node{self.id}"


@dataclass(eq=False, slots=True)
class Request:
    rid: str
    conversation: int | None
    length: int
    output: int  # tokens still to generate
    oversized: bool
    ready: int = 0  # the first pass that may admit it
    node: Node | None = None  # locked while set
    slot: int | None = None
    buffer: list[int] = field(default_factory=list)
    track: int = 0  # the buffer entry with the newest state
    replacement: int | None = None  # what its last donation put in the buffer
    resumes: str | None = None  # "device" or "host", until the matched state is copied
    has_row: bool = False
    done: int = 0
    end: int = 0

    @property
    def slots(self):
        return [] if self.slot is None else [self.slot, *(slot for slot in self.buffer if slot > 0)]


class SlotPool:
    def __init__(self, config, out):
        self.config, self.out = config, out
        self.clear()

    def clear(self):
        self.free = deque(range(1, self.config.slots + 1))
        self.reserve = deque()
        self.seq = 0
        self.last, self.previous = {}, {}  # slot -> (kind, seq), for the provenance lines

    def open_group(self, size):
        self.reserve.extend(self.free.popleft() for _ in range(min(size, len(self.free))))

    def close_group(self):
        self.free.extend(self.reserve)
        self.reserve.clear()

    def take(self):
        return self.note("ALLOC", (self.reserve or self.free).popleft())

    def release(self, slot):
        twice = slot in self.free or slot in self.reserve
        self.free.append(slot)
        if twice:
            self.guard(slot)
        self.note("FREE", slot)

    def note(self, kind, slot):
        self.seq += 1
        self.previous[slot] = self.last.get(slot, (None, None))
        self.last[slot] = kind, self.seq
        return slot

    def guard(self, slot):
        report = (
            f"#924 MAMBA SLOT DOUBLE FREE: slot(s) [{slot}] are already on the free list and were returned again. "
            f"Two draws would share them. available={len(self.free)} on a {self.config.slots}-slot pool from now on "
            f"({self.out.count('double_free')} so far.)"
        )
        if self.config.trail:
            history = "NO PROVENANCE RECORDED. It has not moved since the last clear."
            if slot in self.last:
                (kind, seq), (earlier, earlier_seq) = self.last[slot], self.previous[slot]
                history = (
                    f"{'DOUBLE FREE (no alloc in between)' if kind == 'FREE' else 'USE-AFTER-RECYCLE'}. Last event "
                    f"before this release was {kind} (#{seq}); the event before that was {earlier} (#{earlier_seq}).\n"
                    '  FIRST RELEASER (innermost last):\n  File "common.py", line 51, in release_kv_cache'
                )
            report += (
                f"\n#1033b OWNERSHIP PROVENANCE -- per slot:\n  slot {slot}: {history}\n"
                'SECOND RELEASER (this call):\n  File "memory_pool.py", line 73, in free_mamba_cache'
            )
        self.out.say(report, sign="guard")
        if self.config.strict:
            raise Crash(f"MambaSlotDoubleFree: mamba slot(s) [{slot}] were already free; the release is refused")


class PrefixCache:
    """States by (conversation, depth), least recently used first. It hands evicted slots to its caller."""

    def __init__(self, first_id):
        self.next_id = first_id
        self.clear()

    def clear(self):
        self.nodes = {}
        self.root = self.new_node()

    def new_node(self, *key):
        self.next_id += 1
        return Node(self.next_id - 1, *key)

    def on_device(self):
        return [node for node in self.nodes.values() if node.slot is not None]

    def match(self, conversation, limit):
        hits = [node for node in self.nodes.values() if node.conversation == conversation and node.depth <= limit]
        return max(hits, key=lambda node: node.depth, default=self.root)

    def touch(self, node):
        key = node.conversation, node.depth
        self.nodes[key] = self.nodes.pop(key)

    def insert(self, conversation, depth, slot):
        """Return the node, and whether it took the slot: one that has a state already refuses."""
        key = conversation, depth
        node = self.nodes[key] = self.nodes.pop(key, None) or self.new_node(*key)
        if node.slot is not None:
            return node, False
        node.slot = slot
        return node, True

    def oldest_unlocked(self):
        return next((node for node in self.nodes.values() if node.slot is not None and not node.locks), None)

    def evict(self, node):
        slot, node.slot = node.slot, None
        if not node.backed_up:
            del self.nodes[node.conversation, node.depth]
        return slot

    def tokens(self, locked=False):
        """KV tokens held: a conversation's nodes lie on one path, so its deepest one counts."""
        deepest = {}
        for node in self.on_device():
            if node.locks or not locked:
                deepest[node.conversation] = max(node.depth, deepest.get(node.conversation, 0))
        return sum(deepest.values())
