"""A radix tree over pages, with splits, lock counts and least-recently-used eviction."""

import heapq
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Key = Sequence[int]  # one stand-in token for each page


class Tree(ABC):
    """What the engine needs of a tree. Its nodes have SGLang's attributes: parent, children, lock_ref and
    last_access_time. The tree returns what it evicts; only the engine touches the free list."""

    root: Any

    @abstractmethod
    def match(self, key: Key) -> tuple[Any, int]:
        """The node at the end of the longest cached prefix, split off if need be, and that prefix's length."""

    @abstractmethod
    def insert(self, key: Key, pages: torch.Tensor) -> int:
        """`pages` are the values of the key's end. Returns how much of the key was cached before."""

    @abstractmethod
    def lock(self, node: Any) -> None: ...

    @abstractmethod
    def unlock(self, node: Any) -> None: ...

    @abstractmethod
    def evict(self, count: int) -> list[torch.Tensor]:
        """Unlocked leaves, oldest first, until at least `count` pages are out."""

    @abstractmethod
    def sizes(self) -> tuple[int, int]:
        """Evictable and protected pages, by the tree's running counters."""

    @abstractmethod
    def pages(self, node: Any) -> torch.Tensor: ...

    @abstractmethod
    def child(self, node: Any, token: int) -> Any: ...

    @abstractmethod
    def leaves(self) -> set[Any]:
        """The nodes that could be evicted now."""

    def nodes(self) -> Iterator[Any]:
        stack = list(self.root.children.values())
        while stack:
            node = stack.pop()
            yield node
            stack += node.children.values()

    def find(self, key: Key) -> Any:
        """The node that holds the key's last page, without touching the order of use."""
        node, depth = self.root, 0
        while depth < len(key) and (child := self.child(node, key[depth])) is not None:
            node, depth = child, depth + len(self.pages(child))
        return node

    def evict_path(self, key: Key, count: int) -> tuple[list[torch.Tensor], bool]:
        """Evict the last `count` pages of a path, as a log says. Also tells whether the tree chose otherwise."""
        node = self.find(key)
        oldest = min((leaf.last_access_time for leaf in self.leaves()), default=None)
        forced = node is self.root or node.last_access_time != oldest or len(self.pages(node)) != count
        kept = key[: len(key) - count]
        if count < len(key) and self.find(kept) is node:
            self.match(kept)  # splits off what is to go
        evicted = []
        while count > 0 and node is not self.root:
            parent = node.parent
            count -= len(self.pages(node))
            if node in self.leaves():
                node.last_access_time = -1
                evicted += self.evict(1)
            else:  # no sound tree gives this up, so its pages end up in two places
                evicted.append(self.pages(node))
            node = parent
        return evicted, forced


@dataclass(eq=False)
class Node:
    key: Key
    value: torch.Tensor
    parent: "Node | None"
    last_access_time: int
    lock_ref: int = 0
    children: dict[int, "Node"] = field(default_factory=dict)

    def __lt__(self, other: "Node") -> bool:
        """The order of eviction."""
        return (self.last_access_time, self.key[0]) < (other.last_access_time, other.key[0])


def _shared(a: Key, b: Key) -> int:
    length = min(len(a), len(b))
    return length if a[:length] == b[:length] else next((i for i in range(length) if a[i] != b[i]), length)


class RadixTree(Tree):
    def __init__(self, device: torch.device) -> None:
        self.root = Node((), torch.empty(0, device=device), None, 0)
        self._clock = self._evictable = self._protected = 0
        self._leaves: set[Node] = set()

    def __del__(self) -> None:
        """Nodes and their parents point at each other, which would keep their tensors until a collection."""
        for node in [self.root, *self.nodes()]:
            node.children.clear()

    def match(self, key: Key) -> tuple[Node, int]:
        self._clock += 1
        node, depth = self.root, 0
        while depth < len(key) and (child := node.children.get(key[depth])):
            child.last_access_time = self._clock
            length = _shared(child.key, key[depth : depth + len(child.key)])
            node = child if length == len(child.key) else self._split(child, length)
            depth += length
        return node, depth

    def _split(self, lower: Node, length: int) -> Node:
        """The node keeps its end, and with it its Mamba slot and every handle to it."""
        assert lower.parent
        upper = Node(lower.key[:length], lower.value[:length], lower.parent, self._clock, lower.lock_ref)
        lower.parent.children[lower.key[0]] = upper
        lower.key, lower.value, lower.parent = lower.key[length:], lower.value[length:], upper
        upper.children[lower.key[0]] = lower
        return upper

    def insert(self, key: Key, pages: torch.Tensor) -> int:
        node, depth = self.match(key)
        new = min(len(key) - depth, len(pages))
        if new:
            self._clock += 1
            leaf = Node(key[len(key) - new :], pages[len(pages) - new :], node, self._clock)
            node.children[leaf.key[0]] = leaf
            self._evictable += new
            self._review(node, leaf)
        return depth

    def lock(self, node: Node) -> None:
        while node.parent:
            if node.lock_ref == 0:
                self._evictable -= len(node.key)
                self._protected += len(node.key)
            node.lock_ref += 1
            self._review(node)
            node = node.parent

    def unlock(self, node: Node) -> None:
        while node.parent:
            if node.lock_ref == 1:
                self._evictable += len(node.key)
                self._protected -= len(node.key)
            node.lock_ref -= 1
            self._review(node)
            node = node.parent

    def _review(self, *nodes: Node) -> None:
        """Keeps the set of evictable leaves up to date."""
        for node in nodes:
            is_attached = node.parent and node.parent.children.get(node.key[0]) is node
            if is_attached and node.lock_ref <= 0 and not node.children:
                self._leaves.add(node)
            else:
                self._leaves.discard(node)

    def evict(self, count: int) -> list[torch.Tensor]:
        oldest_first = list(self._leaves)
        heapq.heapify(oldest_first)
        evicted = []
        while count > 0 and oldest_first:
            node = heapq.heappop(oldest_first)
            parent = node.parent
            assert parent
            del parent.children[node.key[0]]
            evicted.append(node.value)
            count -= len(node.key)
            self._evictable -= len(node.key)
            self._review(node, parent)
            if parent in self._leaves:
                heapq.heappush(oldest_first, parent)
        return evicted

    def sizes(self) -> tuple[int, int]:
        return self._evictable, self._protected

    def pages(self, node: Node) -> torch.Tensor:
        return node.value

    def child(self, node: Node, token: int) -> Node | None:
        return node.children.get(token)

    def leaves(self) -> set[Node]:
        return self._leaves
