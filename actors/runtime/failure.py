"""Failures that are expected, such as a refused connection, and that still restart an actor.

Thousands of feeds can fail at once. The last two functions let reference counts free what they
held, which would otherwise wait for a thaw and make that pause longer.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio


class ActorFailure(Exception):
    """Counted under `reason`, one of a few fixed words, and logged without a traceback."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def forget_frames(error: BaseException | None) -> None:
    """An error and its frames are in cycles, which hold the failed actor's state."""
    if error is not None:
        linked = (error.__cause__, error.__context__)
        error.__traceback__ = error.__cause__ = error.__context__ = None
        for other in linked:
            forget_frames(other)
        if isinstance(error, BaseExceptionGroup):
            for member in error.exceptions:
                forget_frames(member)


@asynccontextmanager
async def open_helpers() -> AsyncIterator[trio.Nursery]:
    """A nursery whose tasks end with its block.

    When a plain nursery's block raises, trio leaves its frames in a cycle.
    """
    async with trio.open_nursery() as nursery:
        try:
            yield nursery
        finally:
            nursery.cancel_scope.cancel()
