"""Gives each target that holds something a bit in the masks, and turns masks into columns."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import repeat

import numpy as np
from cachetools import FIFOCache

from actors.indexer.prefixes import End
from messages.routing import Column

Holder = tuple[int, int, int]  # worker id, incarnation, rank

_VACANT = 0  # the bit of every target that holds nothing; it is never set
_FEW = 6  # up to this many bits are quicker to visit than to unpack
_COLUMNS_KEPT = 16


class Bits:
    """A retired bit counts for nobody at once, and is reused only after `release`."""

    def __init__(self) -> None:
        self.of: dict[Holder, int] = {}
        self.owners: dict[int, Holder] = {}
        self.hybrid = 0  # a mask of those that can resume only at a checkpoint
        self._free: list[int] = []  # a heap: low bits keep masks short
        self._count = 1
        self._positions: dict[Holder, int] = {}
        self._by_position = np.zeros(0, np.intp)
        # By mask; good while `_by_position` stays as it is.
        self._columns = FIFOCache[int, Column](_COLUMNS_KEPT)

    def arrange(self, positions: dict[Holder, int]) -> list[int]:
        """Follow a new order of targets. Returns the bits retired because their holder left."""
        retired = [self.retire(holder) for holder in list(self.of) if holder not in positions]
        self._positions = positions
        bits = map(self.of.get, positions, repeat(_VACANT))
        self._by_position = np.fromiter(bits, np.intp, len(positions))
        self._columns.clear()
        return retired

    def assign(self, holder: Holder) -> int:
        bit = self.of.get(holder)
        if bit is None:
            if self._free:
                bit = heappop(self._free)
            else:
                bit = self._count
                self._count += 1
            self.of[holder] = bit
            self.owners[bit] = holder
            self._by_position[self._positions[holder]] = bit
            self._columns.clear()
        return bit

    def retire(self, holder: Holder) -> int:
        bit = self.of.pop(holder)
        del self.owners[bit]
        self.hybrid &= ~(1 << bit)
        self._by_position[self._positions[holder]] = _VACANT
        self._columns.clear()
        return bit

    def release(self, bit: int) -> None:
        heappush(self._free, bit)

    def tokens(self, ends: list[End], block_tokens: float) -> Column | None:
        """None stands for zeros."""
        if not ends:
            return None
        tokens = np.zeros(len(self._by_position))
        for mask, blocks in ends:
            if mask.bit_count() <= _FEW:
                for holder in filter(None, map(self.owners.get, bits_in(mask))):
                    tokens[self._positions[holder]] = blocks * block_tokens
            else:
                tokens += self._column(mask) * (blocks * block_tokens)
        return tokens

    def _column(self, mask: int) -> Column:
        """1 for each target in the mask. Many targets share few prefixes, so these are kept."""
        if (column := self._columns.get(mask)) is None:
            packed = np.frombuffer(mask.to_bytes((self._count + 7) // 8, "little"), np.uint8)
            is_set = np.unpackbits(packed, bitorder="little").take(self._by_position)
            column = self._columns[mask] = is_set.astype(float)
        return column


def bits_in(mask: int) -> Iterator[int]:
    while mask:
        bit = mask.bit_length() - 1
        yield bit
        mask ^= 1 << bit
