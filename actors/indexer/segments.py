"""The approximate index's table: a prefix tree, so that a prompt costs the same at any length.

Keys are chained, so a key names its whole prefix. The tree therefore needs no links: a prompt's
next key leads to the segment that starts with it. Like `BlockTable`, it is hidden from the garbage
collector.
"""

from collections.abc import Iterator, Sequence
from operator import attrgetter

from msgspec import Struct

from actors.blockkeys import KEY_BYTES, shared_length, unpack_keys
from actors.indexer.prefixes import End
from actors.indexer.table import LOW_BITS, SHARDS, SLICE_KEYS, Span

_SEGMENT_BYTES = 300  # a segment and its share of a dict, apart from its keys and its mask


class _Segment(Struct, gc=False):
    """Consecutive blocks that have the same holders. Another segment may branch off midway."""

    packed: bytes
    last: int  # its last key, which is usually all that need be compared
    mask: int
    used: int  # larger is more recent
    checkpoints: int = 0  # those of its holders that can resume after its last block


class SegmentTable:
    def __init__(self) -> None:
        # By first key, and least recently used first.
        self._shards: list[dict[int, _Segment]] = [{} for _ in range(SHARDS)]
        self._uses = 0
        self.blocks = 0
        self.estimated_bytes = 0

    def add(self, packed: bytes, mask: int, checkpoints: Sequence[int] = ()) -> None:
        """These holders now have a whole prompt, or the rest of one whose start they had.

        They can resume at the depths in `checkpoints`, which are in order.
        """
        start = 0
        self._uses += 1
        for depth in checkpoints:
            if last := self._add(packed[start : depth * KEY_BYTES], mask):
                last.checkpoints |= mask
            start = depth * KEY_BYTES
        self._add(packed[start:], mask)

    def _add(self, packed: bytes, mask: int) -> _Segment | None:
        """Gives the segment that ends where these keys do."""
        keys, at, last = unpack_keys(packed), 0, None
        for last, shared in self._along(keys):
            shard, last.used = self._shards[(first := keys[at]) & LOW_BITS], self._uses
            shard[first] = shard.pop(first)
            if shared * KEY_BYTES < len(last.packed):
                self._split(last, shared, last.mask)
            if mask & ~last.mask:
                self._set_mask(last, last.mask | mask)
            at += shared
        return self._put(packed[at * KEY_BYTES :], mask) if at < len(keys) else last

    def remove(self, keys: Sequence[int], kept: int, mask: int) -> None:
        """These holders keep only the first `kept` of `keys`, which must start a segment."""
        for segment, shared in self._along(keys):
            if kept <= 0:
                self._remove_holders(segment, mask)
            elif kept < shared:
                self._split(segment, kept, segment.mask & ~mask)
            kept -= shared

    def forget_checkpoints(self, keys: Sequence[int], depths: tuple[int, int], mask: int) -> None:
        """Those beyond the first depth, and up to the second."""
        depth = 0
        for segment, shared in self._along(keys):
            depth += shared
            if depths[0] < depth <= depths[1] and shared * KEY_BYTES == len(segment.packed):
                segment.checkpoints &= ~mask

    def spans(self, keys: Sequence[int], checkpoints: list[End] | None = None) -> list[Span]:
        """Who holds each stretch of `keys`, as far as anyone does. Also fills in `checkpoints`."""
        spans, depth = [], 0
        for segment, shared in self._along(keys):
            spans.append((segment.mask, shared))
            if checkpoints is not None:
                depth += shared
                if segment.checkpoints and shared * KEY_BYTES == len(segment.packed):
                    checkpoints.append((segment.checkpoints, depth))
        return spans

    def shed(self, limit: int) -> int:
        """Drop about `limit` blocks at most, of those used longest ago. Returns how many."""
        before = self.blocks
        oldest = [next(iter(shard.values())) for shard in self._shards if shard]
        for segment in sorted(oldest, key=attrgetter("used"))[: len(oldest) // 4 + 1]:
            if before - self.blocks < limit:
                self._drop(segment)
        return before - self.blocks

    def purge(self, mask: int) -> Iterator[None]:
        """Remove these bits from every segment, pausing after each slice of work."""
        work = 0
        for shard in self._shards:
            doomed = [segment for segment in shard.values() if segment.mask & mask]
            work += len(shard) // 8 + 2 * len(doomed)
            for segment in doomed:
                self._remove_holders(segment, mask)
            if work >= SLICE_KEYS:
                work = 0
                yield

    def entries(self) -> Iterator[tuple[int, int]]:
        """Each key with its mask. The table may change between two of them."""
        for shard in self._shards:
            for first in list(shard):
                if segment := shard.get(first):
                    for key in unpack_keys(segment.packed):
                        yield key, segment.mask

    def _along(self, keys: Sequence[int]) -> Iterator[tuple[_Segment, int]]:
        """The segments on the path of `keys`, each with the number of its blocks that are."""
        at, end = 0, len(keys)
        while at < end and (segment := self._shards[keys[at] & LOW_BITS].get(keys[at])):
            blocks = len(segment.packed) // KEY_BYTES
            if at + blocks > end or keys[at + blocks - 1] != segment.last:
                blocks = shared_length(unpack_keys(segment.packed), keys, at)
            yield segment, blocks
            at += blocks

    def _put(self, packed: bytes, mask: int, checkpoints: int = 0) -> _Segment:
        keys = unpack_keys(packed)
        shard = self._shards[keys[0] & LOW_BITS]
        if keys[0] not in shard:  # or else a caller's keys were not chained
            shard[keys[0]] = _Segment(packed, keys[-1], mask, self._uses, checkpoints)
            self.blocks += len(keys)
            self.estimated_bytes += _SEGMENT_BYTES + len(packed) + mask.bit_length() // 7
        return shard[keys[0]]

    def _drop(self, segment: _Segment) -> None:
        keys, mask = unpack_keys(segment.packed), segment.mask
        del self._shards[keys[0] & LOW_BITS][keys[0]]
        self.blocks -= len(keys)
        self.estimated_bytes -= _SEGMENT_BYTES + len(segment.packed) + mask.bit_length() // 7

    def _split(self, segment: _Segment, blocks: int, heirs: int) -> None:
        """Shorten it to so many blocks. The rest stays only for its `heirs`."""
        whole, size = segment.packed, blocks * KEY_BYTES
        segment.packed, segment.last = whole[:size], unpack_keys(whole)[blocks - 1]
        self.blocks -= len(whole) // KEY_BYTES - blocks
        self.estimated_bytes -= len(whole) - size
        if heirs:
            self._put(whole[size:], heirs, segment.checkpoints & heirs)
        segment.checkpoints = 0

    def _remove_holders(self, segment: _Segment, mask: int) -> None:
        if others := segment.mask & ~mask:
            self._set_mask(segment, others)
            segment.checkpoints &= others
        else:
            self._drop(segment)

    def _set_mask(self, segment: _Segment, mask: int) -> None:
        self.estimated_bytes += mask.bit_length() // 7 - segment.mask.bit_length() // 7
        segment.mask = mask
