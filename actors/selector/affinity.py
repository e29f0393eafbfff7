"""Which target a session or a stored response belongs to."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable

from xxhash import xxh3_64_intdigest


class Binding:
    __slots__ = ("active", "key", "rank", "tenant", "used_at", "worker_id")

    def __init__(self, key: int, tenant: int) -> None:
        self.key = key
        self.tenant = tenant  # 0 if it was made without a client key
        self.worker_id = self.rank = self.active = 0
        self.used_at = -math.inf


class Bindings:
    """When full, a tenant with more than its share loses the one that it used least recently.

    Only a hash of each name is kept, and it is the same on every replica. Idle time starts with
    the last release.
    """

    def __init__(self, key_seed: int = 0) -> None:
        self.on_bind: Callable[[Binding], None] | None = None
        self._key_seed = key_seed
        self._bindings: dict[int, Binding] = {}
        self._by_tenant = defaultdict[int, OrderedDict[int, Binding]](OrderedDict)

    def __len__(self) -> int:
        return len(self._bindings)

    def key(self, name: str) -> int:
        if not name:
            return 0
        return xxh3_64_intdigest(name.encode(), self._key_seed)

    def get(self, name: str, idle_since: float) -> Binding | None:
        binding = self._bindings.get(self.key(name))
        if binding and not binding.active and binding.used_at < idle_since:
            self._drop(binding)
            return None
        return binding

    def bind(
        self, key: int, tenant: int, worker_id: int, rank: int, at: float, limit: int
    ) -> Binding:
        """It stays as it is if it is another tenant's, or has been used since `at`."""
        binding = self._bindings.setdefault(key, Binding(key, tenant))
        if binding.tenant != tenant or binding.used_at > at:
            return binding
        own = self._by_tenant[tenant]
        own[key] = binding
        own.move_to_end(key)
        binding.worker_id, binding.rank, binding.used_at = worker_id, rank, at
        while len(self._bindings) > limit:
            if len(own) * len(self._by_tenant) <= limit:
                own = max(self._by_tenant.values(), key=len)
            self._drop(next(iter(own.values())))
        if self.on_bind:
            self.on_bind(binding)
        return binding

    def used_since(self, since: float) -> list[Binding]:
        return [each for each in self._bindings.values() if each.active or each.used_at >= since]

    def _drop(self, binding: Binding) -> None:
        own = self._by_tenant[binding.tenant]
        del self._bindings[binding.key], own[binding.key]
        if not own:
            del self._by_tenant[binding.tenant]
