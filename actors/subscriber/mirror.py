"""The blocks that one rank holds on one tier, by the engine's hash and by our key."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

# An engine can announce a block again without holding another copy, so counts need a ceiling.
MAX_COPIES = 64
_PAGE_SLOTS = 1024
_SHARDS = 61  # one dict of millions of blocks would stall the loop whenever it grew
_VACANT = 0  # a real key is this with a chance of 2**-64

_Shards = defaultdict[int, dict[int, int]]


class TierMirror:
    """Counts copies. Each change returns the keys whose first copy came or last copy went."""

    def __init__(self) -> None:
        self._key_of: _Shards = defaultdict(dict)  # engine hash to the key of its newest copy
        self._copies = 0
        # Held keys lie in pages that are copied on write, so taking a snapshot copies no key.
        self._pages: list[array[int]] = []
        self._shared_pages: set[int] = set()
        self._vacant_slots = array("L")
        self._slot_of: _Shards = defaultdict(dict)
        self._further_copies: dict[int, int] = {}  # by key
        # Keys and not a count: SGLang 0.4 gives equal pages one hash, whatever precedes them.
        self._older: dict[int, list[int]] = {}

    def __len__(self) -> int:
        return self._copies

    def key_of(self, block_hash: int) -> int | None:
        return self._key_of[block_hash % _SHARDS].get(block_hash)

    def store(self, hashes: Iterable[int], keys: Iterable[int]) -> list[int]:
        vacant = self._vacant_slots
        arrived = []
        for block_hash, key in zip(hashes, keys, strict=True):
            key_of, slot_of = self._key_of[block_hash % _SHARDS], self._slot_of[key % _SHARDS]
            if block_hash in key_of:
                older = self._older.setdefault(block_hash, [])
                if len(older) + 1 >= MAX_COPIES:
                    continue
                older.append(key_of[block_hash])
            self._copies += 1
            key_of[block_hash] = key
            if key in slot_of:
                self._further_copies[key] = self._further_copies.get(key, 0) + 1
                continue
            if not vacant:
                first = len(self._pages) * _PAGE_SLOTS
                vacant.extend(reversed(range(first, first + _PAGE_SLOTS)))
                self._pages.append(array("Q", [_VACANT]) * _PAGE_SLOTS)
            slot = slot_of[key] = vacant.pop()
            self._write(slot, key)
            arrived.append(key)
        return arrived

    def remove(self, hashes: Iterable[int], departed: dict[int, int]) -> list[int]:
        """Drop the oldest copy of each hash, and note in `departed` those that had no other."""
        left = []
        for block_hash in hashes:
            key_of = self._key_of[block_hash % _SHARDS]
            if older := self._older.get(block_hash):
                key = older.pop(0)
                if not older:
                    del self._older[block_hash]
            elif block_hash in key_of:
                key = departed[block_hash] = key_of.pop(block_hash)
            else:
                continue
            self._copies -= 1
            further = self._further_copies.pop(key, 0)
            if further > 1:
                self._further_copies[key] = further - 1
            elif not further:
                slot = self._slot_of[key % _SHARDS].pop(key)
                self._write(slot, _VACANT)
                self._vacant_slots.append(slot)
                left.append(key)
        return left

    def snapshot(self) -> Iterator[list[int]]:
        """The keys held now, a page at a time, however late the iterator is read."""
        pages = self._pages.copy()
        self._shared_pages = set(range(len(pages)))
        return (keys for page in pages if (keys := [key for key in page if key != _VACANT]))

    def shed(self, count: int) -> list[int]:
        """Forget every copy of about `count` hashes, the oldest of the fullest shards."""
        oldest: list[int] = []
        for shard in sorted(self._key_of.values(), key=len, reverse=True)[:count]:
            for block_hash in islice(shard, 1 + count // _SHARDS):
                oldest += [block_hash] * (1 + len(self._older.get(block_hash, ())))
        return self.remove(oldest, {})

    def large_parts(self) -> list[dict[int, int]]:
        """Whoever holds these decides when the time to free them is spent."""
        shards = (*self._key_of.values(), *self._slot_of.values())
        return [shard for shard in shards if len(shard) > _PAGE_SLOTS]

    def _write(self, slot: int, key: int) -> None:
        page = slot // _PAGE_SLOTS
        if page in self._shared_pages:
            self._shared_pages.remove(page)
            self._pages[page] = self._pages[page][:]
        self._pages[page][slot % _PAGE_SLOTS] = key
