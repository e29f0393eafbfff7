"""The bindings, and those who keep copies: the ledger, and the other daemons of an upgrade.

It outlives a crash of the selector, since nobody could tell that again who owns a response.
So do the last selector's table, for the next to salvage, and what the historian has yet to hear.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count

from actors.selector.affinity import Binding, Bindings
from actors.selector.loads.table import Table
from messages.address import Address
from messages.cluster import BindingKind, Bound
from messages.fleet import Fleet
from messages.history import RoutingEvent
from messages.upgrade import ShareBindings, SharedBindings

_AT_ONCE = 2000
_EVENTS_KEPT = 32768  # three a request
_ABSENT_KEPT = 16384  # workers

_Keeper = Address[SharedBindings]


class Succession:
    def __init__(self, key_seed: int = 0) -> None:
        self.due_at = math.inf
        self.table: Table | None = None
        self.history = deque[RoutingEvent](maxlen=_EVENTS_KEPT)
        self.bindings: dict[BindingKind, Bindings] = {
            "response": Bindings(key_seed),
            "session": Bindings(key_seed),
        }
        self._wanted: dict[_Keeper, tuple[BindingKind, ...]] = {}
        self._unsent: dict[_Keeper, deque[tuple[BindingKind, Binding]]] = {}
        self._source: _Keeper | None = None  # of the bindings that are being taken
        self._ids: dict[str, int] = {}  # by URL, also of workers that are absent
        self._urls: dict[int, str] = {}
        self._ids_of_unknown = count(-1, -1)

    def follow(self, fleet: Fleet) -> None:
        """A worker that returns has a new id, and may still hold its responses."""
        present = {url: identity.id for url, identity in fleet.awaited.items()}
        present |= {worker.url: worker.id for worker in fleet.workers.values()}
        moved = {old: id for url, id in present.items() if (old := self._ids.pop(url, id)) != id}
        for bindings in self.bindings.values() if moved else ():
            for each in bindings.used_since(-math.inf):
                each.worker_id = moved.get(each.worker_id, each.worker_id)
        self._ids = dict(list(self._ids.items())[-_ABSENT_KEPT:]) | present
        self._urls = {id: url for url, id in self._ids.items()}

    def release_all(self, now: float) -> None:
        """After a crash, no booking will release the session that it held."""
        for each in self.bindings["session"].used_since(math.inf):
            each.active, each.used_at = 0, now

    def share(self, order: ShareBindings) -> None:
        if order.kinds:
            self.due_at, self._wanted[order.to] = -math.inf, order.kinds
            self._unsent[order.to] = deque(
                (kind, each)
                for kind in order.kinds
                for each in self.bindings[kind].used_since(-math.inf)
            )
        else:
            self._wanted.pop(order.to, None)
            self._unsent.pop(order.to, None)
        for kind, bindings in self.bindings.items():
            is_wanted = any(kind in kinds for kinds in self._wanted.values())
            bindings.on_bind = partial(self._note, kind) if is_wanted else None

    def send(self, now: float) -> None:
        for to, unsent in list(self._unsent.items()):
            some = [unsent.popleft() for _ in range(min(len(unsent), _AT_ONCE))]
            to.deliver(SharedBindings(self._described(some, now), complete=not unsent))
            if not unsent:
                del self._unsent[to]
        self.due_at = now if self._unsent else math.inf

    def sessions(self, clock: Callable[[], float]) -> Iterator[list[Bound]]:
        """All of them once, a few at a time. They change too often to write down each change."""
        every = self.bindings["session"].used_since(-math.inf)
        for start in range(0, len(every), _AT_ONCE):
            some = every[start : start + _AT_ONCE]
            yield self._described((("session", each) for each in some), clock())

    def take(self, bound: list[Bound], source: _Keeper | None, now: float, limit: int) -> None:
        self._source = source
        try:
            for each in bound:
                if each.url not in self._ids:  # a source may yet list it
                    self._ids[each.url] = unknown = next(self._ids_of_unknown)
                    self._urls[unknown] = each.url
                bindings, worker_id = self.bindings[each.kind], self._ids[each.url]
                bindings.bind(each.key, each.tenant, worker_id, each.rank, now - each.at, limit)
        finally:
            self._source = None

    def _described(self, some: Iterable[tuple[BindingKind, Binding]], now: float) -> list[Bound]:
        bound = []
        for kind, each in some:
            if url := self._urls.get(each.worker_id):
                idle_secs = 0.0 if each.active else max(now - each.used_at, 0.0)
                bound.append(Bound(kind, each.key, idle_secs, url, each.rank, each.tenant))
        return bound

    def _note(self, kind: BindingKind, binding: Binding) -> None:
        for to, kinds in self._wanted.items():
            if kind in kinds and to is not self._source:
                self._unsent.setdefault(to, deque()).append((kind, binding))
                self.due_at = -math.inf
