"""Remembers what was worked out from each piece of a chat, so that a further turn costs its end.

An entry is found by a hash of what it was made from, so a process that lacks it only works longer.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Self

from xxhash import xxh3_128_intdigest

from actors.blockkeys import chain

_MAX_BYTES = 128 * 2**20
_RUN_BLOCKS = 128
_ENTRY_BYTES = 350  # its key, and its place in the table

Entry = tuple[Hashable, bytes]


class Recall:
    """One request's use of its tenant's entries. Any thread may `get`, within trio's `with`."""

    __slots__ = ("_cache", "_find", "_tenant", "_used")

    def __init__(self, cache: "TurnCache", tenant: str, known: Mapping[Hashable, bytes]) -> None:
        self._cache, self._tenant = cache, tenant
        self._find = known.get
        self._used: list[Entry] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._used:
            self._cache.keep(self._tenant, self._used.copy())  # an abandoned thread may add more

    def get(self, key: Hashable, make: Callable[..., bytes], *args: Any) -> bytes:
        if (value := self._find(key)) is None:
            value = make(*args)
        self._used.append((key, value))
        return value

    def peek(self, key: Hashable) -> bytes | None:
        """It does not count as a use."""
        return self._find(key)

    def put(self, key: Hashable, value: bytes) -> None:
        """In place of any earlier value. Only for trio's thread."""
        self._cache.forget(self._tenant, key)
        self._cache.keep(self._tenant, [(key, value)])

    def all_of(self, keys: Sequence[Hashable]) -> list[bytes] | None:
        values = [value for value in map(self._find, keys) if value is not None]
        if len(values) < len(keys):
            return None
        self._used += zip(keys, values, strict=True)
        return values


class TurnCache:
    """Tenants share no entry, so that timing tells one nothing of another's prompts.

    When it is full, the tenant that holds the most loses what it used longest ago.
    """

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries: dict[str, OrderedDict[Hashable, bytes]] = {}
        self._held = Counter[str]()
        self._max_bytes = max_bytes
        self.bytes = 0

    def recalling(self, tenant: str) -> Recall:
        return Recall(self, tenant, self._entries.get(tenant, {}))

    def keep(self, tenant: str, used: list[Entry]) -> None:
        entries, added = self._entries.setdefault(tenant, OrderedDict()), 0
        for key, value in used:
            if key in entries:
                entries.move_to_end(key)
            else:
                entries[key] = value
                added += len(value) + _ENTRY_BYTES
        self._held[tenant] += added
        self.bytes += added
        self._make_room()

    def forget(self, tenant: str, key: Hashable) -> None:
        if (value := self._entries.get(tenant, OrderedDict()).pop(key, None)) is not None:
            self._held[tenant] -= len(value) + _ENTRY_BYTES
            self.bytes -= len(value) + _ENTRY_BYTES

    def _make_room(self) -> None:
        while self.bytes > self._max_bytes:
            [(tenant, _)] = self._held.most_common(1)
            entries = self._entries[tenant]
            while entries and self.bytes > self._max_bytes:
                freed = len(entries.popitem(last=False)[1]) + _ENTRY_BYTES
                self._held[tenant] -= freed
                self.bytes -= freed
            if not entries:
                del self._entries[tenant], self._held[tenant]


def chain_in_pieces(tokens: bytes, block_bytes: int, parent: int, recall: Recall) -> list[int]:
    """The same keys as `chain`, with one hash for each known run of blocks."""
    keys = array("Q")
    step = _RUN_BLOCKS * block_bytes
    whole = len(tokens) - len(tokens) % step
    for start in range(0, whole, step):
        run = tokens[start : start + step]
        key = ("keys", xxh3_128_intdigest(run, parent))
        keys.frombytes(recall.get(key, _packed_chain, run, block_bytes, parent))
        parent = keys[-1]
    return keys.tolist() + chain(tokens[whole:], block_bytes, parent)


def _packed_chain(data: bytes, block_bytes: int, parent: int) -> bytes:
    return array("Q", chain(data, block_bytes, parent)).tobytes()
