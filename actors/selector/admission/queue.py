"""The main queue, for all that wait for a worker. It orders requests and decides nothing."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import TypeVar

from sortedcontainers import SortedKeyList

from actors.selector.loads.shares import Shares
from actors.selector.pending import PendingRequest
from actors.selector.policy import prefill_secs
from messages.config import Config, QueueClass

_AGEING = 0.1  # seconds of size forgiven for each second of waiting
_STARVING_TURN = 4  # one request in so many may be the oldest, whatever its priority
_PLAIN = QueueClass()

K = TypeVar("K")


class _Class:
    def __init__(self, quantum: int) -> None:
        self.quantum = quantum
        self.deficit = 0
        self.waiting: SortedKeyList[PendingRequest, tuple[float, ...]] = SortedKeyList(
            key=lambda entry: entry.order
        )


class Queue:
    def __init__(self, shares: Shares) -> None:
        self.by_attempt: dict[int, PendingRequest] = {}  # oldest first
        self.pools: Counter[tuple[str, str]] = Counter()
        self._classes: dict[str, _Class] = {}  # only those with requests; the first has the turn
        self._shares = shares
        self._served = 0  # since the last starving one

    def __len__(self) -> int:
        return len(self.by_attempt)

    def has_room(self, entry: PendingRequest, config: Config) -> bool:
        return len(self) < config.queue_size and self._class_has_room(entry, config)

    def displaced_by(self, entry: PendingRequest, config: Config) -> PendingRequest:
        """Which leaves a full queue: the newest of the key with the most, or else the newcomer.

        A moved request stays, or takes the place of a new one of its own key.
        """
        waiting = self._shares.waiting
        [(waiter, most)] = waiting.most_common(1)
        if waiter[1] == entry.tenant or most <= waiting[entry.waiter] + 1:
            if entry.is_new:
                return entry
            waiter = entry.waiter
        any_class = self._class_has_room(entry, config)
        theirs = (e for e in reversed(self.by_attempt.values()) if e.waiter == waiter and e.is_new)
        return next((e for e in theirs if any_class or e.class_name == entry.class_name), entry)

    def push(self, entry: PendingRequest, config: Config) -> None:
        request, cached_tokens = entry.route.request, entry.best_overlap
        settings = config.queue_classes.get(entry.class_name, _PLAIN)
        turn = entry.counts_as_arrived
        entry.prefill_secs = prefill_secs(request.prompt.tokens, cached_tokens)
        if (settings.queue_policy or config.queue_policy) == "shortest_first":
            turn += entry.prefill_secs / _AGEING
        deadline = entry.deadline if entry.urgent else math.inf
        entry.order = (-request.strict_priority, entry.is_new, deadline, turn, entry.route.attempt)
        entry.work = max(1, int(request.prompt.tokens - cached_tokens))
        self._classes.setdefault(entry.class_name, _Class(settings.quantum)).waiting.add(entry)
        self.by_attempt[entry.route.attempt] = entry
        self.pools[entry.pool] += 1
        self._shares.waiting[entry.waiter] += 1
        _note_awaited(entry, True)

    def remove(self, attempt: int) -> PendingRequest | None:
        if entry := self.by_attempt.pop(attempt, None):
            waiting = self._classes[entry.class_name].waiting
            waiting.remove(entry)
            if not waiting:
                del self._classes[entry.class_name]
            _count_down(self.pools, entry.pool)
            _count_down(self._shares.waiting, entry.waiter)
            _note_awaited(entry, False)
        return entry

    def in_order(self, starving_before: float) -> Iterator[PendingRequest]:
        """Offer each request once. The caller `remove`s those that it serves, as they come.

        Classes share by deficit round robin: one pays, and the others earn, only for what is
        served. Those that arrived before `starving_before` get a turn of their own now and then.
        """
        old = takewhile(lambda entry: entry.arrived < starving_before, self.by_attempt.values())
        starving = [entry for entry in old if not entry.found_workers_full][::-1]
        heads = {name: self._keys_in_turn(own.waiting)[::-1] for name, own in self._classes.items()}
        offered: set[PendingRequest] = set()
        while contenders := {n: own for n, own in self._classes.items() if heads[n]}:
            if rescuing := bool(starving) and self._served >= _STARVING_TURN - 1:
                entry, earned = starving.pop(), 0
            else:
                rounds = {
                    name: max(0, math.ceil((heads[name][-1].work - own.deficit) / own.quantum))
                    for name, own in contenders.items()
                }
                name = min(rounds, key=rounds.__getitem__)
                entry, earned = heads[name].pop(), rounds[name]
            if entry in offered:
                continue
            offered.add(entry)
            yield entry
            if entry.route.attempt not in self.by_attempt:
                self._served = 0 if rescuing else self._served + 1
                for own in contenders.values():
                    own.deficit += earned * own.quantum
                contenders[entry.class_name].deficit -= entry.work

    def _keys_in_turn(self, waiting: Iterable[PendingRequest]) -> list[PendingRequest]:
        """Within a priority, each key's come as its share of the fleet's time allows."""
        if len(self._shares.waiting) < 2 or not self._shares.is_on:
            return list(waiting)
        standings = {waiter: self._shares.standing(*waiter) for waiter in self._shares.waiting}
        starts: dict[PendingRequest, tuple[float, float]] = {}
        for entry in waiting:
            standing = standings[entry.waiter]
            starts[entry] = entry.order[0], standing.lead
            standings[entry.waiter] = standing.after(entry.prefill_secs)
        return sorted(starts, key=starts.__getitem__)

    def _class_has_room(self, entry: PendingRequest, config: Config) -> bool:
        own = self._classes.get(entry.class_name)
        limit = config.queue_classes.get(entry.class_name, _PLAIN).queue_size or math.inf
        return own is None or len(own.waiting) < limit


def _count_down(counts: Counter[K], key: K) -> None:
    counts[key] -= 1
    if not counts[key]:
        del counts[key]


def _note_awaited(entry: PendingRequest, is_awaited: bool) -> None:
    """However long it waits here, its context must not be taken for abandoned."""
    if entry.long_prompt and entry.long_prompt.previous:
        entry.long_prompt.previous.is_awaited = is_awaited
