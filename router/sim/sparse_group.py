"""A hybrid model's sliding-window or Mamba layers, which keep state only before a few places.

Their blocks share the pool with those of full attention. They are freed as soon as they are
written, and so are evicted first.
"""

from collections.abc import Iterable

from router.sim.cache import PrefixCache
from router.sim.settings import EngineSettings

_GROUP_MASK = 0x9E3779B97F4A7C15  # tells its blocks from full attention's in the pool


class SparseGroup:
    def __init__(self, settings: EngineSettings, pool: PrefixCache) -> None:
        window = settings.window_tokens if settings.layers == "sliding_window" else 1
        self._needed = max(1, -(-(window - 1) // settings.block_size))
        self._pool = pool
        self._held = set[int]()

    def last_checkpoint(self, keys: list[int]) -> int:
        """After how many of these blocks it can resume."""
        in_a_row = 0
        for at in reversed(range(len(keys))):
            in_a_row = in_a_row + 1 if keys[at] in self._held else 0
            if in_a_row == self._needed:
                return at + in_a_row
        return in_a_row

    def window(self, depth: int) -> range:
        """The positions of the blocks that a checkpoint needs."""
        return range(max(0, depth - self._needed), depth)

    def keep(self, keys: Iterable[int]) -> tuple[list[int], list[int]]:
        """Gives the blocks that are new to it, and what the pool evicted for them."""
        added, evicted = [], []
        for key in keys if self._pool.in_use < self._pool.capacity else ():
            is_new, gone = self._pool.store([key ^ _GROUP_MASK])
            added += [key] * len(is_new)
            evicted += gone
        self._held.update(added)
        return added, evicted

    def lose(self, evicted: list[int]) -> tuple[list[int], list[int]]:
        """Sorts what the pool evicted into full attention's blocks, and its own."""
        own = [key for each in evicted if (key := each ^ _GROUP_MASK) in self._held]
        full = [each for each in evicted if each ^ _GROUP_MASK not in self._held]
        self._held.difference_update(own)
        return full, own

    def clear(self) -> None:
        self._held.clear()
