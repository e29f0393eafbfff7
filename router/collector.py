"""Keeps Python's garbage collector from stopping the loop for long.

A full collection visits every object, at half a microsecond each, and a large fleet has millions.
So once a collection has many survivors they are frozen, and later ones skip them.
"""

import ctypes
import gc
import time
from collections.abc import Mapping

import trio

_THRESHOLDS = (2000, 4, 2)  # a full collection for about 30,000 new objects
_MOST_SURVIVORS = 20_000
_OLDEST = 2
_THAW_EVERY_SECS = 3600.0
_TRIM_EVERY_SECS = 5.0


class Freezer:
    """A frozen cycle is never freed. So all thaw, hourly at most, once they may have doubled."""

    def __init__(self) -> None:
        self._frozen = self._lived = 0  # the second: of those, how many survived the last thaw
        self._thawed_at = time.monotonic()
        self._thawed = False

    def __call__(self, phase: str, collection: Mapping[str, int]) -> None:
        if collection["generation"] != _OLDEST:
            return
        if phase == "start":
            rested = time.monotonic() >= self._thawed_at + _THAW_EVERY_SECS
            if rested and self._frozen > 2 * self._lived:
                gc.unfreeze()
                self._frozen, self._thawed_at, self._thawed = 0, time.monotonic(), True
        elif (survivors := len(gc.get_objects(_OLDEST))) > _MOST_SURVIVORS:
            gc.freeze()
            self._frozen += survivors
            if self._thawed:
                self._lived, self._thawed = survivors, False


def keep_collections_short() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(Freezer())


async def return_free_memory() -> None:
    """glibc keeps what was freed after a peak, and in time touches all of it."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(_TRIM_EVERY_SECS)
        await trio.to_thread.run_sync(trim, ctypes.c_size_t(0))
