"""The supervision tree: what to run, and how it is doing."""

from typing import Literal

from msgspec import Struct

from messages.address import Reply
from messages.fleet import IndexerAddress, Worker


class ActorStatus(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    parent: str | None
    worker: str | None
    state: Literal["running", "restarting"]
    uptime_secs: float
    restarts: int
    last_error: str | None
    last_traceback: str | None
    mailbox: int
    mailbox_capacity: int
    messages: int
    dropped: int
    crashes: int = 0  # of the restarts, those that left a traceback


class CrashRecord(Struct, frozen=True):
    at: float  # Unix time
    actor: str
    kind: str
    reason: str
    error: str
    traceback: str | None = None  # an expected failure, such as a lost connection, has none


class CrashList(Struct, frozen=True):
    crashes: list[CrashRecord]  # oldest first


class SupervisorStatus(Struct, frozen=True):
    actors: list[ActorStatus]
    crashes: list[CrashRecord]  # the most recent, oldest first
    failures: dict[str, dict[str, int]]  # by kind and reason; outlives the actors


class StartTracker(Struct, frozen=True):
    """Also starts the worker's branch of the tree."""

    worker: Worker


class StartSubscriber(Struct, frozen=True):
    """Replaces the worker's earlier one, if it had one."""

    worker: Worker


class StartIndexer(Struct, frozen=True):
    model: str
    address: IndexerAddress


class StartSource(Struct, frozen=True):
    """Replaces the earlier one of that number, if there is one."""

    number: int


class StartUpkeep(Struct, frozen=True):
    name: str


Start = StartTracker | StartSubscriber | StartIndexer | StartSource | StartUpkeep


class StopChild(Struct, frozen=True):
    """Stops all that hangs under it too."""

    name: str


class RestartChild(Struct, frozen=True):
    name: str
    reason: Literal["operator", "drill"]
    reply: Reply[bool]  # whether there is such a child


class InspectSupervisor(Struct, frozen=True):
    reply: Reply[SupervisorStatus]
    actors: bool = True


class InspectCrashes(Struct, frozen=True):
    actor: str
    reply: Reply[list[CrashRecord] | None]  # None if nothing is known of it


class Watching(Struct, frozen=True):
    """A dashboard page to the sampler, again and again while it is open."""

    refresh: bool = False  # survey at once
