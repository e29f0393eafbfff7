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
_COUNT_EVERY_SECS = 3600.0
_SWEEP_EVERY_SECS = 0.25
_SWEEP_SHARE = 0.03  # of a core, at most
_TRIM_EVERY_SECS = 5.0


class Freezer:
    """A frozen cycle is never freed. So they are counted hourly, and all thaw if they doubled."""

    def __init__(self) -> None:
        self._lived = 0  # how many survived the last thaw
        self._counted_at = time.monotonic()
        self._thawed = False

    def __call__(self, phase: str, collection: Mapping[str, int]) -> None:
        if collection["generation"] != _OLDEST:
            return
        if phase == "start":
            if (now := time.monotonic()) >= self._counted_at + _COUNT_EVERY_SECS:
                self._counted_at = now
                if gc.get_freeze_count() > 2 * self._lived:
                    gc.unfreeze()
                    self._thawed = True
        elif (survivors := len(gc.get_objects(_OLDEST))) > _MOST_SURVIVORS:
            gc.freeze()
            if self._thawed:
                self._lived, self._thawed = survivors, False


def keep_collections_short() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(Freezer())


async def sweep_young_objects() -> None:
    """Python collects only when objects grow in number, so those that replace others pile up."""
    while True:
        began = time.thread_time()
        gc.collect(_OLDEST - 1)
        if len(gc.get_objects(_OLDEST)) > _MOST_SURVIVORS:
            gc.collect()
        await trio.sleep(max(_SWEEP_EVERY_SECS, (time.thread_time() - began) / _SWEEP_SHARE))


async def return_free_memory() -> None:
    """glibc keeps what was freed after a peak, and in time touches all of it."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while trim:
        await trio.sleep(_TRIM_EVERY_SECS)
        await trio.to_thread.run_sync(trim, ctypes.c_size_t(0))
