"""The selector's state, and what each message does to it. No I/O."""

import math
from collections.abc import Sequence
from random import Random
from typing import assert_never

from actors.runtime.replies import answer
from actors.selector.admission.admission import Admission
from actors.selector.loads.bookings import ActiveAttempt
from actors.selector.memory.keeper import MemoryKeeper
from actors.selector.placement.placement import Placement
from actors.selector.replicas.sharing import ReplicaSync
from actors.selector.replicas.succession import Succession
from actors.selector.service.watch import ServiceWatch
from actors.selector.status import status_of
from messages.address import Address
from messages.cluster import Heard, Membership
from messages.config import Config
from messages.fleet import Changed, Fleet
from messages.history import CollectDecisions
from messages.inboxes import SelectorInbox
from messages.load import (
    InspectActivity,
    InspectLineage,
    InspectSelector,
    Load,
    Republish,
    SelectorStatus,
)
from messages.memory import Recollect, TakeMemories
from messages.requests import RequestEnded
from messages.routing import (
    Announce,
    Announced,
    Finished,
    FirstToken,
    Progress,
    Prompt,
    ResponseStored,
    Route,
    StopAdmitting,
)
from messages.upgrade import ShareBindings, TakeBindings

_SWEEP_SECS = 30.0
_RECOVERY_SECS = 0.25  # at most

_Bequest = ShareBindings | TakeBindings | Recollect | TakeMemories
_Question = InspectActivity | CollectDecisions | InspectSelector | InspectLineage


class Selector:
    def __init__(
        self,
        config: Config,
        seed: int | None = None,
        succession: Succession | None = None,
        membership: Membership | None = None,
    ) -> None:
        self._succession = succession or Succession()
        bindings = self._succession.bindings
        self.placement = Placement(config, Random(seed), bindings["session"], bindings["response"])
        self.table = self.placement.table
        self.bookings = self.placement.bookings
        self.service = ServiceWatch(self.table, self.bookings)
        self.admission = Admission(
            self.placement, self._succession.history, self.service.turned_away
        )
        self.memory = MemoryKeeper(self.table, self.bookings.caches, self._succession)
        crashed, self._succession.table = self._succession.table, self.table
        if crashed:
            self.memory.salvage(crashed)
        self.replicas: ReplicaSync | None = None
        if membership:
            self.replicas = self.placement.replicas = ReplicaSync(
                membership, self.table, self.bookings, bindings
            )
        self._swept_at = -math.inf
        # While it recovers from a crash, requests wait for these to be heard from.
        self._awaited_workers: set[int] = set()
        self._awaited_callers = 0
        self._deferred: list[Route | InspectSelector] = []
        self._deferred_until = math.inf

    @property
    def due_at(self) -> float:
        due_at = min(
            self.admission.due_at, self._deferred_until, self._succession.due_at, self.memory.due_at
        )
        return min(due_at, self.replicas.due_at) if self.replicas else due_at

    @property
    def _is_recovered(self) -> bool:
        is_heard = not self._awaited_workers and self._awaited_callers <= 0
        return is_heard and self.memory.due_at == math.inf

    def _must_defer(self, message: Route | InspectSelector) -> bool:
        """Until the bookings are announced again, every worker would look idle."""
        is_early = isinstance(message, Route) or self._awaited_callers > 0
        return is_early and self._deferred_until < math.inf

    def recover(self, callers: Sequence[Address[Announce]], now: float) -> None:
        """After a crash, ask the trackers for their loads, and the callers for their bookings."""
        self._succession.release_all(now)
        for caller in callers:
            caller.deliver(Announce())
        for worker in self.table.fleet.workers.values():
            worker.tracker.deliver(Republish())
        self._awaited_workers, self._awaited_callers = set(self.table.fleet.workers), len(callers)
        self._deferred_until = now + _RECOVERY_SECS

    def follow(self, fleet: Fleet, config: Config, now: float) -> None:
        if config is not self.placement.config:
            self.admission.configure(config)
            self.admission.recheck_soon(now)
        if fleet is not self.table.fleet:
            self.table.sync(fleet)
            self._succession.follow(fleet)
            self.memory.follow()
            self.placement.tallies.follow_fleet()
            self.service.follow_fleet()
            self.admission.recheck_soon(now)
        self.bookings.advance(now)

    def handle(self, message: SelectorInbox, now: float) -> None:
        match message:
            case Route() | InspectSelector() if self._must_defer(message):
                self._deferred.append(message)
            case Route():
                self.admission.arrive(message, now)
            case Finished():
                self._close(message)
                self.admission.recheck_soon(now)
            case FirstToken():
                self._first_token(message)
                self.admission.recheck_soon(now)
            case Heard():
                if self.replicas:
                    self.replicas.hear(message, self.placement.config, now)
                self.admission.recheck_soon(now)
            case Load():
                self._set_load(message, now)
            case Progress():
                if (booking := self.bookings.by_attempt.get(message.attempt)) and booking.chooser:
                    booking.chooser.progressed(message)
            case ResponseStored():
                self._bind_response(message, now)
            case Announced():
                self._adopt(message, now)
            case ShareBindings() | TakeBindings() | Recollect() | TakeMemories():
                self._pass_on(message, now)
            case StopAdmitting():
                self.admission.close(now)
            case RequestEnded():
                self.admission.decisions.append(message)
            case Changed():
                pass
            case _:
                self._answer(message, now)

    def settle(self, now: float) -> None:
        """Do what has come due. Runs after each batch of messages, and at `due_at`."""
        if now >= self.memory.due_at:
            self.memory.restore_some(now, self.placement.config.max_sessions)
        if self._deferred_until < math.inf and (self._is_recovered or now >= self._deferred_until):
            self._deferred_until = math.inf
            deferred, self._deferred = self._deferred, []
            for message in deferred:
                self.handle(message, now)
        if now >= self.admission.due_at:
            self.admission.serve_queue(now)
        # Not a part of `due_at`: timers are dear, and the historian calls once a second anyway.
        if now >= self.bookings.caches.due_at:
            self.bookings.caches.expire(now)
        if now >= self._swept_at + _SWEEP_SECS:
            self._swept_at = now
            # No request lives this long, so its release was lost in a crash.
            oldest = now - 2 * self.placement.config.request_timeout_secs
            for booking in [x for x in self.bookings.by_attempt.values() if x.booked.at < oldest]:
                if not booking.booked.remote:
                    self.handle(Finished(booking.booked.attempt, "cancelled", now), now)
        if now >= self._succession.due_at:
            self._succession.send(now)
        if self.replicas:
            self.replicas.settle(self.placement.config, now)

    def abandon(self) -> None:
        """Hang up on the waiting callers, so that they ask the next selector at once."""
        for asked in (*self._deferred, *(entry.route for entry in self.admission.waiting())):
            asked.reply.close()

    def status(
        self, with_workers: bool, now: float, request_id: str | None = None
    ) -> SelectorStatus:
        return status_of(
            self.admission, self.placement, self.service, with_workers, now, request_id
        )

    def _answer(self, question: _Question, now: float) -> None:
        match question:
            case InspectActivity():
                answer(question.reply, self.bookings.activity(question.worker_id))
            case CollectDecisions():
                if answer(question.reply, list(self.admission.decisions)):
                    self.admission.decisions.clear()
            case InspectSelector():
                answer(question.reply, self.status(question.workers, now, question.request_id))
            case InspectLineage():
                answer(question.reply, self.placement.lineages.of(question.session))
            case _:
                assert_never(question)

    def _pass_on(self, message: _Bequest, now: float) -> None:
        match message:
            case ShareBindings():
                self._succession.share(message)
            case TakeBindings():
                limit = self.placement.config.max_sessions
                self._succession.take(message.bound, message.source, now, limit)
            case Recollect():
                self.memory.tell(message, now)
            case TakeMemories():
                self.memory.take(message, now)

    def _first_token(self, token: FirstToken) -> None:
        self.admission.decisions.append(token)
        self.service.first_token(token)
        if (tallies := self.placement.tallies).is_on:
            tallies.first_token(self.bookings.by_attempt.get(token.attempt), token.at)
        self.bookings.prefilled(token.attempt, token.at)
        if self.replicas:
            self.replicas.prefilled(token)

    def _bind_response(self, stored: ResponseStored, now: float) -> None:
        responses, limit = self.placement.responses, self.placement.config.max_sessions
        key, tenant = responses.key(stored.response_id), responses.key(stored.tenant)
        owner = responses.bind(key, tenant, stored.worker_id, stored.rank, now, limit)
        if self.replicas:
            self.replicas.bound("response", owner, now)

    def _close(self, finished: Finished) -> None:
        queue = self.admission.queue
        self.admission.decisions.append(finished)  # an earlier selector may have booked it
        self.service.ended(finished)
        if self.placement.tallies.is_on:
            self.placement.tallies.ended(self.bookings.by_attempt.get(finished.attempt), finished)
        if not (booking := self.bookings.close(finished)):
            if entry := self.admission.abandon(finished.attempt, finished.at):
                self.service.left_queue(entry, finished.at)
            return
        if self.replicas:
            self.replicas.closed(finished)
        if not (queue.by_attempt or booking.target.worker.subscriber):
            # The approximate index has its prefix, and nobody waits with an older answer.
            self.bookings.in_flight.drop(finished.attempt)

    def _set_load(self, load: Load, now: float) -> None:
        self._awaited_workers.discard(load.worker_id)
        targets = self.table.targets.get(load.worker_id)
        new_report = targets and load.reported_at != targets[0].load.reported_at
        self.table.set_load(load, now)
        if targets and new_report and load.reported_at is not None:
            for booking in self.bookings.since(load.reported_at):
                if booking.target in targets:
                    self.table.credit_since_report(booking.target, booking.booked)
        self.admission.recheck_soon(now)

    def _adopt(self, announced: Announced, now: float) -> None:
        self._awaited_callers -= 1
        prefilling = {booked.attempt for booked in announced.prefilling}
        for booked in sorted(announced.prefilling + announced.decoding, key=lambda each: each.at):
            target = self.table.target(booked.worker_id, booked.rank)
            if target and booked.attempt not in self.bookings.by_attempt:
                booking, prompt = ActiveAttempt(booked, target), Prompt(tokens=booked.prompt_tokens)
                self.bookings.open(booking, prompt, 0, booked.attempt in prefilling, now)
