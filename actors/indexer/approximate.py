"""What each target probably holds, by the selector's model of its cache."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from operator import itemgetter

from actors.blockkeys import unpack_keys
from actors.indexer.bits import Holder
from actors.indexer.holdings import Holdings
from actors.indexer.prefixes import End, held_prefixes, resumable_prefixes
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
        if (presumed := change.presumed) and presumed.lost:
            self._table.forget_checkpoints(unpack_keys(change.stored), presumed.lost, mask)
        self._table.add(change.stored, mask, presumed.depths if presumed else ())
        if presumed and not presumed.resumes_anywhere:
            self.bits.hybrid |= mask
        elif change.stored:
            self.bits.hybrid &= ~mask
        for packed, kept in change.evicted:
            self._table.remove(unpack_keys(packed), kept, mask)

    def match(self, keys: list[int], block_tokens: float) -> tuple[Column | None, Column | None]:
        """`Overlaps.approximate`, and `Overlaps.approximate_blocks`."""
        checkpoints: list[End] | None = [] if self.bits.hybrid else None
        held = held_prefixes(self._table.spans(keys, checkpoints))
        blocks = self.bits.tokens(held, block_tokens)
        if checkpoints is None:
            return blocks, None
        ends = resumable_prefixes(held, self.bits.hybrid, partial(_between, checkpoints))
        return blocks if ends[::-1] == held else self.bits.tokens(ends, block_tokens), blocks


def _between(checkpoints: list[End], after: int, up_to: int) -> Iterator[End]:
    first, end = (bisect_right(checkpoints, depth, key=itemgetter(1)) for depth in (after, up_to))
    return reversed(checkpoints[first:end])
