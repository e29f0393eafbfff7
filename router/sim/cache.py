"""A prefix cache of KV blocks: least recently used goes first, and blocks in use never go."""

from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain, takewhile


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._users = Counter[int]()  # of the blocks in use
        self._idle = OrderedDict[int, None]()  # oldest first
        self._reserved = 0  # promised to running requests, and not yet filled

    def __contains__(self, key: int) -> bool:
        return key in self._users or key in self._idle

    def __iter__(self) -> Iterator[int]:
        return chain(self._users, self._idle)

    def __len__(self) -> int:
        return len(self._users) + len(self._idle)

    @property
    def in_use(self) -> int:
        return len(self._users) + self._reserved

    def match(self, keys: list[int]) -> list[int]:
        """The leading blocks that are cached."""
        return list(takewhile(self.__contains__, keys))

    def admit(self, matched: list[int], blocks: int) -> list[int] | None:
        """Make room for `blocks`, `matched` among them. Returns those evicted; None: no room."""
        shared = sum(map(self._users.__contains__, matched))
        if self.in_use + blocks - shared > self.capacity:
            return None
        self._use(matched)
        self._reserved += blocks - len(matched)
        excess = self.in_use + len(self._idle) - self.capacity
        return [self._idle.popitem(last=False)[0] for _ in range(excess)]

    def fill(self, keys: list[int]) -> int:
        """Turn reserved blocks into cached ones. Returns how many were there already."""
        known = len(self.match(keys))
        self._use(keys)
        self._reserved -= len(keys)
        return known

    def release(self, keys: list[int], blocks: int) -> None:
        """Give back `blocks`, of which `keys` stay cached, the tail first in line for eviction."""
        self._reserved -= blocks - len(keys)
        users = self._users
        for key in reversed(keys):
            if (others := users.pop(key) - 1) > 0:
                users[key] = others
            else:
                self._idle[key] = None

    def clear(self) -> bool:
        """As in vLLM, this is refused while a request runs."""
        if self.in_use:
            return False
        self._idle.clear()
        return True

    def _use(self, keys: list[int]) -> None:
        self._users.update(keys)
        for key in filter(self._idle.__contains__, keys):
            del self._idle[key]
