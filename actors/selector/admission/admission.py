"""Decides when each request is placed: at once, after a wait in the queue, or never."""

import math
from collections import Counter, deque
from collections.abc import Callable

from msgspec.structs import replace

from actors.runtime.replies import answer
from actors.selector.admission.holds import (
    REASONS,
    Contenders,
    Hold,
    Reason,
    cache_pressure,
    late_binding,
)
from actors.selector.admission.intake import Intake
from actors.selector.admission.queue import Queue
from actors.selector.admission.queue_pass import STUCK_PER_PASS, QueuePass
from actors.selector.catalogue import policy_name
from actors.selector.pending import ColdQueueName, PendingRequest
from actors.selector.placement import explain
from actors.selector.placement.choice import Proposal
from actors.selector.placement.commit import commit
from actors.selector.placement.placement import OVERLOADED, Placement
from messages.cluster import Place
from messages.config import Config
from messages.history import RoutingEvent
from messages.requests import WHILE_FLOWING
from messages.routing import Column, Refusal, Route

_REFRESHES_PER_PASS = 32
# These keep a long queue from taking the whole core.
_PAUSE_PER_PROPOSAL_SECS, _PAUSE_PER_ENTRY_SECS = 2.5e-4, 3e-5
_STALE_OVERLAP_SECS = 1.0

_AT_CAPACITY = Refusal("workers_overloaded", "The router is at max_concurrent_requests.")
_SHUTTING_DOWN = Refusal("shutting_down", "The router is shutting down.")
_NO_TURN = Refusal("queue_full", "The workers are full, and so is the queue for them.")
_NO_ROOM = Refusal("queue_full", "The caches are full, and so is the queue for them.")
_FOR_WANT_OF_ROOM = ("workers_overloaded", "queue_full", "queue_timeout")
FAILED = Refusal("router_unavailable", "Routing this request failed; the router's log says why.")


class Admission:
    def __init__(
        self,
        placement: Placement,
        decisions: deque[RoutingEvent],
        turned_away: Callable[[PendingRequest], None],
    ) -> None:
        self._turned_away = turned_away  # told of each refusal for want of room on the workers
        self.queue = Queue(placement.table.shares)
        self._contenders = Contenders(placement)
        self.cold_queues = self._contenders.cold
        self.cache_holds = Counter[str]()  # by how they ended
        self.due_at = math.inf  # when `serve_queue` next has something to do
        self._placement = placement
        self.decisions = decisions  # until the historian asks
        self.intake = Intake(placement)
        self._rested_at = -math.inf
        self.closed = False

    def configure(self, config: Config) -> None:
        self._placement.configure(config)
        self.intake = Intake(self._placement)

    def arrive(self, route: Route, now: float) -> None:
        if route.refreshes:
            for line in (self.queue, self.cold_queues):
                if waiting := line.by_attempt.get(route.attempt):
                    waiting.route = route
            return
        config = self._placement.config
        entry = PendingRequest(route, now, config)
        if refusal := self.intake.prepare(entry, now):
            self._refuse(entry, refusal, now)
            return
        if now >= self.due_at and not self.queue.has_room(entry, config):
            self.serve_queue(now)  # room may have come since the last pass
        if self.closed or not (route.leg.books and config.queue_size):
            self._answer_at_once(entry, self._propose(entry, now), now)
        elif self.queue.by_attempt and not self.queue.has_room(entry, config):
            self._turn_away(displaced := self.queue.displaced_by(entry, config), now)
            if displaced is not entry:
                self._enqueue(entry, now)
        elif self._is_behind_others(entry) or self._place_or_hold(entry, now):
            self._enqueue(entry, now)
        self._contenders.fullness.claimed.clear()

    def _is_behind_others(self, entry: PendingRequest) -> bool:
        if not self.queue.by_attempt:
            return False
        placement = self._placement
        if not (entry.route.request.generates or placement.table.shares.is_on):
            return False
        return entry.pool in self.queue.pools or bool(placement.config.max_concurrent_requests)

    def _enqueue(self, entry: PendingRequest, now: float) -> None:
        if not entry.was_held and entry.wait_until(entry.deadline, now):
            self.queue.push(entry, self._placement.config)
        self._refuse_excess(now)
        self.recheck_soon(now)

    def _turn_away(self, entry: PendingRequest, now: float) -> None:
        """The queue has no place for it. That must not get it past those who wait."""
        hold, proposal = self._judge(entry, self._propose(entry, now), now, skipped=late_binding)
        shares, model = self._placement.table.shares, entry.route.request.model
        if hold and hold.cold_queue:
            self._hold(entry, hold, now)
            self._refuse_excess(now)
        elif (
            hold and hold.reason == "workers_full" and shares.has_company(model, entry.tenant, now)
        ):
            self._refuse(entry, _NO_TURN, now)
        else:
            self._answer_at_once(entry, proposal, now)

    def waiting(self) -> list[PendingRequest]:
        return [*self.queue.by_attempt.values(), *self.cold_queues.by_attempt.values()]

    def abandon(self, attempt: int, now: float) -> PendingRequest | None:
        """Its caller has left."""
        if entry := self._drop(attempt, "client_left"):
            self.decisions.append(explain.refused(entry, "client_left", now))
        return entry

    def _drop(self, attempt: int, why: str) -> PendingRequest | None:
        entry = self.queue.remove(attempt) or self.cold_queues.remove(attempt)
        if entry and entry.was_held:
            self.cache_holds[why] += 1
        return entry

    def recheck_soon(self, now: float) -> None:
        """Something happened that may let a waiting request go."""
        if self.queue.by_attempt or self.cold_queues.by_attempt:
            self.due_at = min(self.due_at, max(now, self._rested_at))

    def serve_queue(self, now: float) -> None:
        """Look at the waiting requests in order, and send on those that can go."""
        this, proposals = QueuePass(self.queue, self._contenders, now), 0
        for entry in self.cold_queues.due(now, STUCK_PER_PASS) if self.cold_queues else ():
            self._refresh_overlaps(entry, now)
            hold, entry.considered_at = self._place_or_hold(entry, now), now
            proposals += 1
            this.look_again_by(hold.until if hold else now)  # the next in line may go too
        self._serve_main_queue(this, now)
        this.end()
        self._contenders.fullness.claimed.clear()
        self._refuse_excess(now)
        proposals += this.stuck.total()
        pause = proposals * _PAUSE_PER_PROPOSAL_SECS + len(self.queue) * _PAUSE_PER_ENTRY_SECS
        self._rested_at = now + pause
        is_empty = not (self.queue or self.cold_queues)
        self.due_at = math.inf if is_empty else max(this.due_at, self._rested_at)

    def _serve_main_queue(self, this: QueuePass, now: float) -> None:
        refreshes = 0
        for entry in self.queue.in_order(now - self._placement.config.queue_timeout_secs / 2):
            if refreshes < _REFRESHES_PER_PASS:
                refreshes += self._refresh_overlaps(entry, now)
            if now < entry.deadline:
                this.look_again_by(entry.deadline)
                if self._lacks_slot(entry.route) or not this.is_worth_trying(entry):
                    continue
            if hold := self._place_or_hold(entry, now, this.ahead.get(entry.route.request.model)):
                this.held(entry, hold)

    def close(self, now: float) -> None:
        """Send on the requests that have somewhere to go, and refuse the rest."""
        self.closed = True
        for entry in list(self.queue.by_attempt.values()):
            self._answer_at_once(entry, self._propose(entry, now), now)
        # All the held prompts at once would empty the caches that the next daemon counts on.
        for entry in list(self.cold_queues.by_attempt.values()):
            proposal, entry.last_chance_at = self._propose(entry, now), now
            verdict = cache_pressure(entry, proposal, self._contenders, now)
            if isinstance(verdict, Hold) and entry.cache_deadline == math.inf:
                proposal = _SHUTTING_DOWN
            self._answer_at_once(entry, verdict if isinstance(verdict, Proposal) else proposal, now)

    def _place_or_hold(
        self, entry: PendingRequest, now: float, ahead: Column | None = None
    ) -> Hold | None:
        """Answer the request, unless there is a reason to hold it."""
        hold, proposal = self._judge(entry, self._propose(entry, now, ahead), now)
        if not hold:
            self._book_or_refuse(entry, proposal, now)
            return None
        if hold.reason == "late_binding" and isinstance(proposal, Proposal):
            secs = proposal.work * self._placement.table.slowness(proposal.target)
            entry.intended = proposal.target, secs
        self._hold(entry, hold, now)
        return hold

    def _judge(
        self,
        entry: PendingRequest,
        proposal: Proposal | Refusal,
        now: float,
        skipped: Reason | None = None,
    ) -> tuple[Hold | None, Proposal | Refusal]:
        """The first reason to hold it, if there is one, and what else it would be answered."""
        for reason in REASONS:
            if reason is not skipped and (
                verdict := reason(entry, proposal, self._contenders, now)
            ):
                if isinstance(verdict, Hold):
                    return verdict, proposal
                proposal = verdict
        return None, proposal

    def _refuse_excess(self, now: float) -> None:
        while entry := self.cold_queues.in_excess(self._placement.config):
            self._refuse(entry, _NO_ROOM, now)

    def _hold(self, entry: PendingRequest, hold: Hold, now: float) -> None:
        """Move it between the main queue and a cold one, as its reason to wait calls for."""
        config, is_news = self._placement.config, hold.reason != entry.held_for
        entry.held_for, entry.look_at = hold.reason, hold.until
        entry.seen_changes = self._placement.bookings.changes
        if hold.cold_queue:
            self._hold_cold(entry, hold.cold_queue, now)
        elif is_news and hold.reason == "overload":
            entry.deadline = min(entry.deadline, now + config.queue_timeout_secs)
            if self.cold_queues.remove(entry.route.attempt):
                self.queue.push(entry, config)
        elif is_news and hold.reason == "workers_full":
            entry.found_workers_full = True
            entry.wait_until(entry.last_chance_at, now)

    def _hold_cold(self, entry: PendingRequest, queue: ColdQueueName, now: float) -> None:
        placement = self._placement
        self.queue.remove(entry.route.attempt)
        is_first_time, entry.was_held = not entry.was_held, True
        # The queue's own deadline starts again after this wait.
        if not entry.wait_until(entry.cache_deadline + placement.config.queue_timeout_secs, now):
            self.cold_queues.remove(entry.route.attempt)
            return
        if is_first_time and entry.long_prompt:
            place = Place(queue.model, entry.long_prompt.place, entry.waiting_since)
            placement.table.contexts[queue.model].newcomers.held(place.key, place.since, now)
            if placement.replicas:
                placement.replicas.held(place)
        self.cold_queues.add(entry, queue, now)

    def _book_or_refuse(
        self, entry: PendingRequest, proposal: Proposal | Refusal, now: float
    ) -> None:
        if isinstance(proposal, Refusal):
            self._refuse(entry, proposal, now)
            return
        if self.queue.by_attempt or self.cold_queues.by_attempt:
            forced_by = "budget" if now < entry.cache_deadline else "deadline"
            self._drop(entry.route.attempt, forced_by if entry.is_forced else "room")
        if decision := commit(self._placement, entry, proposal, now):
            self.decisions.append(decision)

    def _propose(
        self, entry: PendingRequest, now: float, ahead: Column | None = None
    ) -> Proposal | Refusal:
        if self._lacks_slot(entry.route):
            return _AT_CAPACITY
        try:
            return self._placement.propose(entry, now, ahead)
        except Exception as error:  # a plugin's `build`, say; proposing has changed nothing
            route = entry.route
            name = policy_name(self._placement.config, route.request.model, route.leg.role)
            self._placement.plugin_failures.record(name, error)
            return FAILED

    @property
    def is_at_limit(self) -> bool:
        limit = self._placement.config.max_concurrent_requests
        return limit is not None and self._placement.bookings.slots_taken >= limit

    def _lacks_slot(self, route: Route) -> bool:
        if not (self.is_at_limit and route.leg.books):
            return False
        # A stream that still flows has its slot, and would wait for itself to end.
        return not (route.leg.admitted or route.request.moved in WHILE_FLOWING)

    def _answer_at_once(
        self, entry: PendingRequest, proposal: Proposal | Refusal, now: float
    ) -> None:
        if (proposal is OVERLOADED or proposal is _AT_CAPACITY) and entry.route.leg.books:
            if self.closed:
                proposal = _SHUTTING_DOWN
            elif self._placement.config.queue_size:
                proposal = Refusal("queue_full", f"{proposal.message} The queue is full.")
        self._book_or_refuse(entry, proposal, now)

    def _refresh_overlaps(self, entry: PendingRequest, now: float) -> bool:
        if now - entry.asked_at <= _STALE_OVERLAP_SECS:
            return False
        entry.asked_at = now
        pools = self._placement.table.fleet.models.get(entry.route.request.model)
        question = replace(entry.route, refreshes=True, skipped_indexer=False)
        return bool(pools and pools.indexer and pools.indexer.queries.offer(question))

    def _refuse(self, entry: PendingRequest, refusal: Refusal, now: float) -> None:
        self._drop(entry.route.attempt, "refused")
        decision = explain.refused(entry, refusal.code, now)
        if not entry.route.leg.books:
            answer(entry.route.reply, replace(refusal, decision=decision))
        elif answer(entry.route.reply, refusal):
            self.decisions.append(decision)
            if refusal.code in _FOR_WANT_OF_ROOM and not self.is_at_limit:
                self._turned_away(entry)
