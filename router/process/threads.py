"""Work in a thread whose errors leave no garbage."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import trio

T = TypeVar("T")


async def in_thread(work: Callable[..., T], *args: object, **options: Any) -> T:
    """`trio.to_thread.run_sync`, but for the reference cycle that it makes of an error.

    That cycle holds every caller's variables, request bodies among them, and the garbage
    collector may have frozen it.
    """
    result, errors = await trio.to_thread.run_sync(_caught, work, args, **options)
    if errors:
        raise errors.pop()  # so that no frame in its traceback refers to it
    return cast(T, result)


def _caught(work: Callable[..., T], args: tuple[object, ...]) -> tuple[T | None, list[Exception]]:
    try:
        return work(*args), []
    except Exception as error:
        return None, [error]
