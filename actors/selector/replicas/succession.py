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
        # Two, when a daemon is upgraded while its predecessor is still finishing its requests.
        self._unsent: dict[Address[SharedBindings], deque[tuple[BindingKind, Binding]]] = {}
        self._taking = False

    def share(self, to: Address[SharedBindings], wanted: bool) -> None:
        if wanted:
            self.due_at = -math.inf
            self._unsent[to] = deque(
                (kind, each)
                for kind, bindings in self._bindings.items()
                for each in bindings.used_since(-math.inf)
            )
        else:
            self._unsent.pop(to, None)
        for kind, bindings in self._bindings.items():
            bindings.on_bind = partial(self._note, kind) if self._unsent else None

    def send(self, fleet: Fleet, now: float) -> None:
        awaited = {identity.id: url for url, identity in fleet.awaited.items()}
        for to, unsent in self._unsent.items():
            bound = []
            for _ in range(min(len(unsent), _AT_ONCE)):
                kind, each = unsent.popleft()
                worker = fleet.workers.get(each.worker_id)
                if url := worker.url if worker else awaited.get(each.worker_id):
                    idle_secs = 0.0 if each.active else max(now - each.used_at, 0.0)
                    bound.append(Bound(kind, each.key, idle_secs, url, each.rank, each.tenant))
            to.deliver(SharedBindings(bound, complete=not unsent))
        self.due_at = now if any(self._unsent.values()) else math.inf

    def take(self, shared: SharedBindings, fleet: Fleet, now: float, limit: int) -> None:
        # They may arrive before a source has listed their workers again.
        ids = {url: identity.id for url, identity in fleet.awaited.items()}
        ids |= {worker.url: worker.id for worker in fleet.workers.values()}
        self._taking = True  # or each would be sent back
        for each in shared.bound:
            if worker_id := ids.get(each.url):
                bindings = self._bindings[each.kind]
                bindings.bind(each.key, each.tenant, worker_id, each.rank, now - each.at, limit)
        self._taking = False

    def _note(self, kind: BindingKind, binding: Binding) -> None:
        if not self._taking:
            for unsent in self._unsent.values():
                unsent.append((kind, binding))
            self.due_at = -math.inf
