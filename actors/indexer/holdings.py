"""What the exact and the approximate index have in common: tables of masks, and their upkeep."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from actors.indexer.bits import Bits, Holder, bits_in
from actors.indexer.segments import SegmentTable
from actors.indexer.table import BlockTable
from messages.cache import HeldAs

AnyTable = TypeVar("AnyTable", BlockTable, SegmentTable)


class Holdings(Generic[AnyTable]):
    """Keeps no list of keys per target: one pass over the tables purges all that have left."""

    def __init__(self, tables: dict[HeldAs, AnyTable]) -> None:
        self.bits = Bits()
        self.tables: dict[HeldAs, AnyTable] = tables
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

    def clear(self, holder: Holder) -> None:
        if holder in self.bits.of:
            self.retired |= 1 << self.bits.retire(holder)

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
