"""Failures that are expected, such as a refused connection, and that still restart an actor."""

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
    """An error and its frames are in cycles, which would keep a crashed actor's frozen state."""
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

    When a plain nursery's block raises, trio leaves a cycle, which may be frozen and never freed.
    """
    async with trio.open_nursery() as nursery:
        try:
            yield nursery
        finally:
            nursery.cancel_scope.cancel()
