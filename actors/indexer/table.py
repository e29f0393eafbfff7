"""A table from block key to a mask, with a bit for each target that holds the block.

The garbage collector sees nothing in here: a dict of integers and `gc=False` structs is untracked.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from msgspec import Struct
from xxhash import xxh3_64_intdigest

SLICE_KEYS = 2048  # the work between two checkpoints: a millisecond or two
SHARDS = 256  # one dict of millions of keys would stall the loop whenever it grew
LOW_BITS = SHARDS - 1
_BLOCK_BYTES = 168  # a key, and its share of a dict under churn when that has just doubled
_SET_BYTES = 240  # a holder set, apart from the digits of its mask

Span = tuple[int, int]  # a mask of targets, and how many blocks in a row they hold


class _Holders(Struct, gc=False, eq=False):
    """A set of targets, shared by all the blocks that have just these holders."""

    mask: int
    digest: int = 0
    blocks: int = 0


_NOBODY = _Holders(0)


class BlockTable:
    def __init__(self) -> None:
        self._shards: list[dict[int, _Holders]] = [{} for _ in range(SHARDS)]
        self._sets: dict[int, _Holders] = {}
        self._set_bytes = 0
        self._next_to_shed = 0
        self.blocks = 0

    @property
    def estimated_bytes(self) -> int:
        return self.blocks * _BLOCK_BYTES + self._set_bytes

    def add(self, keys: Iterable[int], mask: int) -> None:
        self._update(keys, mask, 0)

    def remove(self, keys: Iterable[int], mask: int) -> None:
        self._update(keys, 0, mask)

    def spans(self, keys: Sequence[int], *others: "BlockTable") -> Iterator[Span]:
        """Who holds each stretch of `keys`, here or in `others`. Looks up no more than is read."""
        if not others:
            for holders, stretch in groupby(self._look_up(keys)):
                yield holders.mask, len(list(stretch)) if holders.mask else 0
            return
        columns = [table._look_up(keys) for table in (self, *others)]
        for sets, rows in groupby(zip(*columns, strict=True)):
            mask = 0
            for holders in sets:
                mask |= holders.mask
            yield mask, len(list(rows)) if mask else 0

    def last_held(self, keys: Sequence[int], after: int, up_to: int) -> Iterator[tuple[int, int]]:
        """The mask and the depth of each of `keys[after:up_to]` that is here, from the last."""
        shards = self._shards
        for at in range(up_to - 1, after - 1, -1):
            if (key := keys[at]) in shards[key & LOW_BITS]:
                yield shards[key & LOW_BITS][key].mask, at + 1

    def refresh(self, keys: Iterable[int]) -> None:
        """Make these blocks the last to be shed."""
        for key in keys:
            shard = self._shards[key & LOW_BITS]
            if key in shard:
                shard[key] = shard.pop(key)

    def shed(self, limit: int) -> int:
        """Drop up to about `limit` blocks, the oldest of each shard in turn. Returns how many."""
        before = self.blocks
        share = 1 + self.blocks // (SHARDS * 64)
        while self.blocks and (left := limit - (before - self.blocks)) > 0:
            self._next_to_shed = (self._next_to_shed + 1) % SHARDS
            oldest = list(islice(self._shards[self._next_to_shed], min(share, left)))
            self.remove(oldest, -1)
        return before - self.blocks

    def purge(self, mask: int) -> Iterator[None]:
        """Remove these bits from every block, pausing after each slice of work."""
        work = 0
        for shard in self._shards:
            keys = [key for key, holders in shard.items() if holders.mask & mask]
            work += len(shard) // 8
            for start in range(0, len(keys) + 1, SLICE_KEYS):
                doomed = keys[start : start + SLICE_KEYS]
                self.remove(doomed, mask)
                work += len(doomed)
                if work >= SLICE_KEYS:
                    work = 0
                    yield

    def entries(self) -> Iterator[tuple[int, int]]:
        """Each key with its mask. The table may change between two of them."""
        for shard in self._shards:
            for key in list(shard):
                yield key, shard.get(key, _NOBODY).mask

    def _look_up(self, keys: Sequence[int]) -> Iterator[_Holders]:
        shards = self._shards
        return (shards[key & LOW_BITS].get(key, _NOBODY) for key in keys)

    def _update(self, keys: Iterable[int], joining: int, leaving: int) -> None:
        # Neighbours in a chain mostly have the same holders, so sets are worked out per stretch.
        shards = self._shards
        old: _Holders | None = None
        new = _NOBODY
        moved = 0
        for key in keys:
            shard = shards[key & LOW_BITS]
            holders = shard.get(key, _NOBODY)
            if holders is not old:
                if moved and old is not None:
                    self._recount(old, new, moved)
                old, moved = holders, 0
                new = self._intern((holders.mask | joining) & ~leaving)
            if new is not holders:
                moved += 1
                if new is _NOBODY:
                    del shard[key]
                else:
                    shard[key] = new
        if moved and old is not None:
            self._recount(old, new, moved)

    def _intern(self, mask: int) -> _Holders:
        if not mask:
            return _NOBODY
        # Python's own hash of an integer is the same for bits that are 61 apart.
        digest = xxh3_64_intdigest(mask.to_bytes((mask.bit_length() + 7) // 8, "little"))
        holders = self._sets.get(digest)
        if holders is None:
            holders = self._sets[digest] = _Holders(mask, digest)
            self._set_bytes += _size(holders)
        return holders

    def _recount(self, old: _Holders, new: _Holders, moved: int) -> None:
        if new is _NOBODY:
            self.blocks -= moved
        else:
            new.blocks += moved
        if old is _NOBODY:
            self.blocks += moved
            return
        old.blocks -= moved
        if not old.blocks:
            del self._sets[old.digest]
            self._set_bytes -= _size(old)


def _size(holders: _Holders) -> int:
    return _SET_BYTES + holders.mask.bit_length() // 7
