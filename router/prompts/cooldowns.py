"""Leaves alone for a while what has just failed, or has just been warned of.

A load tracker's breaker is another thing: it weighs many requests before it takes a worker out of
service. Here one failure is enough, since all that is lost meanwhile is some precision.
"""

from collections.abc import Hashable

import trio
from cachetools import FIFOCache

_MAX_KEYS = 16384


class Cooldowns:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until = FIFOCache[Hashable, float](_MAX_KEYS)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._until

    def is_on(self, key: Hashable) -> bool:
        return self._until.get(key, 0.0) > trio.current_time()

    def allows(self, key: Hashable) -> bool:
        """When a cooldown is over, one caller may try, and the next cooldown begins."""
        return key not in self._until or self.once(key)

    def once(self, key: Hashable) -> bool:
        """True at most once in each cooldown."""
        if due := self._until.get(key, 0.0) <= trio.current_time():
            self.begin(key, self._seconds)
        return due

    def begin(self, key: Hashable, seconds: float) -> None:
        self._until[key] = trio.current_time() + seconds

    def end(self, key: Hashable) -> None:
        self._until.pop(key, None)
