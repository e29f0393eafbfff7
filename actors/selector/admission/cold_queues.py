"""The cold prompts that are held for the caches' sake. They wait apart from the main queue."""

import math
from collections import Counter
from functools import partial
from heapq import nsmallest

from actors.selector.loads.table import Table
from actors.selector.pending import ColdQueueName, PendingRequest
from actors.selector.pressure.budget import OVERDUE_SECS
from actors.selector.pressure.rooms import room_of
from messages.config import Config

_SHARE_OF_BODY_BUDGET = 0.25
_LARGE_TOKENS = 65_536  # any larger would wait longer for nobody's gain, and might starve
_REORDER_SECS = 1.0
_HEADS_REST_SECS = 0.4  # weighing what a prompt would evict is dear, and that changes slowly


def waited_as_if_large(entry: PendingRequest, now: float) -> float:
    """Its wait, scaled up if it is small: a smaller prompt's turn comes sooner."""
    waited = now - entry.counts_as_arrived
    tokens = entry.long_prompt.tokens if entry.long_prompt else _LARGE_TOKENS
    return waited * _LARGE_TOKENS / min(tokens, _LARGE_TOKENS)


class ColdQueues:
    """One key's requests with the same candidates share a queue, whose head speaks for them."""

    def __init__(self, table: Table) -> None:
        self.by_attempt: dict[int, PendingRequest] = {}
        self.body_bytes = 0
        self._table = table
        self._queues: dict[ColdQueueName | None, set[PendingRequest]] = {}
        self._heads: list[PendingRequest] = []
        self._ordered_at = -math.inf

    def __len__(self) -> int:
        return len(self.by_attempt)

    def add(self, entry: PendingRequest, name: ColdQueueName, now: float) -> None:
        if entry.route.attempt in self.by_attempt and entry.cold_queue == name:
            return
        self.remove(entry.route.attempt)
        self.by_attempt[entry.route.attempt], entry.cold_queue = entry, name
        self.body_bytes += entry.route.request.body_bytes
        self._queues.setdefault(name, set()).add(entry)
        head = next((each for each in self._heads if each.cold_queue == name), None)
        if not head or self._place(now, entry) < self._place(now, head):
            self._ordered_at = -math.inf

    def remove(self, attempt: int) -> PendingRequest | None:
        if entry := self.by_attempt.pop(attempt, None):
            self.body_bytes -= entry.route.request.body_bytes
            self._queues[entry.cold_queue].remove(entry)
            if not self._queues[entry.cold_queue]:
                del self._queues[entry.cold_queue]
            if entry in self._heads:
                self._heads, self._ordered_at = [], -math.inf
        return entry

    def ahead_of(self, entry: PendingRequest, now: float) -> list[PendingRequest]:
        """The heads of its model's queues that come before it."""
        heads, model = self._heads_at(now), entry.route.request.model
        rivals = [each for each in heads if each.route.request.model == model and each is not entry]
        if entry in heads:  # until the next ordering, or each of two could wait for the other
            return [each for each in rivals if heads.index(each) < heads.index(entry)]
        place = self._place(now, entry) if rivals else ()
        return [each for each in rivals if self._place(now, each) < place]

    def has_overdue(self, model: str, now: float) -> bool:
        heads = (each for each in self._heads_at(now) if each.route.request.model == model)
        return any(now > each.waiting_since + OVERDUE_SECS for each in heads)

    def due(self, now: float, most: int) -> list[PendingRequest]:
        """The heads, and those that have asked for another look by now."""
        heads = {
            each
            for each in self._heads_at(now)
            if each.held_for != "cache_pressure" or now >= each.considered_at + _HEADS_REST_SECS
        }
        due = (each for each in self.by_attempt.values() if each.look_at <= now or each in heads)
        chosen = nsmallest(most, due, key=lambda entry: entry.look_at)
        return sorted(chosen, key=partial(self._place, now))

    def in_excess(self, config: Config) -> PendingRequest | None:
        """One that must leave, so that holding takes no room that others need."""
        lacks_bytes = self.body_bytes > _SHARE_OF_BODY_BUDGET * config.max_total_payload_size
        if not lacks_bytes and len(self) <= config.queue_size:
            return None

        def size(entry: PendingRequest) -> int:
            return entry.route.request.body_bytes if lacks_bytes else 1

        taken = Counter[int]()
        for entry in self.by_attempt.values():
            taken[entry.tenant] += size(entry)
        held = self.by_attempt.values()
        return max(
            reversed(held), key=lambda e: (taken[e.tenant], e.is_new, size(e), e.counts_as_arrived)
        )

    def _heads_at(self, now: float) -> list[PendingRequest]:
        if now >= self._ordered_at + _REORDER_SECS:
            place, self._ordered_at = partial(self._place, now), now
            self._heads = sorted(
                (min(each, key=place) for each in self._queues.values()), key=place
            )
        return self._heads

    def _place(self, now: float, entry: PendingRequest) -> tuple[float, ...]:
        """By priority; then the key with the least room for its weight; moved ones; waits."""
        request, table, room = entry.route.request, self._table, 0.0
        if table.shares.is_on and (model := table.models.get(request.model)):
            room = room_of(entry.tenant, model, table.contexts[request.model], now)
            room /= table.shares.key(entry.tenant).weight
        overdue_secs = max(0.0, now - entry.waiting_since - OVERDUE_SECS)
        waits = -overdue_secs, -waited_as_if_large(entry, now)
        return -request.strict_priority, room, entry.is_new, *waits, entry.route.attempt
