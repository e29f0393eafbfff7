"""Keeps Python's garbage collector from stopping the loop for long.

A full collection visits every object, at half a microsecond each, and a large fleet has millions.
So once a collection takes long its survivors are frozen, and later ones skip them. A frozen object
is freed as soon as nothing refers to it. A frozen cycle is freed by a thaw, which is one long
pause, and so is made only when the process has grown.
"""

import ctypes
import gc
import resource
import time
from collections.abc import Mapping

import trio

_THRESHOLDS = (2000, 2, 2)  # a full collection for about 20,000 new objects
_LONG_SECS = 0.008  # of CPU. Counting objects would cost as much, and miss that some are large.
_OLDEST = 2
_SWEEP_EVERY_SECS = 0.25
_BUSY_SWEEP_EVERY_SECS = 0.05  # a sweep costs by the new objects, so this costs little more
_TRIM_EVERY_SECS = 5.0
_THAW_EVERY_SECS = 300.0  # at most
_THAW_AT_GROWTH = 1.25  # of the peak memory, since the last thaw


class Freezer:
    _began = 0.0

    def __call__(self, phase: str, collection: Mapping[str, int]) -> None:
        if collection["generation"] != _OLDEST:
            return
        if phase == "start":
            self._began = time.thread_time()
        elif time.thread_time() - self._began > _LONG_SECS:
            gc.freeze()


def keep_collections_short() -> None:
    gc.collect()
    gc.freeze()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(Freezer())


async def sweep_young_objects() -> None:
    """Python collects only when objects grow in number, so those that replace others pile up."""
    owed = 0.0  # about what the objects that have become old add to the next full collection
    while True:
        began = time.thread_time()
        gc.collect(_OLDEST - 1)
        owed += (took := time.thread_time() - began)
        if owed > _LONG_SECS:
            owed = 0.0
            await trio.lowlevel.checkpoint()  # two short pauses, not a long one
            gc.collect()
        await trio.sleep(_BUSY_SWEEP_EVERY_SECS if took > _LONG_SECS / 2 else _SWEEP_EVERY_SECS)


async def thaw_when_grown() -> None:
    thawed_at = _peak_memory()
    while True:
        await trio.sleep(_THAW_EVERY_SECS)
        if _peak_memory() >= thawed_at * _THAW_AT_GROWTH:
            gc.unfreeze()
            gc.collect()  # after which the `Freezer` freezes the survivors again
            thawed_at = _peak_memory()


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


async def return_free_memory() -> None:
    """glibc keeps what was freed after a peak, and in time touches all of it."""
    if not (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        await trio.sleep_forever()
    while True:
        await trio.sleep(_TRIM_EVERY_SECS)
        await trio.to_thread.run_sync(trim, ctypes.c_size_t(0))


MEMORY_UPKEEP = {
    "sweep": sweep_young_objects,
    "thaw": thaw_when_grown,
    "free_memory": return_free_memory,
}
