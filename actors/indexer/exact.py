"""What the feeds say that each target holds."""

from collections.abc import Iterator
from functools import reduce

import numpy as np

from actors.indexer.bits import Bits, Holder, bits_in
from actors.indexer.table import BlockTable
from messages.cache import TIERS, Tier
from messages.routing import Column


class ExactIndex:
    """Keeps no list of keys per target: one pass over the tables purges all that have left."""

    def __init__(self) -> None:
        self.bits = Bits()
        self.tables = {tier: BlockTable() for tier in TIERS}
        self.retired = 0  # a mask of the bits that wait for `purge`

    @property
    def blocks(self) -> int:
        return sum(table.blocks for table in self.tables.values())

    @property
    def estimated_bytes(self) -> int:
        return sum(table.estimated_bytes for table in self.tables.values())

    def arrange(self, positions: dict[Holder, int]) -> None:
        for bit in self.bits.arrange(positions):
            self.retired |= 1 << bit

    def store(self, holder: Holder, tier: Tier, keys: list[int]) -> None:
        self.tables[tier].add(keys, 1 << self.bits.claim(holder))

    def remove(self, holder: Holder, tier: Tier, keys: list[int]) -> None:
        if bit := self.bits.of.get(holder):
            self.tables[tier].remove(keys, 1 << bit)

    def clear(self, holder: Holder) -> None:
        if holder in self.bits.of:
            self.retired |= 1 << self.bits.retire(holder)

    def match(self, chains: dict[int, list[int]]) -> list[Column | None]:
        """A column for each tier, which counts the faster tiers too. None where it adds nothing."""
        columns: list[Column | None] = []
        faster: list[BlockTable] = []
        for table in self.tables.values():
            best = None
            if table.blocks:
                for block_size, keys in chains.items():
                    found = self.bits.leading_tokens(table.spans(keys, *faster), block_size)
                    if found is not None:
                        best = found if best is None else np.maximum(best, found)
                faster.append(table)
            columns.append(best)
        return columns

    def match_host_alone(self, chains: dict[int, list[int]]) -> Column | None:
        spans = self.tables["host"].spans
        found = (self.bits.leading_tokens(spans(keys), size) for size, keys in chains.items())
        columns = [column for column in found if column is not None]
        return reduce(np.maximum, columns) if columns else None

    def refresh(self, chains: dict[int, list[int]]) -> None:
        for table in self.tables.values():
            if table.blocks:
                for keys in chains.values():
                    table.refresh(reversed(keys))

    def shed(self, limit: int) -> int:
        """Drop up to `limit` old blocks, from the slowest tier that has any."""
        for table in reversed(self.tables.values()):
            if table.blocks:
                return table.shed(limit)
        return 0

    def purge(self) -> Iterator[None]:
        mask, self.retired = self.retired, 0
        for table in self.tables.values():
            if table.blocks:
                yield from table.purge(mask)
        for bit in bits_in(mask):
            self.bits.release(bit)
