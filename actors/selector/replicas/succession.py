"""During an upgrade, the old daemon and the new one tell each other of their bindings."""

import math
from collections import deque
from collections.abc import Mapping
from functools import partial

from actors.selector.placement.affinity import Binding, Bindings
from messages.address import Address
from messages.cluster import BindingKind, Bound
from messages.fleet import Fleet
from messages.upgrade import SharedBindings

_AT_ONCE = 2000


class Succession:
    def __init__(self, bindings: Mapping[BindingKind, Bindings]) -> None:
        self.due_at = math.inf
        self._bindings = bindings
        self._to: Address[SharedBindings] | None = None
        self._unsent: deque[tuple[BindingKind, Binding]] = deque()
        self._taking = False

    def share(self, to: Address[SharedBindings] | None) -> None:
        self._to, self.due_at = to, -math.inf if to else math.inf
        self._unsent.clear()
        for kind, bindings in self._bindings.items():
            bindings.on_bind = partial(self._note, kind) if to else None
            if to:
                self._unsent += ((kind, each) for each in bindings.used_since(-math.inf))

    def send(self, fleet: Fleet, now: float) -> None:
        bound = []
        for _ in range(min(len(self._unsent), _AT_ONCE)):
            kind, each = self._unsent.popleft()
            if worker := fleet.workers.get(each.worker_id):
                idle_secs = 0.0 if each.active else max(now - each.used_at, 0.0)
                bound.append(Bound(kind, each.key, idle_secs, worker.url, each.rank, each.tenant))
        if self._to:
            self._to.deliver(SharedBindings(bound, complete=not self._unsent))
        self.due_at = now if self._unsent else math.inf

    def take(self, shared: SharedBindings, fleet: Fleet, now: float, limit: int) -> None:
        ids = {worker.url: worker.id for worker in fleet.workers.values()}
        self._taking = True  # or each would be sent back
        for each in shared.bound:
            if worker_id := ids.get(each.url):
                bindings = self._bindings[each.kind]
                bindings.bind(each.key, each.tenant, worker_id, each.rank, now - each.at, limit)
        self._taking = False

    def _note(self, kind: BindingKind, binding: Binding) -> None:
        if not self._taking:
            self._unsent.append((kind, binding))
            self.due_at = -math.inf
