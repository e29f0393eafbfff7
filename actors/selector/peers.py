"""The selector's side of a cluster: tells of its own bookings, and books the others'. No I/O.

Another replica's booking is a lease like any other, under a negative attempt id. It lives only
as long as that replica's summaries confirm it, so no crash or lost message can leak one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import assert_never

from actors.selector.affinity import Binding, Bindings
from actors.selector.contention import Contention
from actors.selector.leases import Lease, Leases
from actors.selector.table import Table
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
    Prefilled,
    SendBindings,
    Summary,
)
from messages.config import Config
from messages.fleet import Fleet, Worker
from messages.routing import Booked, Finished, FirstToken, Prompt, Routed, Usage

_TIMELY_SECS = 0.25  # a booking that is heard of later says nothing about its worker's speed
_MAX_BOOKINGS = 2**17  # of one replica
_MAX_SHARED_BLOCKS = 8192  # of one prompt
_BINDINGS_PER_BATCH = 200
_BURST = 20  # batches that may go without a pause
_ALWAYS = 1e9


@dataclass(slots=True)
class _Peer:
    replica: int
    seq: int = -1
    heard_at: float = -math.inf
    open: set[int] = field(default_factory=set)  # its bookings, by its own attempt ids

    def local(self, attempt: int) -> int:
        return ~(hash((self.replica, attempt)) % 2**63)


class Peers:
    def __init__(
        self,
        membership: Membership,
        table: Table,
        leases: Leases,
        bindings: dict[BindingKind, Bindings],
    ) -> None:
        self._replica = membership.replica
        self._outbox = membership.outbox
        self._table = table
        self._leases = leases
        self._bindings = bindings
        self.contention = Contention(membership.replica)
        self._peers: dict[int, _Peer] = {}
        self._by_url: tuple[Fleet, dict[str, Worker]] = (Fleet(), {})
        self._items: list[Item] = []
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
        return sum(len(peer.open) for peer in self._peers.values())

    def opened(self, lease: Lease, prompt: Prompt) -> None:
        self.contention.booked(lease.booked.at)
        rough = prompt.rough[:_MAX_SHARED_BLOCKS]
        self._items.append(_described(lease, rough, prompt.tokens_per_rough_block))

    def prefilled(self, token: FirstToken) -> None:
        self._items.append(Prefilled(token.attempt, token.at))

    def closed(self, end: Finished) -> None:
        output_tokens = min(max(0, (end.usage and end.usage.output_tokens) or 0), 2**53)
        self._items.append(Closed(end.attempt, end.at, end.outcome, output_tokens))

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
            own = (lease for lease in self._leases.by_attempt.values() if not lease.booked.remote)
            self._items.append(Summary([_described(lease, [], 0.0) for lease in own]))
            for peer in self._peers.values():
                if now > peer.heard_at + SILENCE_SECS:
                    self._reconcile(peer, [], now)
            self.contention.among(
                [p.replica for p in self._peers.values() if now <= p.heard_at + SILENCE_SECS]
            )
        if self._resending is None and self._resend_since < math.inf:
            self._resending = self._bindings_since(self._resend_since, now)
            self._resend_since = math.inf
        if self._resending:
            self._items += (part := list(islice(self._resending, _BINDINGS_PER_BATCH)))
            self._resending = self._resending if part else None
        # A batch that finds no room is a gap in the sequence, like any other that is lost.
        self._outbox.offer(Batch(self._seq, now, self._items))
        self._items, self._seq = [], self._seq + 1
        pause = config.cluster.batch_ms / 1000 if config.cluster else 0
        self._send_at = max(self._send_at, now - _BURST * pause) + pause

    def hear(self, heard: Heard, config: Config, now: float) -> None:
        peer = self._peers.get(heard.replica) or self._meet(heard.replica, now)
        if peer.seq < 0 or heard.batch.seq != peer.seq + 1:
            missed = min(now - peer.heard_at + SILENCE_SECS, _ALWAYS)
            self._items.append(SendBindings(peer.replica, missed))
        peer.seq, peer.heard_at = heard.batch.seq, now
        for item in heard.batch.items:
            if isinstance(item, Summary):
                self._reconcile(peer, item.bookings, now)
            elif isinstance(item, SendBindings):
                if item.replica == self._replica:
                    self._resend_since = min(self._resend_since, now - item.secs)
            else:
                at = min(item.at + heard.offset, now)
                match item:
                    case Opened():
                        self._open(peer, item, at if now - at < _TIMELY_SECS else None, now)
                    case Prefilled():
                        self._leases.prefilled(peer.local(item.attempt), at)
                    case Closed():
                        self._close(peer, item, at)
                    case Bound():
                        self._bind(item, at, config.max_sessions)
                    case _:
                        assert_never(item)

    def _meet(self, replica: int, now: float) -> _Peer:
        if len(self._peers) >= MAX_REPLICAS:
            stalest = min(self._peers.values(), key=lambda peer: peer.heard_at)
            self._reconcile(self._peers.pop(stalest.replica), [], now)
        return self._peers.setdefault(replica, _Peer(replica))

    def _reconcile(self, peer: _Peer, bookings: list[Opened], now: float) -> None:
        for attempt in peer.open - {each.attempt for each in bookings}:
            self._close(peer, Closed(attempt, now, "cancelled"), now)
        for each in bookings:
            if each.attempt not in peer.open:
                self._open(peer, each, None, now)
            elif not each.prefilling:
                self._leases.prefilled(peer.local(each.attempt), now, timed=False)

    def _open(self, peer: _Peer, opened: Opened, at: float | None, now: float) -> None:
        worker, model = self._worker(opened.url), self._table.models.get(opened.model)
        slot = worker and self._table.slot(worker.id, opened.rank)
        if not (worker and slot and model and slot in model.positions):
            return  # not discovered here yet; a later summary names it again
        if opened.attempt in peer.open or len(peer.open) >= _MAX_BOOKINGS:
            return
        booked = Booked(
            attempt=peer.local(opened.attempt),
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
        )
        peer.open.add(opened.attempt)
        lease = Lease(booked, slot)
        lease.timed = at is not None
        if lease.timed:
            self.contention.heard(booked)
        self._leases.open(lease, opened.prefilling, now)
        rough, per_block = opened.rough, opened.tokens_per_rough_block
        if rough and per_block and (indexer := model.pools.indexer):
            indexer.queries.offer(
                Routed(worker.id, worker.incarnation, opened.rank, rough, per_block)
            )
            if opened.prefilling:
                cached_blocks = (opened.prompt_tokens - opened.uncached_tokens) / per_block
                self._leases.in_flight.add(booked.attempt, slot, rough, cached_blocks)

    def _close(self, peer: _Peer, closed: Closed, at: float) -> None:
        peer.open.discard(closed.attempt)
        usage = Usage(output_tokens=closed.output_tokens)
        self._leases.close(Finished(peer.local(closed.attempt), closed.outcome, at, usage))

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


def _described(lease: Lease, rough: list[int], per_block: float) -> Opened:
    booked = lease.booked
    return Opened(
        booked.attempt,
        booked.at,
        lease.slot.target.worker.url,
        booked.rank,
        booked.model,
        booked.prompt_tokens,
        booked.uncached_tokens,
        booked.work,
        booked.streamed,
        booked.repeats,
        booked.attempt in lease.slot.prefilling,
        rough,
        per_block,
    )
