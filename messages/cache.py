"""Block-key events, from a feed to an indexer, and questions about an index."""

from typing import Literal

from msgspec import Struct

from messages.address import Reply, ToIndexer

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")


class Stored(Struct, frozen=True, tag="stored"):
    """The rank now holds these blocks on this tier. Copies are counted before this point."""

    rank: int
    tier: Tier
    keys: list[int]


class Removed(Struct, frozen=True, tag="removed"):
    """The rank's last copy of these blocks has left this tier."""

    rank: int
    tier: Tier
    keys: list[int]


class Cleared(Struct, frozen=True, tag="cleared"):
    rank: int | None = None  # None: every rank


CacheEvent = Stored | Removed | Cleared

MAX_KEYS_PER_EVENT = 4096  # senders split longer runs, so that one event is quick to apply


class CacheEvents(Struct, frozen=True):
    worker_id: int
    incarnation: int
    events: list[CacheEvent]


class Resynchronise(Struct, frozen=True):
    """Asks a subscriber to send `Cleared` and then everything that its worker holds."""


class PingBridge(Struct, frozen=True):
    """Tracker to subscriber: events are overdue, so find out whether the bridge has stalled."""


class IndexStatus(Struct, frozen=True, kw_only=True):
    model: str
    exact_blocks: int
    approximate_blocks: int
    estimated_bytes: int
    budget_bytes: int
    shed_blocks: int  # dropped to stay within the budget
    applied_blocks: int


class InspectIndex(ToIndexer, frozen=True):
    reply: Reply[IndexStatus]


class HeldBlocks(Struct, frozen=True):
    worker_id: int
    rank: int
    tier: Tier | Literal["approximate"]
    keys: list[int]


class DumpIndex(ToIndexer, frozen=True):
    reply: Reply[list[HeldBlocks]]
    max_blocks: int
