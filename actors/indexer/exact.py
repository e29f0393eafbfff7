"""What the feeds say that each target holds."""

from functools import reduce

import numpy as np

from actors.indexer.bits import Holder
from actors.indexer.holdings import Holdings
from actors.indexer.table import BlockTable
from messages.cache import TIERS, Tier
from messages.routing import Column


class ExactIndex(Holdings[BlockTable]):
    def __init__(self) -> None:
        super().__init__({tier: BlockTable() for tier in TIERS})

    def store(self, holder: Holder, tier: Tier, keys: list[int]) -> None:
        self.tables[tier].add(keys, 1 << self.bits.assign(holder))

    def remove(self, holder: Holder, tier: Tier, keys: list[int]) -> None:
        if bit := self.bits.of.get(holder):
            self.tables[tier].remove(keys, 1 << bit)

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
