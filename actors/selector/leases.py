"""The open bookings, and every count that follows from them."""

import heapq
from collections import Counter
from collections.abc import Iterator

from actors.selector.affinity import Binding
from actors.selector.choice import Chooser
from actors.selector.overlap import PrefixesInFlight
from actors.selector.table import Slot, Table
from messages.load import Booked, Ledger
from messages.routing import Finished


class Lease:
    __slots__ = ("booked", "chooser", "session", "slot")

    def __init__(self, booked: Booked, slot: Slot, chooser: Chooser | None = None) -> None:
        self.booked = booked
        self.slot = slot
        self.chooser = chooser
        self.session: Binding | None = None


class Leases:
    def __init__(self, table: Table) -> None:
        self.by_attempt: dict[int, Lease] = {}
        self.in_flight = PrefixesInFlight()
        self.slots_taken = 0  # towards max_concurrent_requests
        self.running: Counter[str] = Counter()  # by model
        self.repeating: Counter[str] = Counter()
        self._table = table
        self._sequence = 0
        self._unseen: list[tuple[float, int]] = []  # heap: when unstreamed prefills should end

    def open(self, lease: Lease, prefilling: bool, now: float) -> None:
        booked = lease.booked
        self._sequence += 1
        self.by_attempt[booked.attempt] = lease
        self._table.book(lease.slot, booked, prefilling, self._sequence)
        self._count(booked, 1)
        if prefilling and not booked.streamed:
            done_at = now + self._table.backlog(lease.slot, now)
            heapq.heappush(self._unseen, (done_at, booked.attempt))
            if len(self._unseen) > 2 * len(self.by_attempt) + 1024:
                self._unseen = sorted(due for due in self._unseen if due[1] in self.by_attempt)

    def prefilled(self, attempt: int, now: float) -> None:
        lease = self.by_attempt.get(attempt)
        if lease and attempt in lease.slot.prefilling:
            self._table.prefilled(lease.slot, lease.booked, now)
            self.in_flight.prefilled(attempt, now)

    def close(self, finished: Finished) -> Lease | None:
        attempt = finished.attempt
        lease = self.by_attempt.pop(attempt, None)
        if lease is None:
            return None
        unprefilled = attempt in lease.slot.prefilling
        if finished.outcome == "ok":
            if unprefilled:
                self.in_flight.prefilled(attempt, finished.at)
        elif unprefilled or finished.outcome != "cancelled":
            self.in_flight.drop(attempt)
        usage = finished.usage if finished.outcome == "ok" else None
        output_tokens = usage.output_tokens if usage else None
        self._table.release(lease.slot, lease.booked, finished.at, output_tokens)
        self._table.end_trial(lease.slot, finished)
        self._count(lease.booked, -1)
        if lease.session:
            lease.session.active -= 1
            lease.session.used_at = finished.at
        if lease.chooser:
            lease.chooser.released(attempt)
        return lease

    def advance(self, now: float) -> None:
        """Presume the first tokens that nobody will report."""
        while self._unseen and self._unseen[0][0] <= now:
            done_at, attempt = heapq.heappop(self._unseen)
            self.prefilled(attempt, done_at)
        self.in_flight.expire(now)

    def since(self, at: float) -> Iterator[Lease]:
        """Newest first."""
        for lease in reversed(self.by_attempt.values()):
            if lease.booked.at >= at:
                yield lease
            elif not lease.booked.remote:  # another replica's is heard of late, so out of order
                return

    def ledger(self, worker_id: int) -> Ledger:
        slots = self._table.slots.get(worker_id, [])
        bookings = tuple(lease.booked for lease in self.by_attempt.values() if lease.slot in slots)
        prefilling = frozenset(attempt for slot in slots for attempt in slot.prefilling)
        return Ledger(worker_id, bookings, prefilling, slots[0].load if slots else None)

    def _count(self, booked: Booked, change: int) -> None:
        self.slots_taken += change * booked.holds_slot
        self.running[booked.model] += change
        if booked.repeats:
            self.repeating[booked.model] += change
        if not self.running[booked.model]:
            del self.running[booked.model], self.repeating[booked.model]
