"""Remembers what was worked out from each piece of a chat, so that a further turn costs its end.

An entry is found by a hash of what it was made from, so a process that lacks it only works longer.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Self, TypeVar

from msgspec import msgpack

from router.apis.turns import Stretch
from router.process.threads import working_for

T = TypeVar("T")

_MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 500  # its key, its place in the table, and the objects around its data


class Memo:
    """One request's use of its tenant's entries, which are never changed in place.

    Any thread may use it. The cache learns of it all at the end of the `with` block.
    """

    __slots__ = ("_cache", "_known", "_tenant", "_used")

    def __init__(self, cache: "TurnCache", tenant: str, known: Mapping[Hashable, Any]) -> None:
        self._cache, self._tenant, self._known = cache, tenant, known
        self._used: dict[Hashable, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._used:
            self._cache.keep(self._tenant, self._used.copy())  # an abandoned thread may add more

    def get(self, key: Hashable, make: Callable[..., T], *args: Any) -> T:
        value: T | None = self._known.get(key)
        self._used[key] = value = make(*args) if value is None else value
        return value

    def of(self, stretch: Stretch, make: Callable[..., T], *args: Hashable, **means: Any) -> T:
        """`make(stretch, *args, **means)`. The result must not depend on the `means`."""
        if stretch.digest is None:
            return make(stretch, *args, **means)
        key = make, stretch.digest, args
        # Work that began at once, and was begun again in a thread, has used some already.
        value: T | None = self._known.get(key, self._used.get(key))
        self._used[key] = value = make(stretch, *args, **means) if value is None else value
        return value

    def peek(self, key: Hashable) -> Any:
        """It does not count as a use."""
        return self._known.get(key)

    def put(self, key: Hashable, value: object) -> None:
        self._used[key] = value


class TurnCache:
    """Tenants share no entry, so that timing tells one nothing of another's prompts.

    When it is full, the tenant that holds the most loses what it used longest ago.
    """

    def __init__(self, max_bytes: int = _MAX_BYTES) -> None:
        self._entries: dict[str, OrderedDict[Hashable, Any]] = {}
        self._held = Counter[str]()
        self._max_bytes = max_bytes
        self.bytes = 0

    def memo(self) -> Memo:
        """For the tenant of this task's request."""
        tenant = working_for.get()
        return Memo(self, tenant, self._entries.get(tenant, {}))

    def keep(self, tenant: str, used: Mapping[Hashable, Any]) -> None:
        entries, added = self._entries.setdefault(tenant, OrderedDict()), 0
        for key, value in used.items():
            if (former := entries.get(key)) is not value:
                added += _size(value) - _size(former)
                entries[key] = value
            entries.move_to_end(key)
        self._held[tenant] += added
        self.bytes += added
        self._make_room()

    def _make_room(self) -> None:
        while self.bytes > self._max_bytes:
            [(tenant, _)] = self._held.most_common(1)
            entries = self._entries[tenant]
            while entries and self.bytes > self._max_bytes:
                freed = _size(entries.popitem(last=False)[1])
                self._held[tenant] -= freed
                self.bytes -= freed
            if not entries:
                del self._entries[tenant], self._held[tenant]


def _size(value: object) -> int:
    return 0 if value is None else len(msgpack.encode(value)) + _ENTRY_BYTES
