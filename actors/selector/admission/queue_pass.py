"""One look through the main queue. Proposing is dear, so it tries only those that might go."""

from collections import Counter
from heapq import nsmallest

import numpy as np

from actors.selector.admission.holds import SOONEST_SECS, Contenders, Hold
from actors.selector.admission.late_binding import busy_secs, secs_until_any_is_free
from actors.selector.admission.queue import Queue
from actors.selector.pending import PendingRequest
from messages.routing import Column

STUCK_PER_PASS = 32  # of one pool; those further back take turns
_RECHECK_SECS = 0.25
# One that has long preferred to wait for its target thinks again only after a share of its wait.
_LONG_WAIT_SECS, _REST_SHARE = 2.0, 0.25
_LATENESS = 0.02  # of a wait so far; a first token that comes sooner ends it at once


class QueuePass:
    def __init__(self, queue: Queue, contenders: Contenders, now: float) -> None:
        self.due_at = now + _RECHECK_SECS  # of the next one
        self.stuck = Counter[tuple[str, str]]()  # by pool: tried, and held
        self._placement, self._fullness, self._now = contenders.placement, contenders.fullness, now
        # By model: how long until any target is free.
        self._all_busy = {
            m: secs_until_any_is_free(self._placement, m, now) for m, _ in queue.pools
        }
        self._has_keys = self._placement.table.shares.is_on
        self._further_back = self._longest_overlooked(queue)
        self._stalest = max((each.considered_at for each in self._further_back), default=now)
        self.ahead: dict[str, Column] = {}  # by model: prefill time of those held
        self._blocked: set[object] = set()  # kinds of request that found no room

    def look_again_by(self, at: float) -> None:
        self.due_at = min(self.due_at, at)

    def is_worth_trying(self, entry: PendingRequest) -> bool:
        """False if it would surely be held again."""
        now = self._now
        if entry.awaits and now < entry.look_at and self._fullness.claim(entry, now):
            self.look_again_by(entry.look_at)
            return False
        if (secs := self._secs_unchanged(entry)) > 0:
            self._count_ahead(entry)
            self.look_again_by(now + max(secs, SOONEST_SECS, _LATENESS * (now - entry.arrived)))
            return False
        if self.stuck[entry.pool] >= STUCK_PER_PASS and entry not in self._further_back:
            if self._further_back:
                self._count_ahead(entry)
            return False
        entry.considered_at, entry.intended, entry.awaits = now, None, ()
        if not self._blocked or self._kind(entry) not in self._blocked:
            return True
        return now >= entry.cache_deadline and entry.held_for != "overload" and not self._has_keys

    def held(self, entry: PendingRequest, hold: Hold) -> None:
        self.stuck[entry.pool] += hold.cold_queue is None
        self.look_again_by(hold.until)
        if hold.reason == "late_binding":
            self._count_ahead(entry)
        if hold.is_for_all:
            self._blocked.add(self._kind(entry))

    def end(self) -> None:
        now = self._now
        is_behind = self._stalest < now - _RECHECK_SECS
        if is_behind and any(each.considered_at == now for each in self._further_back):
            self.look_again_by(now)  # go on through the back of the queue

    def _kind(self, entry: PendingRequest) -> object:
        """With one key, what holds a long prompt need not hold a short one."""
        is_free = not (entry.long_prompt or self._has_keys)
        return self._placement.kind(entry.route, self._now), is_free

    def _secs_unchanged(self, entry: PendingRequest) -> float:
        """How long a request that binds late would surely be held again, if it were asked."""
        if not entry.intended:
            return 0.0
        if secs := self._all_busy.get(entry.route.request.model):
            return secs
        now = self._now
        if now < entry.considered_at + _REST_SHARE * (now - entry.arrived - _LONG_WAIT_SECS):
            return busy_secs(self._placement.table, entry.intended[0], now) - SOONEST_SECS
        if entry.seen_changes != self._placement.bookings.changes:
            return 0.0
        return min(entry.look_at, entry.considered_at + _RECHECK_SECS) - now

    def _longest_overlooked(self, queue: Queue) -> set[PendingRequest]:
        """Those behind many that are stuck take turns, while a free target might suit one."""
        pools = {
            pool
            for pool, waiting in queue.pools.items()
            if waiting > STUCK_PER_PASS and not self._all_busy[pool[0]]
        }
        waiting = (each for each in reversed(queue.by_attempt.values()) if each.pool in pools)
        return set(
            nsmallest(STUCK_PER_PASS, waiting, key=lambda e: e.considered_at) if pools else ()
        )

    def _count_ahead(self, entry: PendingRequest) -> None:
        """Those behind it count on its prefill, at the target that it means to go to."""
        name = entry.route.request.model
        model = self._placement.table.models.get(name)
        if (
            model
            and entry.intended
            and (position := model.positions.get(entry.intended[0])) is not None
        ):
            if name not in self.ahead:
                self.ahead[name] = np.zeros(len(model.targets))
            self.ahead[name][position] += entry.intended[1]
