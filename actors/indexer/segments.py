"""The approximate index's table: a prefix tree, so that a prompt costs the same at any length.

Keys are chained, so a key names its whole prefix. The tree therefore needs no links: a prompt's
next key leads to the segment that starts with it. Like `BlockTable`, it is hidden from the garbage
collector.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from msgspec import Struct

from actors.indexer.table import LOW_BITS, SHARDS, Span

KEY_BYTES = 8
_SEGMENT_BYTES = 300  # a segment and its share of a dict, apart from its keys and its mask


class _Segment(Struct, gc=False):
    """Consecutive blocks that have the same holders, and that no recorded prompt leaves midway."""

    packed: bytes
    last: int  # its last key, which is usually all that need be compared
    mask: int


class SegmentTable:
    def __init__(self) -> None:
        self._shards: list[dict[int, _Segment]] = [{} for _ in range(SHARDS)]  # by first key
        self.blocks = 0
        self.estimated_bytes = 0

    def add(self, keys: Sequence[int], packed: bytes, mask: int) -> None:
        """These holders now have the whole prompt. `packed` is `keys`, as bytes."""
        at = 0
        for segment, shared in self._along(keys):
            if shared * KEY_BYTES < len(segment.packed):
                self._put(self._cut(segment, shared), segment.mask)
            if mask & ~segment.mask:
                self._set_mask(segment, segment.mask | mask)
            at += shared
        if at < len(keys):
            self._put(packed[at * KEY_BYTES :], mask)

    def remove(self, keys: Sequence[int], kept: int, mask: int) -> None:
        """These holders keep only the first `kept` of `keys`, which must start a segment."""
        for segment, shared in self._along(keys):
            others = segment.mask & ~mask
            if kept <= 0 and others:
                self._set_mask(segment, others)
            elif kept <= 0:
                self._drop(segment)
            elif kept < shared:
                rest = self._cut(segment, kept)
                if others:
                    self._put(rest, others)
            kept -= shared

    def spans(self, keys: Sequence[int]) -> list[Span]:
        """Who holds each stretch of `keys`, as far as anyone does."""
        return [(segment.mask, shared) for segment, shared in self._along(keys)]

    def entries(self) -> Iterator[tuple[int, int]]:
        """Each key with its mask. The table may change between two of them."""
        for shard in self._shards:
            for first in list(shard):
                if segment := shard.get(first):
                    for key in unpacked(segment.packed):
                        yield key, segment.mask

    def _along(self, keys: Sequence[int]) -> Iterator[tuple[_Segment, int]]:
        """The segments on the path of `keys`, each with the number of its blocks that are."""
        at, end = 0, len(keys)
        while at < end and (segment := self._shards[keys[at] & LOW_BITS].get(keys[at])):
            blocks = len(segment.packed) // KEY_BYTES
            if at + blocks > end or keys[at + blocks - 1] != segment.last:
                yield segment, shared_length(unpacked(segment.packed), keys, at)
                return
            yield segment, blocks
            at += blocks

    def _put(self, packed: bytes, mask: int) -> None:
        keys = unpacked(packed)
        shard = self._shards[keys[0] & LOW_BITS]
        if keys[0] not in shard:  # or else a caller's keys were not chained
            shard[keys[0]] = _Segment(packed, keys[-1], mask)
            self.blocks += len(keys)
            self.estimated_bytes += _SEGMENT_BYTES + len(packed) + mask.bit_length() // 7

    def _drop(self, segment: _Segment) -> None:
        keys, mask = unpacked(segment.packed), segment.mask
        del self._shards[keys[0] & LOW_BITS][keys[0]]
        self.blocks -= len(keys)
        self.estimated_bytes -= _SEGMENT_BYTES + len(segment.packed) + mask.bit_length() // 7

    def _cut(self, segment: _Segment, blocks: int) -> bytes:
        """Shorten it to so many blocks, and return the rest."""
        whole, size = segment.packed, blocks * KEY_BYTES
        segment.packed, segment.last = whole[:size], unpacked(whole)[blocks - 1]
        self.blocks -= len(whole) // KEY_BYTES - blocks
        self.estimated_bytes -= len(whole) - size
        return whole[size:]

    def _set_mask(self, segment: _Segment, mask: int) -> None:
        self.estimated_bytes += mask.bit_length() // 7 - segment.mask.bit_length() // 7
        segment.mask = mask


def unpacked(packed: bytes) -> Sequence[int]:
    return memoryview(packed).cast("Q")


def shared_length(run: Sequence[int], keys: Sequence[int], start: int) -> int:
    """Chains that have parted never meet again, so a binary search finds where they part."""
    length = min(len(run), len(keys) - start)
    if run[length - 1] == keys[start + length - 1]:
        return length
    return bisect_left(range(length), True, 1, key=lambda at: run[at] != keys[start + at])
