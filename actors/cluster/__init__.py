"""The cluster actor: the one connection to the store. Only a key's limits wait for it."""

import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import structlog
import trio
from msgspec.structs import replace

from actors.cluster.replicas import ReplicaRoll
from actors.cluster.workers import Records, SharedWorkers
from actors.findings import Cause
from actors.runtime.failure import ActorFailure, first_cause
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, ask
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.cluster import HEARTBEAT_SECS, SILENCE_SECS, Batch, ClusterStatus, KeyReport, Topic
from messages.fleet import Changed, Fleet, MergeWorkers
from messages.inboxes import ClusterInbox, LimiterInbox, RegistryInbox, SelectorInbox
from messages.routing import Vacate

__all__ = ["Cluster", "ClusterLink", "ReplicaRoll", "Store"]

log = structlog.get_logger()

_COMPARE_EVERY_SECS = 5.0  # even if nobody announced a change
_PAUSE_SECS_PER_WORKER = 200e-6
_VACATED_TOLD = 1024
_TOPICS: dict[type, Topic] = {Batch: "replicas", KeyReport: "limits"}


class Store(Protocol):
    """One connection. Every call has a deadline, and fails with `ActorFailure`."""

    async def publish(self, messages: Sequence[tuple[Topic, bytes]]) -> None: ...

    def messages(self) -> AsyncIterator[tuple[Topic, bytes]]:
        """What any replica publishes, this one included. "workers" says only that they changed."""

    async def read_workers(self) -> Mapping[bytes, bytes]: ...

    async def write_workers(
        self, records: Mapping[bytes, bytes], gone: Sequence[bytes]
    ) -> None: ...


class ClusterLink(NamedTuple):
    """What makes a router one replica of a cluster."""

    connect: Callable[[], AbstractAsyncContextManager[Store]]
    roll: ReplicaRoll
    records: Records
    status: Published[ClusterStatus]


@dataclass(eq=False)
class Cluster:
    _link: ClusterLink
    _inbox: Mailbox[ClusterInbox]
    _fleet: Published[Fleet]
    _selector: Address[SelectorInbox]
    _registry: Address[RegistryInbox]
    _limiter: Address[LimiterInbox]
    _gateway: Address[Vacate]

    def __post_init__(self) -> None:
        self._replicas, self._status = self._link.roll, self._link.status
        self._workers = SharedWorkers(self._link.records)
        self._stale_workers = Mailbox[Changed](1)  # one change stands for any number
        self._compared: object = None
        self._vacated_told_at = -math.inf

    async def run(self) -> None:
        """Runs until the connection fails. The supervisor's backoff paces the next one."""
        detail = "the cluster actor was restarted"
        try:
            async with self._link.connect() as store, trio.open_nursery() as nursery:
                # Workers first, or what the others say about them would be lost.
                await self._compare_workers(store)
                list(self._inbox.pending(self._inbox.capacity))  # the next summary says it all
                self._replicas.round_trip = 0.0
                self._report(state="live", detail="")
                log.info("store connected", store=self._status.value.store)
                for work in (self._send, self._receive, self._follow_workers):
                    nursery.start_soon(work, store)
                nursery.start_soon(self._notice_edits)
                while True:
                    await trio.sleep(HEARTBEAT_SECS / 2)
                    self._report()
        except Exception as error:
            cause = first_cause(error)
            detail = str(cause) if isinstance(cause, ActorFailure) else "the cluster actor crashed"
            raise
        finally:
            self._report(state="down", detail=detail)

    async def _send(self, store: Store) -> None:
        while True:
            batch, write = map(self._with_vacated, await self._inbox.batch()), self._replicas.write
            await store.publish([(_TOPICS[type(each)], write(each)) for each in batch])

    def _with_vacated(self, message: ClusterInbox) -> ClusterInbox:
        """An order to move is not stored. The replica that got it repeats it to the others."""
        if isinstance(message, Batch) and message.at > self._vacated_told_at + HEARTBEAT_SECS / 2:
            self._vacated_told_at = message.at
            urls = [worker.url for worker in self._fleet.value.workers.values() if worker.moving]
            return replace(message, vacated=urls[:_VACATED_TOLD])
        return message

    async def _receive(self, store: Store) -> None:
        async for topic, message in store.messages():
            if topic == "workers":
                self._stale_workers.offer(Changed())
            elif topic == "limits":
                if of_keys := self._replicas.read_keys(message):
                    self._limiter.offer(of_keys)
            elif heard := self._replicas.read(message, trio.current_time()):
                self._selector.offer(heard)  # if it is refused, the selector sees a gap
                for url in heard.batch.vacated[:_VACATED_TOLD]:
                    if (edit := self._fleet.value.edits.get(url)) and edit.draining:
                        self._gateway.offer(Vacate(url))
            elif self._replicas.round_trip > SILENCE_SECS:
                # Starting afresh drops the backlog, which nothing else would bound.
                raise ActorFailure("slow", f"messages take {self._replicas.round_trip:.0f} s")

    async def _notice_edits(self) -> None:
        with self._fleet.changes() as changes:
            while True:
                if self._fleet.value.edits is not self._compared:
                    self._stale_workers.offer(Changed())
                await changes.receive()

    async def _follow_workers(self, store: Store) -> None:
        while True:
            await trio.sleep(0.05 + _PAUSE_SECS_PER_WORKER * len(self._fleet.value.edits))
            with trio.move_on_after(_COMPARE_EVERY_SECS):
                await self._stale_workers.receive()
            await self._compare_workers(store)

    async def _compare_workers(self, store: Store) -> None:
        stored = await store.read_workers()
        ours = self._compared = self._fleet.value.edits
        found = await trio.to_thread.run_sync(self._workers.compare, ours, stored, time.time())
        if found.to_write or found.to_delete:
            # Should this overwrite a newer record, its author hears of it and writes it again.
            await store.write_workers(found.to_write, found.to_delete)
        if found.to_merge:
            with suppress(NoAnswer):
                await ask(self._registry, partial(MergeWorkers, found.to_merge), HEARTBEAT_SECS)

    def _report(self, **changes: str) -> None:
        replicas, before = self._replicas, self._status.value
        status = replace(
            before,
            replicas=replicas.statuses(trio.current_time()),
            sent_messages=replicas.sent,
            received_messages=replicas.received,
            skipped_messages=replicas.skipped,
            unreadable_workers=self._workers.unreadable,
            unshared_workers=self._workers.unshared,
            **changes,
        )
        self._status.publish(status)
        known = {(each.name, each.state) for each in before.replicas}
        for each in status.replicas:
            if each.is_self or (each.name, each.state) in known:
                continue
            if each.state.endswith("_mismatch"):
                remedy = Cause[f"replica_{each.state}"].value
                log.error("replica ignored", replica=each.name, cause=each.state, remedy=remedy)
            else:
                log.info(f"replica {each.state}", replica=each.name)
