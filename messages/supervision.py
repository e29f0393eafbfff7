"""The supervision tree: what to run, and how it is doing."""

from collections.abc import Awaitable, Callable
from typing import Literal, Protocol

from msgspec import Struct

from messages.address import Reply


class Gauged(Protocol):
    """What the supervisor reads off a mailbox."""

    capacity: int
    accepted: int
    dropped: int

    @property
    def depth(self) -> int: ...


class ChildSpec(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    run: Callable[[], Awaitable[None]]
    mailboxes: tuple[Gauged, ...] = ()
    parent: str = "supervisor"
    worker: str | None = None  # the URL of the worker that it serves
    escalates: bool = True  # whether a crash loop ends the daemon
    intensity: int = 10  # crashes allowed in `period`
    period: float = 30.0
    backoff: float = 0.05
    max_backoff: float = 1.0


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


class CrashRecord(Struct, frozen=True):
    at: float  # Unix time
    actor: str
    kind: str
    reason: str
    error: str


class SupervisorStatus(Struct, frozen=True):
    actors: list[ActorStatus]
    crashes: list[CrashRecord]  # the most recent, oldest first
    failures: dict[str, dict[str, int]]  # by kind and reason; outlives the actors


class StartChild(Struct, frozen=True):
    """Replaces any child of the same name."""

    spec: ChildSpec


class StopChild(Struct, frozen=True):
    name: str


class RestartChild(Struct, frozen=True):
    name: str
    reason: Literal["operator", "drill"]
    reply: Reply[bool]  # whether there is such a child


class InspectSupervisor(Struct, frozen=True):
    reply: Reply[SupervisorStatus]
    actors: bool = True


SupervisorMessage = StartChild | StopChild | RestartChild | InspectSupervisor
