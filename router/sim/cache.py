"""A prefix cache of KV blocks: least recently used goes first, and blocks in use never go.

Keys come in chains, and a block has no more users and lasts no longer than its parent. So a
chain's shared, used and cached blocks each form a prefix of it, which bisection finds.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator
from itertools import chain, islice, repeat


class PrefixCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._used = set[int]()
        self._further_users = Counter[int]()  # of the blocks that have more than one
        self._idle: dict[int, None] = {}  # oldest first
        self._reserved = 0  # promised to running requests, and not yet filled

    def __contains__(self, key: object) -> bool:
        return key in self._used or key in self._idle

    def __iter__(self) -> Iterator[int]:
        return chain(self._used, self._idle)

    def __len__(self) -> int:
        return len(self._used) + len(self._idle)

    @property
    def in_use(self) -> int:
        return len(self._used) + self._reserved

    def match(self, keys: list[int]) -> list[int]:
        """The leading blocks that are cached."""
        return keys[: _leading(keys, self)]

    def admit(self, matched: list[int], blocks: int) -> list[int] | None:
        """Make room for `blocks`, `matched` among them. Returns those evicted; None: no room."""
        shared = _leading(matched, self._used)
        if self.in_use + blocks - shared > self.capacity:
            return None
        self._use(matched)
        self._reserved += blocks - len(matched)
        excess = self.in_use + len(self._idle) - self.capacity
        evicted = list(islice(self._idle, max(excess, 0)))
        for key in evicted:
            del self._idle[key]
        return evicted

    def fill(self, keys: list[int]) -> int:
        """Turn reserved blocks into cached ones. Returns how many were there already."""
        known = _leading(keys, self)
        self._use(keys)
        self._reserved -= len(keys)
        return known

    def release(self, keys: list[int], blocks: int) -> None:
        """Give back `blocks`, of which `keys` stay cached, the tail first in line for eviction."""
        self._reserved -= blocks - len(keys)
        further = self._further_users
        shared = _leading(keys, further)
        for key in keys[:shared]:
            if others := further.pop(key) - 1:
                further[key] = others
        self._used.difference_update(freed := keys[shared:])
        self._idle.update(zip(reversed(freed), repeat(None)))

    def store(self, keys: list[int]) -> tuple[list[int], list[int]]:
        """Keep a chain that nothing is using. Returns the blocks added, and those evicted."""
        keys = keys[: self.capacity]
        matched = self.match(keys)
        evicted = self.admit(matched, len(keys)) or []
        self.fill(added := keys[len(matched) :])
        self.release(keys, len(keys))
        return added, evicted

    def clear(self) -> bool:
        """As in vLLM, this is refused while a request runs."""
        if self.in_use:
            return False
        self._idle.clear()
        return True

    def _use(self, keys: list[int]) -> None:
        shared = _leading(keys, self._used)
        self._further_users.update(keys[:shared])
        for key in keys[shared : _leading(keys, self)]:
            del self._idle[key]
        self._used.update(keys[shared:])


def _leading(keys: list[int], among: Container[int]) -> int:
    return bisect_left(keys, True, key=lambda key: key not in among)
