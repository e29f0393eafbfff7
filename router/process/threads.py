"""Work in threads: shared fairly between tenants, and stopped when nobody awaits it."""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import trio

T = TypeVar("T")

MAX_CPU_SECS = 10.0  # for one piece of work, from its first checkpoint on

_SPARE_THREADS = 12
# Without these pauses, the event loop waits 5 ms for the interpreter after each system call.
_SLICE_SECS, _PAUSE_SECS = 0.001, 0.00005

working_for = ContextVar("working_for", default="")  # the tenant of this task's request


class TooMuchWork(Exception):
    """The work is past a limit. The message says which, and quotes nothing of a prompt."""


class SharedThreads:
    """A limiter for `in_thread`, of which no tenant can take all.

    A tenant may have all the `usual` threads. One that has none then gets a spare, and each thread
    that comes free goes to the waiting tenant that has the fewest.
    """

    def __init__(self, usual: int) -> None:
        self._usual = usual
        self._holders: dict[object, str] = {}
        self._held = Counter[str]()
        self._lines: dict[str, trio.lowlevel.ParkingLot] = {}

    @property
    def waiting(self) -> int:
        """Of the caller's tenant."""
        return len(self._lines.get(working_for.get(), ()))

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        if self._has_room(tenant := working_for.get()):
            self._held[tenant] += 1
        else:
            line = self._lines.setdefault(tenant, trio.lowlevel.ParkingLot())
            await line.park()
        self._holders[borrower] = tenant

    def release_on_behalf_of(self, borrower: object) -> None:
        """Called when the thread has ended, also if it was abandoned long before."""
        self._held -= {self._holders.pop(borrower): 1}
        while self._lines:
            if not self._has_room(tenant := min(self._lines, key=self._held.__getitem__)):
                break
            line = self._lines.pop(tenant)
            self._held[tenant] += len(line.unpark())
            if line:
                self._lines[tenant] = line  # behind its equals

    def _has_room(self, tenant: str) -> bool:
        return self._held.total() < self._usual + (0 if self._held[tenant] else _SPARE_THREADS)


class _Work(threading.local):
    slice_ends = math.inf  # never, outside `in_thread`
    cpu_ends = math.inf


_work = _Work()


def checkpoint() -> None:
    """Long work calls this often. It ends the work if its caller was cancelled, or at the limit."""
    if time.monotonic() >= _work.slice_ends:
        trio.from_thread.check_cancelled()
        _work.cpu_ends = min(_work.cpu_ends, (used := time.thread_time()) + MAX_CPU_SECS)
        if used > _work.cpu_ends:
            raise TooMuchWork(f"it takes over {MAX_CPU_SECS:g} s")
        time.sleep(_PAUSE_SECS)
        _work.slice_ends = time.monotonic() + _SLICE_SECS


async def in_thread(work: Callable[..., T], *args: object, **options: Any) -> T:
    """`trio.to_thread.run_sync`, for work that calls `checkpoint`."""
    return await trio.to_thread.run_sync(_limited, work, args, **options)


def _limited(work: Callable[..., T], args: tuple[object, ...]) -> T:
    _work.slice_ends, _work.cpu_ends = time.monotonic() + _SLICE_SECS, math.inf
    try:
        return work(*args)
    finally:
        _work.slice_ends = math.inf
