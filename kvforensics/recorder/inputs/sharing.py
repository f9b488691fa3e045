"""Finds how far a sequence of tokens begins like an earlier one. The tokens never leave the server's memory."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

WIDTH = 8  # bytes of a token
NODE_BYTES = 500  # besides its tokens


class Share(NamedTuple):
    sequence: int | None  # the first that had the last of the shared tokens; they count from 0
    length: int


@dataclass(eq=False, slots=True)
class _Node:
    tokens: bytes
    sequence: int | None
    parent: "_Node | None"
    children: dict[bytes, "_Node"] = field(default_factory=dict)  # by their first token


class Prefixes:
    """A radix tree that forgets what was used longest ago, as SGLang's own does."""

    def __init__(self, max_bytes: int) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._sequences = 0
        self._root = _Node(b"", None, None)
        self._by_age: OrderedDict[_Node, None] = OrderedDict()  # a node is younger than its children

    def add(self, tokens: bytes) -> Share:
        node, shared = self._longest_match(tokens)
        share = Share(node.sequence, shared // WIDTH)
        if shared < len(tokens):
            node = self._adopt(_Node(tokens[shared:], self._sequences, node))
            self.bytes += NODE_BYTES + len(node.tokens)
        self._sequences += 1
        self._touch(node)
        while self.bytes > self._max_bytes:
            self._forget_the_oldest()
        return share

    def _longest_match(self, tokens: bytes) -> tuple[_Node, int]:
        node, shared = self._root, 0
        while child := node.children.get(tokens[shared : shared + WIDTH]):
            if not tokens.startswith(child.tokens, shared):
                child = self._split(child, _alike(child.tokens, tokens[shared : shared + len(child.tokens)]))
            node, shared = child, shared + len(child.tokens)
        return node, shared

    def _split(self, lower: _Node, at: int) -> _Node:
        upper = self._adopt(_Node(lower.tokens[:at], lower.sequence, lower.parent))
        lower.tokens, lower.parent = lower.tokens[at:], upper
        self._adopt(lower)
        self.bytes += NODE_BYTES
        return upper

    def _adopt(self, node: _Node) -> _Node:
        assert node.parent
        node.parent.children[node.tokens[:WIDTH]] = node
        return node

    def _touch(self, node: _Node) -> None:
        while node.parent:
            self._by_age[node] = None
            self._by_age.move_to_end(node)
            node = node.parent

    def _forget_the_oldest(self) -> None:
        leaf, _ = self._by_age.popitem(last=False)
        assert leaf.parent
        del leaf.parent.children[leaf.tokens[:WIDTH]]
        self.bytes -= NODE_BYTES + len(leaf.tokens)


def _alike(one: bytes, other: bytes) -> int:
    """The bytes of the tokens with which both begin."""
    ends = range(WIDTH, len(one) + 1, WIDTH)
    return WIDTH * bisect_left(ends, True, key=lambda end: one[:end] != other[:end])
