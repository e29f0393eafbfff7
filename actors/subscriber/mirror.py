"""The blocks that one rank holds on one tier, by the engine's hash and by our key."""

from collections.abc import Iterable
from itertools import islice

# An engine can announce a block again without holding another copy, so counts need a ceiling.
MAX_COPIES = 64


class TierMirror:
    """Counts copies. Each change returns the keys whose first copy came or last copy went."""

    def __init__(self) -> None:
        self.key_of: dict[int, int] = {}  # engine hash to the key of its newest copy
        self.copies: dict[int, int] = {}  # by key, oldest first
        # Keys and not a count: SGLang 0.4 gives equal pages one hash, whatever precedes them.
        self._older: dict[int, list[int]] = {}
        self._older_count = 0

    def __len__(self) -> int:
        return len(self.key_of) + self._older_count

    def store(self, hashes: Iterable[int], keys: Iterable[int]) -> list[int]:
        key_of, copies = self.key_of, self.copies
        arrived = []
        for block_hash, key in zip(hashes, keys, strict=True):
            if block_hash in key_of:
                older = self._older.setdefault(block_hash, [])
                if len(older) + 1 >= MAX_COPIES:
                    continue
                older.append(key_of[block_hash])
                self._older_count += 1
            key_of[block_hash] = key
            if key in copies:
                copies[key] += 1
            else:
                copies[key] = 1
                arrived.append(key)
        return arrived

    def remove(self, hashes: Iterable[int], departed: dict[int, int]) -> list[int]:
        """Drop the oldest copy of each hash, and note in `departed` those that had no other."""
        key_of, copies = self.key_of, self.copies
        left = []
        for block_hash in hashes:
            if older := self._older.get(block_hash):
                key = older.pop(0)
                self._older_count -= 1
                if not older:
                    del self._older[block_hash]
            elif block_hash in key_of:
                key = departed[block_hash] = key_of.pop(block_hash)
            else:
                continue
            if copies[key] > 1:
                copies[key] -= 1
            else:
                del copies[key]
                left.append(key)
        return left

    def shed(self, count: int) -> list[int]:
        """Forget every copy of the `count` oldest hashes."""
        oldest = [
            block_hash
            for block_hash in islice(self.key_of, count)
            for _ in range(1 + len(self._older.get(block_hash, ())))
        ]
        return self.remove(oldest, {})
