"""What each target probably holds, by the selector's model of its cache."""

from actors.blockkeys import unpack_keys
from actors.indexer.bits import Holder
from actors.indexer.holdings import Holdings
from actors.indexer.segments import SegmentTable
from messages.routing import CacheChange, Column


class ApproximateIndex(Holdings[SegmentTable]):
    def __init__(self) -> None:
        self._table = SegmentTable()
        super().__init__({"approximate": self._table})

    @property
    def estimated_bytes(self) -> int:
        return 2 * self._table.estimated_bytes  # the selector's models hold the same keys

    def apply(self, holder: Holder, change: CacheChange) -> None:
        mask = 1 << self.bits.assign(holder)
        self._table.add(change.stored, mask)
        for packed, kept in change.evicted:
            self._table.remove(unpack_keys(packed), kept, mask)

    def match(self, keys: list[int], block_tokens: float) -> Column | None:
        spans = self._table.spans(keys)
        return self.bits.leading_tokens(spans, block_tokens) if spans else None
