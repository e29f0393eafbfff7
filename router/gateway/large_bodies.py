"""Works on large bodies in threads, so that streams flow meanwhile."""

from collections.abc import Callable
from typing import TypeVar

import trio

from router.http.wire import RefusalError
from router.process.threads import SharedThreads, TooMuchWork, in_thread

T = TypeVar("T")

LARGE_BYTES = 2**20  # a larger body is worked on in a thread, and never copied

_THREADS = 2

_limiter = trio.lowlevel.RunVar[SharedThreads | None]("large bodies", default=None)


async def in_thread_if_large(body: bytes, work: Callable[..., T], *args: object) -> T:
    """Run `work` here, or in a thread if the body is large, so that streams flow meanwhile."""
    return await in_body_thread(work, *args) if len(body) > LARGE_BYTES else work(*args)


async def in_body_thread(work: Callable[..., T], *args: object) -> T:
    """In one of a few threads, since each takes turns with the streams for the interpreter."""
    if (limiter := _limiter.get()) is None:
        _limiter.set(limiter := SharedThreads(_THREADS))
    try:
        return await in_thread(work, *args, limiter=limiter)
    except TooMuchWork as error:
        raise RefusalError(413, "payload_too_large", f"The body is too large: {error}.") from None
