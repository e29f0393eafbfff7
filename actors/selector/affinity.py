"""Which target a session or a stored response belongs to."""

from collections import OrderedDict
from collections.abc import Hashable


class Binding:
    __slots__ = ("active", "rank", "used_at", "worker_id")

    def __init__(self) -> None:
        self.worker_id = self.rank = self.active = 0
        self.used_at = 0.0


class Bindings:
    """Bounded by dropping the least recently used. Idle time starts with the last release."""

    def __init__(self) -> None:
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()

    def __len__(self) -> int:
        return len(self._bindings)

    def get(self, key: Hashable, idle_since: float) -> Binding | None:
        binding = self._bindings.get(key)
        if binding and not binding.active and binding.used_at < idle_since:
            del self._bindings[key]
            return None
        return binding

    def bind(self, key: Hashable, worker_id: int, rank: int, now: float, limit: int) -> Binding:
        binding = self._bindings.setdefault(key, Binding())
        self._bindings.move_to_end(key)
        binding.worker_id, binding.rank, binding.used_at = worker_id, rank, now
        while len(self._bindings) > limit:
            self._bindings.popitem(last=False)
        return binding
