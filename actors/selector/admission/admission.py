"""Decides when each request is placed: at once, after a wait in the queue, or never."""

import math
from collections import Counter, deque
from heapq import nsmallest

import numpy as np
from msgspec.structs import replace

from actors.runtime.replies import answer
from actors.selector.admission.holds import REASONS, SOONEST_SECS, Case, Hold
from actors.selector.admission.intake import Intake
from actors.selector.admission.lines import Lines
from actors.selector.admission.queue import Queue
from actors.selector.catalogue import policy_name
from actors.selector.placement import explain
from actors.selector.placement.placement import OVERLOADED, Placement, Proposal, best_overlap
from actors.selector.waiting import Waiting
from messages.config import Config
from messages.history import RoutingEvent
from messages.routing import Column, Leg, Queued, Refusal, Route

_STUCK_PER_PASS = 32  # of one pool; those further back take turns
_REFRESHES_PER_PASS = 32
# These keep a long queue from taking the whole core.
_PAUSE_PER_PROPOSAL_SECS, _PAUSE_PER_ENTRY_SECS = 2.5e-4, 1e-5
_STALE_OVERLAP_SECS = 1.0
_RECHECK_SECS = 0.25
_EVENTS_KEPT = 32768  # three a request

_AT_CAPACITY = Refusal("workers_overloaded", "The router is at max_concurrent_requests.")
_SHUTTING_DOWN = Refusal("shutting_down", "The router is shutting down.")
FAILED = Refusal("router_unavailable", "Routing this request failed; the router's log says why.")


class Admission:
    def __init__(self, placement: Placement) -> None:
        self.queue = Queue()
        self.lines = Lines()
        self.cache_holds = Counter[str]()  # by how they ended
        self.due_at = math.inf  # when `serve_queue` next has something to do
        self._placement = placement
        self.decisions = deque[RoutingEvent](maxlen=_EVENTS_KEPT)  # until the historian asks
        self.intake = Intake(placement)
        self._rested_at = -math.inf
        self.closed = False

    def configure(self, config: Config) -> None:
        self._placement.configure(config)
        self.intake = Intake(self._placement)

    def arrive(self, route: Route, now: float) -> None:
        if route.refreshes:
            attempt = route.attempt
            if waiting := self.queue.by_attempt.get(attempt) or self.lines.by_attempt.get(attempt):
                waiting.route = route
            return
        config = self._placement.config
        entry = Waiting(route, now, config)
        if refusal := self.intake.prepare(entry, now):
            self._refuse(entry, refusal, now)
            return
        route = entry.route
        if now >= self.due_at and not self.queue.has_room(entry, config):
            self.serve_queue(now)  # room may have come since the last pass
        may_wait = route.leg.books and not self.closed and self.queue.has_room(entry, config)
        behind_others = entry.lane in self.queue.lanes or (
            bool(self.queue) and config.max_concurrent_requests is not None
        )
        if not may_wait:
            self._answer(entry, self._instead_of_waiting(entry, self._propose(entry, now)), now)
            return
        if (behind_others and route.request.generates) or self._try(entry, now, {}):
            if not entry.was_held and answer(route.reply, Queued(entry.deadline - now)):
                self.queue.push(entry, best_overlap(route), config)
            self._send_excess(now)
            self.recheck_soon(now)

    def waiting(self) -> list[Waiting]:
        return [*self.queue.by_attempt.values(), *self.lines.by_attempt.values()]

    def drop(self, attempt: int, why: str) -> None:
        entry = self.queue.remove(attempt) or self.lines.remove(attempt)
        if entry and entry.was_held:
            self.cache_holds[why] += 1

    def recheck_soon(self, now: float) -> None:
        """Something happened that may let a waiting request go."""
        if self.queue.by_attempt or self.lines.by_attempt:
            self.due_at = min(self.due_at, max(now, self._rested_at))

    def serve_queue(self, now: float) -> None:
        placement, config = self._placement, self._placement.config
        ahead: dict[str, Column] = {}  # by model: the prefill time of requests held so far
        stuck: Counter[tuple[str, str]] = Counter()  # by lane: considered, and still waiting
        blocked: set[object] = set()
        all_busy = {m: placement.secs_until_any_is_free(m, now) for m, _ in self.queue.lanes}
        further_back = self._longest_overlooked(all_busy)
        stalest = max((entry.considered_at for entry in further_back), default=now)
        due_at, refreshes = now + _RECHECK_SECS, 0
        for entry in self.queue.in_order(now - config.queue_timeout_secs / 2):
            route, expired = entry.route, now >= entry.deadline
            if refreshes < _REFRESHES_PER_PASS:
                refreshes += self._refresh_overlaps(entry, now)
            if not expired:
                due_at = min(due_at, entry.deadline)
                if self._lacks_slot(route.leg):
                    continue
                if entry.claim and (secs := self._secs_unchanged(entry, all_busy, now)) > 0:
                    self._add_claim(entry, ahead)
                    due_at = min(due_at, now + max(secs, SOONEST_SECS))
                    continue
                if stuck[entry.lane] >= _STUCK_PER_PASS and entry not in further_back:
                    if further_back:
                        self._add_claim(entry, ahead)
                    continue
                entry.considered_at, entry.claim = now, None
                if blocked and placement.kind(route, now) in blocked:
                    continue
            if hold := self._try(entry, now, ahead):
                stuck[entry.lane] += hold.line is None
                due_at = min(due_at, hold.until)
                if hold.reason == "overload":
                    blocked.add(placement.kind(route, now))
        for entry in self.lines.due(now, _STUCK_PER_PASS):
            self._refresh_overlaps(entry, now)
            if hold := self._try(entry, now, ahead):
                stuck[entry.lane] += 1
                due_at = min(due_at, hold.until)
        self._send_excess(now)
        pause = stuck.total() * _PAUSE_PER_PROPOSAL_SECS + len(self.queue) * _PAUSE_PER_ENTRY_SECS
        self._rested_at = now + pause
        if (
            any(entry.considered_at == now for entry in further_back)
            and stalest < now - _RECHECK_SECS
        ):
            due_at = now  # go on through the back of the queue
        self.due_at = max(due_at, self._rested_at) if self.queue or self.lines else math.inf

    def close(self, now: float) -> None:
        """Send on the requests that have somewhere to go, and refuse the rest."""
        self.closed = True
        for entry in self.waiting():
            self._answer(entry, self._instead_of_waiting(entry, self._propose(entry, now)), now)

    def _try(self, entry: Waiting, now: float, ahead: dict[str, Column]) -> Hold | None:
        """Answer the request, unless there is a reason to hold it."""
        placement, request = self._placement, entry.route.request
        proposal = self._propose(entry, now, ahead.get(request.model))
        case = Case(entry, proposal, placement, self.lines, now)
        for reason in REASONS:
            if hold := reason(case):
                break
        if not isinstance(hold, Hold):
            self._answer(entry, hold or proposal, now)
            return None
        if hold.reason == "late_binding" and isinstance(proposal, Proposal):
            work = proposal.work(request.prompt.tokens)
            entry.claim = proposal.target, work * placement.slowness(proposal.target)
            self._add_claim(entry, ahead)
        self._hold(entry, hold, now)
        return hold

    def _send_excess(self, now: float) -> None:
        while entry := self.lines.in_excess(self._placement.config):
            entry.cache_deadline = now  # so it is sent, or if workers are overloaded, queued
            self._try(entry, now, {})

    def _hold(self, entry: Waiting, hold: Hold, now: float) -> None:
        """Move it between the queue and the lines, if its reason to wait calls for that."""
        route, config = entry.route, self._placement.config
        entry.held_for, entry.look_at = hold.reason, hold.until
        entry.seen_changes = self._placement.bookings.changes
        if hold.line is not None:
            self.queue.remove(route.attempt)
            self.lines.remove(route.attempt)
            if not entry.was_held:  # the queue's own deadline starts again after this wait
                entry.was_held = True
                afterwards = entry.cache_deadline + config.queue_timeout_secs
                entry.deadline = min(afterwards, entry.gives_up_at)
                if not answer(route.reply, Queued(entry.deadline - now, for_cache=True)):
                    return
            entry.line = hold.line
            self.lines.add(entry)
        elif hold.reason == "overload" and self.lines.remove(route.attempt):
            self.queue.push(entry, best_overlap(route), config)

    def _answer(self, entry: Waiting, proposal: Proposal | Refusal, now: float) -> None:
        if isinstance(proposal, Refusal):
            self._refuse(entry, proposal, now)
            return
        if self.queue.by_attempt or self.lines.by_attempt:
            self.drop(entry.route.attempt, "room" if now < entry.cache_deadline else "deadline")
        if decision := self._placement.commit(entry, proposal, now):
            self.decisions.append(decision)

    def _secs_unchanged(self, entry: Waiting, all_busy: dict[str, float], now: float) -> float:
        """How long a request that binds late would surely be held again, if it were asked."""
        if secs := all_busy.get(entry.route.request.model):
            return secs
        if entry.seen_changes != self._placement.bookings.changes:
            return 0.0
        return min(entry.look_at, entry.considered_at + _RECHECK_SECS) - now

    def _longest_overlooked(self, all_busy: dict[str, float]) -> set[Waiting]:
        """Those behind many that are stuck take turns, while a free target might suit one."""
        lanes = {
            lane
            for lane, waiting in self.queue.lanes.items()
            if waiting > _STUCK_PER_PASS and not all_busy[lane[0]]
        }
        waiting = (e for e in reversed(self.queue.by_attempt.values()) if e.lane in lanes)
        return set(
            nsmallest(_STUCK_PER_PASS, waiting, key=lambda e: e.considered_at) if lanes else ()
        )

    def _add_claim(self, entry: Waiting, ahead: dict[str, Column]) -> None:
        name = entry.route.request.model
        model = self._placement.table.models.get(name)
        if model and entry.claim and (position := model.positions.get(entry.claim[0])) is not None:
            if name not in ahead:
                ahead[name] = np.zeros(len(model.targets))
            ahead[name][position] += entry.claim[1]

    def _propose(
        self, entry: Waiting, now: float, ahead: Column | None = None
    ) -> Proposal | Refusal:
        if self._lacks_slot(entry.route.leg):
            return _AT_CAPACITY
        try:
            return self._placement.propose(entry, now, ahead)
        except Exception as error:  # a plugin's `build`, say; proposing has changed nothing
            route = entry.route
            name = policy_name(self._placement.config, route.request.model, route.leg.role)
            self._placement.plugin_failures.record(name, error)
            return FAILED

    def _lacks_slot(self, leg: Leg) -> bool:
        if (limit := self._placement.config.max_concurrent_requests) is None:
            return False
        return leg.books and not leg.admitted and self._placement.bookings.slots_taken >= limit

    def _instead_of_waiting(
        self, entry: Waiting, refusal: Proposal | Refusal
    ) -> Proposal | Refusal:
        if not (refusal is OVERLOADED or refusal is _AT_CAPACITY) or not entry.route.leg.books:
            return refusal
        if self.closed:
            return _SHUTTING_DOWN
        if self._placement.config.queue_size:
            return Refusal("queue_full", f"{refusal.message} The queue is full.")
        return refusal

    def _refresh_overlaps(self, entry: Waiting, now: float) -> bool:
        if now - entry.asked_at <= _STALE_OVERLAP_SECS:
            return False
        entry.asked_at = now
        pools = self._placement.table.fleet.models.get(entry.route.request.model)
        question = replace(entry.route, refreshes=True, skipped_indexer=False)
        return bool(pools and pools.indexer and pools.indexer.queries.offer(question))

    def _refuse(self, entry: Waiting, refusal: Refusal, now: float) -> None:
        self.drop(entry.route.attempt, "refused")
        decision = explain.refused(entry, refusal.code, now)
        if not entry.route.leg.books:
            answer(entry.route.reply, replace(refusal, decision=decision))
        elif answer(entry.route.reply, refusal):
            self.decisions.append(decision)
