"""Which target a session or a stored response belongs to."""

from collections import OrderedDict

from xxhash import xxh3_64_intdigest


class Binding:
    __slots__ = ("active", "key", "rank", "used_at", "worker_id")

    def __init__(self, key: int) -> None:
        self.key = key
        self.worker_id = self.rank = self.active = 0
        self.used_at = 0.0


class Bindings:
    """Bounded by dropping the least recently used. Idle time starts with the last release.

    Only a hash of each name is kept, and it is the same on every replica.
    """

    def __init__(self, key_seed: int = 0) -> None:
        self._key_seed = key_seed
        self._bindings: OrderedDict[int, Binding] = OrderedDict()

    def __len__(self) -> int:
        return len(self._bindings)

    def get(self, name: str | None, idle_since: float) -> Binding | None:
        binding = self._bindings.get(self._key(name)) if name else None
        if binding and not binding.active and binding.used_at < idle_since:
            del self._bindings[binding.key]
            return None
        return binding

    def bind(self, name: str, worker_id: int, rank: int, now: float, limit: int) -> Binding:
        return self._set(self._key(name), worker_id, rank, now, limit)

    def merge(self, key: int, worker_id: int, rank: int, at: float, limit: int) -> None:
        """Take another replica's binding, unless ours is newer."""
        if (known := self._bindings.get(key)) is None or known.used_at <= at:
            self._set(key, worker_id, rank, at, limit)

    def used_since(self, since: float) -> list[Binding]:
        return [each for each in self._bindings.values() if each.active or each.used_at >= since]

    def _key(self, name: str) -> int:
        return xxh3_64_intdigest(name.encode("utf-8", "surrogatepass"), self._key_seed)

    def _set(self, key: int, worker_id: int, rank: int, now: float, limit: int) -> Binding:
        binding = self._bindings.setdefault(key, Binding(key))
        self._bindings.move_to_end(key)
        binding.worker_id, binding.rank, binding.used_at = worker_id, rank, now
        while len(self._bindings) > limit:
            self._bindings.popitem(last=False)
        return binding
