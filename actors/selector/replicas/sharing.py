"""The selector's side of a cluster: tells of its own bookings, and books the others'. No I/O.

Another replica's booking is booked like any other, under a negative attempt id. It lives only
as long as that replica's summaries confirm it, so no crash or lost message can leak one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import assert_never

from actors.selector.affinity import Binding, Bindings
from actors.selector.loads.bookings import ActiveAttempt, Bookings
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.replicas.contention import Contention
from messages.cluster import (
    HEARTBEAT_SECS,
    MAX_REPLICAS,
    SILENCE_SECS,
    Batch,
    BindingKind,
    Bound,
    Closed,
    Heard,
    Item,
    Membership,
    Opened,
    Place,
    Prefilled,
    SendBindings,
    Summary,
)
from messages.config import Config
from messages.fleet import Fleet, Worker
from messages.routing import BookedWork, Finished, FirstToken, Prompt, Usage

_TIMELY_SECS = 0.25  # a booking that is heard of later says nothing about its worker's speed
_MAX_BOOKINGS = 2**17  # of one replica
_MAX_SHARED_BLOCKS = 8192  # of one prompt
_BINDINGS_PER_BATCH = 200
_WAITERS_TOLD = 64
_BURST = 20  # batches that may go without a pause
_ALWAYS = 1e9


@dataclass(slots=True)
class _OtherReplica:
    replica: int
    seq: int = -1
    heard_at: float = -math.inf
    open: set[int] = field(default_factory=set)  # its bookings, by its own attempt ids

    def local(self, attempt: int) -> int:
        return ~(hash((self.replica, attempt)) % 2**63)


class ReplicaSync:
    def __init__(
        self,
        membership: Membership,
        table: Table,
        bookings: Bookings,
        bindings: dict[BindingKind, Bindings],
    ) -> None:
        self._replica = membership.replica
        self._outbox = membership.outbox
        self._table = table
        self._bookings = bookings
        self._bindings = bindings
        self.contention = Contention(membership.replica)
        self._others: dict[int, _OtherReplica] = {}
        self._by_url: tuple[Fleet, dict[str, Worker]] = (Fleet(), {})
        self._items: list[Item] = []
        self._places: list[Place] = []
        self._seq = 0
        self._beat_at = self._send_at = -math.inf
        self._resending: Iterator[Bound] | None = None
        self._resend_since = math.inf  # asked for, and not yet begun

    @property
    def due_at(self) -> float:
        owed = self._items or self._resending or self._resend_since < math.inf
        return self._send_at if owed else self._beat_at

    @property
    def in_flight(self) -> int:
        return sum(len(other.open) for other in self._others.values())

    def opened(self, booking: ActiveAttempt, prompt: Prompt) -> None:
        self.contention.booked(booking.booked.at)
        rough = prompt.rough[:_MAX_SHARED_BLOCKS]
        self._items.append(_described(booking, rough, prompt.tokens_per_rough_block))

    def prefilled(self, token: FirstToken) -> None:
        self._items.append(Prefilled(token.attempt, token.at))

    def closed(self, end: Finished) -> None:
        output_tokens = min(max(0, (end.usage and end.usage.output_tokens) or 0), 2**53)
        self._items.append(Closed(end.attempt, end.at, end.outcome, output_tokens))

    def held(self, place: Place) -> None:
        """It goes with the next batch: its client will not give up that soon."""
        self._places.append(place)

    def bound(self, kind: BindingKind, binding: Binding, now: float) -> None:
        if worker := self._table.fleet.workers.get(binding.worker_id):
            self._items.append(
                Bound(kind, binding.key, now, worker.url, binding.rank, binding.tenant)
            )

    def settle(self, config: Config, now: float) -> None:
        """Send a batch if one is due: at once, but on average only one in `batch_ms`."""
        if now < self.due_at:
            return
        if now >= self._beat_at:
            self._beat_at = now + HEARTBEAT_SECS
            own = (
                booking
                for booking in self._bookings.by_attempt.values()
                if not booking.booked.remote
            )
            self._items.append(Summary([_described(booking, [], 0.0) for booking in own]))
            for other in self._others.values():
                if now > other.heard_at + SILENCE_SECS:
                    self._reconcile(other, [], now)
            self.contention.among(
                [p.replica for p in self._others.values() if now <= p.heard_at + SILENCE_SECS]
            )
        if self._resending is None and self._resend_since < math.inf:
            self._resending = self._bindings_since(self._resend_since, now)
            self._resend_since = math.inf
        if self._resending:
            self._items += (part := list(islice(self._resending, _BINDINGS_PER_BATCH)))
            self._resending = self._resending if part else None
        shares = self._table.shares
        waiters = list(islice(shares.waiting, _WAITERS_TOLD)) if shares.is_on else []
        # A batch that finds no room is a gap in the sequence, like any other that is lost.
        self._outbox.offer(Batch(self._seq, now, self._items, self._places, waiters))
        self._items, self._places, self._seq = [], [], self._seq + 1
        pause = config.cluster.batch_ms / 1000 if config.cluster else 0
        self._send_at = max(self._send_at, now - _BURST * pause) + pause

    def hear(self, heard: Heard, config: Config, now: float) -> None:
        other = self._others.get(heard.replica) or self._meet(heard.replica, now)
        if other.seq < 0 or heard.batch.seq != other.seq + 1:
            missed = min(now - other.heard_at + SILENCE_SECS, _ALWAYS)
            self._items.append(SendBindings(other.replica, missed))
        other.seq, other.heard_at = heard.batch.seq, now
        elsewhere = self._table.shares.waiting_elsewhere
        if waiters := heard.batch.waiters[:_WAITERS_TOLD]:
            elsewhere[heard.replica] = waiters, now + SILENCE_SECS
        else:
            elsewhere.pop(heard.replica, None)
        for place in heard.batch.places:
            if contexts := self._table.contexts.get(place.model):
                contexts.newcomers.held(place.key, min(place.since + heard.offset, now), now)
        for item in heard.batch.items:
            if isinstance(item, Summary):
                self._reconcile(other, item.bookings, now)
            elif isinstance(item, SendBindings):
                if item.replica == self._replica:
                    self._resend_since = min(self._resend_since, now - item.secs)
            else:
                at = min(item.at + heard.offset, now)
                match item:
                    case Opened():
                        self._open(other, item, at if now - at < _TIMELY_SECS else None, now)
                    case Prefilled():
                        self._bookings.prefilled(other.local(item.attempt), at)
                    case Closed():
                        self._close(other, item, at)
                    case Bound():
                        self._bind(item, at, config.max_sessions)
                    case _:
                        assert_never(item)

    def _meet(self, replica: int, now: float) -> _OtherReplica:
        if len(self._others) >= MAX_REPLICAS:
            stalest = min(self._others.values(), key=lambda other: other.heard_at)
            self._reconcile(self._others.pop(stalest.replica), [], now)
        return self._others.setdefault(replica, _OtherReplica(replica))

    def _reconcile(self, other: _OtherReplica, bookings: list[Opened], now: float) -> None:
        for attempt in other.open - {each.attempt for each in bookings}:
            self._close(other, Closed(attempt, now, "cancelled"), now)
        for each in bookings:
            if each.attempt not in other.open:
                self._open(other, each, None, now)
            elif not each.prefilling:
                self._bookings.prefilled(other.local(each.attempt), now, timed=False)

    def _open(self, other: _OtherReplica, opened: Opened, at: float | None, now: float) -> None:
        worker, model = self._worker(opened.url), self._table.models.get(opened.model)
        target = worker and self._table.target(worker.id, opened.rank)
        if not (worker and target and model and target in model.positions):
            return  # not discovered here yet; a later summary names it again
        if opened.attempt in other.open or len(other.open) >= _MAX_BOOKINGS:
            return
        booked = BookedWork(
            attempt=other.local(opened.attempt),
            model=opened.model,
            worker_id=worker.id,
            rank=opened.rank,
            at=now if at is None else at,
            prompt_tokens=opened.prompt_tokens,
            counted=False,
            uncached_tokens=opened.uncached_tokens,
            work=opened.work,
            streamed=opened.streamed,
            holds_slot=False,
            repeats=opened.repeats,
            remote=True,
            sequences=opened.sequences,
            copies=opened.copies,
            tenant=opened.tenant,
            forced=opened.forced,
        )
        other.open.add(opened.attempt)
        self._book(booked, target, opened, at is not None, now)

    def _book(
        self, booked: BookedWork, target: TargetState, opened: Opened, timely: bool, now: float
    ) -> None:
        prompt = Prompt(
            tokens=opened.prompt_tokens,
            rough=opened.rough,
            tokens_per_rough_block=opened.tokens_per_rough_block,
        )
        long_prompt = self._table.contexts[opened.model].arrived(prompt, None, now)
        booking = ActiveAttempt(booked, target, long_prompt)
        booking.timed = timely
        if timely:
            self.contention.heard(booked)
        cached_tokens = opened.prompt_tokens - opened.uncached_tokens
        self._bookings.open(booking, prompt, cached_tokens, opened.prefilling, now)

    def _close(self, other: _OtherReplica, closed: Closed, at: float) -> None:
        other.open.discard(closed.attempt)
        usage = Usage(output_tokens=closed.output_tokens)
        self._bookings.close(Finished(other.local(closed.attempt), closed.outcome, at, usage))

    def _bind(self, bound: Bound, at: float, limit: int) -> None:
        if worker := self._worker(bound.url):
            self._bindings[bound.kind].bind(
                bound.key, bound.tenant, worker.id, bound.rank, at, limit
            )

    def _bindings_since(self, since: float, now: float) -> Iterator[Bound]:
        for kind, bindings in self._bindings.items():
            for each in bindings.used_since(since):
                if worker := self._table.fleet.workers.get(each.worker_id):
                    at = now if each.active else each.used_at
                    yield Bound(kind, each.key, at, worker.url, each.rank, each.tenant)

    def _worker(self, url: str) -> Worker | None:
        if (fleet := self._table.fleet) is not self._by_url[0]:
            self._by_url = fleet, {worker.url: worker for worker in fleet.workers.values()}
        return self._by_url[1].get(url)


def _described(booking: ActiveAttempt, rough: list[int], per_block: float) -> Opened:
    booked = booking.booked
    return Opened(
        booked.attempt,
        booked.at,
        booking.target.worker.url,
        booked.rank,
        booked.model,
        booked.prompt_tokens,
        booked.uncached_tokens,
        booked.work,
        booked.streamed,
        booked.repeats,
        booked.attempt in booking.target.prefilling,
        rough,
        per_block,
        booked.sequences,
        booked.copies,
        booked.tenant,
        booked.forced,
    )
