"""What a load tracker needs from outside: a way to ask its engine questions."""

from typing import Literal, Protocol

from messages.fleet import WorkerFacts
from messages.load import RankLoad

# "unknown": it gave no answer, but it would not show that it is at work on other requests.
Pulse = Literal["alive", "stopped", "unknown"]


class ProbeFailed(Exception):
    """The engine gave no good answer. The message says why, for an operator."""


class NotReady(ProbeFailed):
    """The engine answered that it takes no new requests. Those that it has may still finish."""


class Asleep(NotReady):
    """The engine was put to sleep, and requests to it hang until it is woken."""


class WarmingUp(NotReady):
    """The engine takes no requests, but has told what it is, so its feed can be joined in time."""

    def __init__(self, message: str, facts: WorkerFacts) -> None:
        super().__init__(message)
        self.facts = facts


class NotAsked(ProbeFailed):
    """The router could not ask, as when it is out of descriptors. That says nothing of a worker."""


class EngineProbe(Protocol):
    """Bound to one worker. Each call has its own deadline and raises only `ProbeFailed`."""

    @property
    def restarts(self) -> int:
        """Grows whenever a call shows that the engine's process has ended or is new."""

    async def discover(self) -> WorkerFacts:
        """Succeeds only if the engine can serve. Cheap when repeated on an unchanged engine."""

    async def check_health(self, stalled: bool = False) -> None:
        """`stalled`: its requests make no progress, so a costlier check is worth making."""

    async def read_load(self) -> tuple[RankLoad, ...]:
        """Empty, and without I/O after the first try, if the engine reports no load."""

    async def take_pulse(self, model: str) -> Pulse:
        """Ask something that only the engine's core can answer. It takes long if that is frozen."""
