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
        self.model_bytes = 0  # what the selector's models of these targets take
        self._model_bytes_of: dict[Holder, int] = {}

    @property
    def estimated_bytes(self) -> int:
        return self._table.estimated_bytes

    def arrange(self, positions: dict[Holder, int]) -> None:
        super().arrange(positions)
        for holder in self._model_bytes_of.keys() - positions.keys():
            self.model_bytes -= self._model_bytes_of.pop(holder)

    def apply(self, holder: Holder, change: CacheChange) -> None:
        self.model_bytes += change.model_bytes - self._model_bytes_of.get(holder, 0)
        self._model_bytes_of[holder] = change.model_bytes
        mask = 1 << self.bits.assign(holder)
        self._table.add(change.stored, mask)
        for packed, kept in change.evicted:
            self._table.remove(unpack_keys(packed), kept, mask)

    def match(self, keys: list[int], block_tokens: float) -> Column | None:
        spans = self._table.spans(keys)
        return self.bits.leading_tokens(spans, block_tokens) if spans else None
