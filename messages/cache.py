"""Block-key events, from a feed to an indexer, and questions about an index."""

from typing import ClassVar, Literal

from msgspec import Struct

from messages.address import Reply, ToIndexer

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")
CheckpointTier = Literal["device_checkpoints", "host_checkpoints", "disk_checkpoints"]
HeldAs = Tier | CheckpointTier | Literal["approximate"]

# A hybrid model resumes only at a checkpoint. A feed announces them, or the router must presume.
Checkpoints = Literal["announced", "presumed"]
FeedCheckpoints = Checkpoints | Literal["unneeded"]  # as when its events show a dense model


class _KeysChanged(Struct, frozen=True, omit_defaults=True):
    rank: int
    tier: Tier
    keys: list[int]
    checkpoints: list[int] = []  # each as the key of the block that it follows

    @property
    def size(self) -> int:
        return len(self.keys) + len(self.checkpoints)


class Stored(_KeysChanged, frozen=True, tag="stored"):
    """The rank now holds these on this tier. Copies are counted before this point."""


class Removed(_KeysChanged, frozen=True, tag="removed"):
    """The rank's last copy of these has left this tier."""


class Cleared(Struct, frozen=True, tag="cleared"):
    rank: int | None = None  # None: every rank

    size: ClassVar[int] = 0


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
    tier: HeldAs
    keys: list[int]


class DumpIndex(ToIndexer, frozen=True):
    reply: Reply[list[HeldBlocks]]
    max_blocks: int
