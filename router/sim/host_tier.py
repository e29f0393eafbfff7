"""A rank's blocks in RAM. As in vLLM, they are written there when they are computed."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator


class HostTier:
    """A chain's end is evicted before its start, so the tier holds a prefix of any chain."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._blocks = OrderedDict[int, None]()  # oldest first

    def __iter__(self) -> Iterator[int]:
        return iter(self._blocks)

    def leading(self, keys: list[int]) -> int:
        """How many of them it holds."""
        return bisect_left(keys, True, key=lambda key: key not in self._blocks)

    def store(self, keys: list[int]) -> tuple[list[int], list[int]]:
        """Keep a chain, from its first block. Returns the blocks added, and those evicted."""
        blocks, keys = self._blocks, keys[: self._capacity]
        added = keys[self.leading(keys) :]
        for key in reversed(keys):
            blocks[key] = None
            blocks.move_to_end(key)
        return added, [blocks.popitem(last=False)[0] for _ in range(len(blocks) - self._capacity)]

    def clear(self) -> None:
        self._blocks.clear()
