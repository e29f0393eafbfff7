"""The cold prompts that are held for the caches' sake. They wait apart from the main queue."""

from collections import Counter
from collections.abc import Hashable
from heapq import nsmallest

from sortedcontainers import SortedKeyList

from actors.selector.pending import PendingRequest
from messages.config import Config

_SHARE_OF_BODY_BUDGET = 0.25


class ColdQueues:
    """Requests with the same candidates share a queue: by priority, and then by arrival."""

    def __init__(self) -> None:
        self.by_attempt: dict[int, PendingRequest] = {}
        self.body_bytes = 0
        self._queues: dict[Hashable, SortedKeyList[PendingRequest, tuple[float, ...]]] = {}

    def __len__(self) -> int:
        return len(self.by_attempt)

    def in_excess(self, config: Config) -> PendingRequest | None:
        """One that must go, so that holding takes no room that others need."""
        held = self.by_attempt.values()
        if self.body_bytes > _SHARE_OF_BODY_BUDGET * config.max_total_payload_size:
            return max(held, key=lambda e: (e.route.request.body_bytes, -e.route.attempt))
        if len(self) > config.queue_size:
            [(tenant, _)] = Counter(e.route.request.tenant for e in held).most_common(1)
            return min((e for e in held if e.route.request.tenant == tenant), key=_place)
        return None

    def has_earlier(self, entry: PendingRequest, queue: Hashable) -> bool:
        return queue in self._queues and _place(self._queues[queue][0]) < _place(entry)

    def add(self, entry: PendingRequest) -> None:
        self.by_attempt[entry.route.attempt] = entry
        self.body_bytes += entry.route.request.body_bytes
        self._queues.setdefault(entry.cold_queue, SortedKeyList(key=_place)).add(entry)

    def remove(self, attempt: int) -> PendingRequest | None:
        if entry := self.by_attempt.pop(attempt, None):
            self.body_bytes -= entry.route.request.body_bytes
            self._queues[entry.cold_queue].remove(entry)
            if not self._queues[entry.cold_queue]:
                del self._queues[entry.cold_queue]
        return entry

    def due(self, now: float, most: int) -> list[PendingRequest]:
        """The first of each queue, and those that have asked for another look by now."""
        first = {queue[0] for queue in self._queues.values()}
        due = (e for e in self.by_attempt.values() if e.look_at <= now or e in first)
        return sorted(nsmallest(most, due, key=lambda entry: entry.look_at), key=_place)


def _place(entry: PendingRequest) -> tuple[float, ...]:
    return -entry.route.request.strict_priority, entry.counts_as_arrived, entry.route.attempt
