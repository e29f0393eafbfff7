"""What a load tracker needs from outside: a way to ask its engine questions."""

from typing import Protocol

from messages.fleet import WorkerFacts
from messages.load import RankLoad


class ProbeFailed(Exception):
    """The engine gave no good answer. The message says why, for an operator."""


class EngineProbe(Protocol):
    """Bound to one worker. Each call has its own deadline and raises only `ProbeFailed`."""

    async def discover(self) -> WorkerFacts:
        """Succeeds only if the engine can serve. Cheap when repeated on an unchanged engine."""

    async def check_health(self) -> None: ...

    async def read_load(self) -> tuple[RankLoad, ...]:
        """Empty, and without I/O after the first try, if the engine reports no load."""

    def abandon(self) -> None:
        """Fail the requests that still await the engine's response, so that they are retried."""
