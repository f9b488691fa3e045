"""The radix tree as a trace shows it: no tokens, only pages. A node is named by its tip, the last page of its path."""

from collections.abc import Iterator
from dataclasses import dataclass

ROOT = 0


@dataclass(slots=True, eq=False)
class PageNode:
    parent: "PageNode | None"
    pages: list[int]
    row: int  # the insert that made it
    locks: int = 0
    slot: int | None = None


class PageTree:
    def __init__(self) -> None:
        self.root = PageNode(None, [], 0)
        self.node_of: dict[int, PageNode] = {}
        self.evictable = self.protected = 0

    def at(self, tip: int) -> PageNode | None:
        """The node that ends at a page, split off if the page lies inside one."""
        node = self.root if tip == ROOT else self.node_of.get(tip)
        if node is None or tip == ROOT or node.pages[-1] == tip:
            return node
        cut = node.pages.index(tip) + 1
        upper = PageNode(node.parent, node.pages[:cut], node.row, node.locks)
        node.parent, node.pages = upper, node.pages[cut:]
        self.node_of.update(dict.fromkeys(upper.pages, upper))
        return upper

    def add(self, parent: PageNode, pages: list[int], row: int) -> PageNode:
        node = PageNode(parent, pages, row)
        self.node_of.update(dict.fromkeys(pages, node))
        self.evictable += len(pages)
        return node

    def lock(self, node: PageNode, change: int) -> None:
        """Add 1 or -1 on every node up to the root."""
        edge, moved = (0 if change > 0 else 1), 0
        while node.parent is not None:
            if node.locks == edge:
                moved += len(node.pages)
            node.locks += change
            node = node.parent
        self.evictable -= moved * change
        self.protected += moved * change

    def remove(self, node: PageNode, pages: set[int]) -> None:
        kept = [] if pages.issuperset(node.pages) else [page for page in node.pages if page not in pages]
        for page in pages.intersection(node.pages) if kept else node.pages:
            self.node_of.pop(page, None)
        self.evictable -= len(node.pages) - len(kept)
        node.pages = kept

    def nodes(self) -> list[PageNode]:
        return list(dict.fromkeys(self.node_of.values()))


def lineage(node: PageNode) -> Iterator[PageNode]:
    while node.parent is not None:
        yield node
        node = node.parent


def path(node: PageNode) -> list[int]:
    return [page for part in reversed(list(lineage(node))) for page in part.pages]
