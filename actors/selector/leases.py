"""The open bookings, and every count that follows from them."""

import heapq
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from actors.selector.affinity import Binding
from actors.selector.choice import Chooser
from actors.selector.overlap import PrefixesInFlight
from actors.selector.table import Slot, Table
from messages.load import Activity, Ended, Prefill
from messages.routing import Booked, Finished

_NOTICEABLE_SECS = 0.05


class Lease:
    __slots__ = ("booked", "chooser", "session", "slot", "timed")

    def __init__(self, booked: Booked, slot: Slot, chooser: Chooser | None = None) -> None:
        self.booked = booked
        self.slot = slot
        self.chooser = chooser
        self.session: Binding | None = None
        self.timed = True  # False for another replica's that was heard of late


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
            lease.slot.unseen_until = done_at if booked.work else lease.slot.unseen_until
            heapq.heappush(self._unseen, (done_at, booked.attempt))
            if len(self._unseen) > 2 * len(self.by_attempt) + 1024:
                self._unseen = sorted(due for due in self._unseen if due[1] in self.by_attempt)

    def prefilled(self, attempt: int, now: float, timed: bool = True) -> None:
        lease = self.by_attempt.get(attempt)
        if not lease or attempt not in lease.slot.prefilling:
            return
        slot, booked = lease.slot, lease.booked
        if timed and lease.timed and booked.streamed:
            oldest = next(each for each in slot.prefilling.values() if each.streamed)
            hidden = slot.unseen_until > booked.at + _NOTICEABLE_SECS
            slot.unreported.append(Prefill(booked, now, oldest.at < booked.at, hidden))
        self._table.prefilled(slot, booked, now)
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
        self._table.release(lease.slot, lease.booked, finished.at)
        self._tell_tracker(lease, finished)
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

    def activity(self, worker_id: int, ended: Ended | None = None) -> Activity:
        """What the worker's tracker has yet to hear of. Each first token is told once."""
        prefills: list[Prefill] = []
        oldest: list[float] = []
        for slot in self._table.slots.get(worker_id, ()):
            prefills += slot.unreported
            slot.unreported.clear()
            oldest += islice(slot.booked_at.values(), 1)
        return Activity(min(oldest, default=None), prefills, ended)

    def _tell_tracker(self, lease: Lease, finished: Finished) -> None:
        booked, usage, worker = lease.booked, finished.usage, lease.slot.target.worker
        is_whole = usage and lease.timed and finished.outcome == "ok"
        output_tokens = usage.output_tokens if usage and is_whole else None
        reference_secs = lease.slot.reference.released(booked, finished.at, output_tokens)
        ended = Ended(booked, finished.outcome, finished.at, usage, reference_secs)
        worker.tracker.offer(self.activity(worker.id, ended))

    def _count(self, booked: Booked, change: int) -> None:
        self.slots_taken += change * booked.holds_slot
        self.running[booked.model] += change
        if booked.repeats:
            self.repeating[booked.model] += change
        if not self.running[booked.model]:
            del self.running[booked.model], self.repeating[booked.model]
