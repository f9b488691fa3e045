"""What a slot trail is read into: who held a slot between which rows, and claims that cannot both hold."""

from dataclasses import dataclass

TREE = "(tree)"
ACTIVE, PROVISIONAL, BUFFER, CACHED = "active", "provisional", "buffer", "cached"
SILENT, RESET = "silent", "reset"
HANDOVERS = ("relinquish", "donate", "keep")


@dataclass(slots=True, eq=False)
class Tenancy:
    slot: int
    owner: str
    role: str
    since: int  # rows of the event table
    began: str  # the station that showed it
    batches: int  # how many the rank had planned by then
    seen: int
    until: int | None = None
    end: str | None = None  # a station, SILENT or RESET
    tracked: bool = True
    giver: "Tenancy | None" = None  # who handed it to the tree
    rival: "Tenancy | None" = None
    stale: bool = False  # a release of something that the request had already given up
    admitted: bool = False
    superseded: int | None = None  # the row at which its owner was seen with other slots in its place


@dataclass(frozen=True)
class Conflict:
    kind: str  # shared, contested, freed_from_tree, cached_after_free, released_twice
    first: Tenancy
    second: Tenancy
    proof: int | None
    doubt: str | None = None
    victim: Tenancy | None = None  # had drawn the slot between two releases
