"""The actor: passes a feed's events to the indexers, and its condition to the tracker."""

from dataclasses import dataclass
from typing import assert_never

import trio
from msgspec.structs import replace

from actors.runtime.failure import ActorFailure, first_cause, open_helpers
from actors.runtime.mailbox import Mailbox
from actors.runtime.pacing import take_turn
from actors.runtime.snapshots import Published
from actors.subscriber.backlog import Backlog, portions
from actors.subscriber.feed import EngineFeed, Feed, Follower
from actors.subscriber.stream import StreamFeed, Subscribe
from actors.subscriber.websocket import read_bridge
from actors.subscriber.zeromq import event_sources
from messages.address import Address
from messages.cache import CacheEvent, CacheEvents, Cleared, PingBridge, Resynchronise, Stored
from messages.config import Config
from messages.feed import PublisherStatus, Update
from messages.fleet import SUBSCRIBER_STOPPED, FeedShape, Fleet, Worker
from messages.inboxes import RegistryInbox, SubscriberInbox
from messages.load import FeedStatus

_BUSY_REPORT_SECS = 1.0
_LAG_REPORT_SECS = 25.0  # how long a lag is shown after the last event
_IDLE_REPORT_SECS = 600.0  # for a tracker that lost the last report in a crash
_INDEXER_RECHECK_SECS = 1.0


class FeedReporter:
    """Tells the tracker of a new state at once, of counters each second, else seldom."""

    def __init__(self, tracker: Address[FeedStatus]) -> None:
        self.status = FeedStatus(state="connecting")
        self._tracker = tracker
        self._reported: FeedStatus | None = None
        self._changed = trio.Event()

    def update(self, status: FeedStatus) -> None:
        previous, self.status = self.status, status
        if status.state != previous.state:
            self.report()
        if status != self._reported:
            self._changed.set()

    def change(self, **fields: object) -> None:
        self.update(replace(self.status, **fields))

    def report(self) -> None:
        if self._tracker.offer(self.status):
            self._reported = self.status
        else:
            self._changed.set()

    async def run(self) -> None:
        while True:
            with trio.move_on_after(
                _LAG_REPORT_SECS if self.status.lag_secs else _IDLE_REPORT_SECS
            ):
                await self._changed.wait()
            changed, self._changed = self._changed.is_set(), trio.Event()
            if not changed:
                self.status = replace(self.status, lag_secs=0.0)
            self.report()
            if changed:
                await trio.sleep(_BUSY_REPORT_SECS)


@dataclass(eq=False)
class Subscriber:
    _worker: Worker
    _inbox: Mailbox[SubscriberInbox]
    _fleet: Published[Fleet]
    _config: Published[Config]
    _registry: Address[RegistryInbox]
    _seed: int = 0
    _subscribe: Subscribe | None = None  # reads a worker that serves its events itself

    async def run(self) -> None:
        """Runs until cancelled, or until the feed fails with `ActorFailure`."""
        worker, detail = self._worker, SUBSCRIBER_STOPPED
        self._reporter = FeedReporter(worker.tracker)
        self._baseline: PublisherStatus | None = None  # a bridge counts from its own start
        self._shape: FeedShape | None = None
        self._stored_blocks = 0
        self._doubt = trio.Event()  # that the bridge still runs
        self._backlog = Backlog.of(worker.facts.models)
        self._held_secs = 0.0  # how long the update in hand waited to be decoded
        try:
            await self._follow()
        except Exception as error:
            await take_turn()
            cause = first_cause(error)
            detail = str(cause) if isinstance(cause, ActorFailure) else "the subscriber crashed"
            with trio.move_on_after(_INDEXER_RECHECK_SECS):  # no removal will be heard from now on
                await self._send([Cleared()])
            if isinstance(cause, ActorFailure):
                raise cause from None
            raise
        finally:
            # A late word from a replaced subscriber would pass for its successor's.
            if self._fleet.value.workers.get(worker.id, worker).incarnation == worker.incarnation:
                self._reporter.change(state="down", detail=detail, pinging=False)

    async def _follow(self) -> None:
        await take_turn()
        self._reporter.report()
        list(self._inbox.pending())  # the first snapshot answers these
        await self._send([Cleared()])
        async with open_helpers() as nursery:
            nursery.start_soon(self._reporter.run)
            url = self._worker.spec.kv_events or ""
            if url.startswith(("ws://", "wss://")):
                await self._follow_bridge(url)
            else:
                await self._follow_engine(url)

    async def _send(self, events: list[CacheEvent]) -> None:
        message = CacheEvents(self._worker.id, self._worker.incarnation, events)
        for model in self._worker.facts.models:
            # A full mailbox may belong to an indexer that has since been stopped.
            while (pools := self._fleet.value.models.get(model)) and pools.indexer:
                with trio.move_on_after(_INDEXER_RECHECK_SECS), self._backlog.sending():
                    await pools.indexer.events.send(message)
                    break

    async def _follow_bridge(self, url: str) -> None:
        token = self._worker.spec.kv_events_token
        while True:
            await take_turn()
            async with open_helpers() as nursery:
                hooks = (self._handle, self._await_room, self._await_doubt)
                nursery.start_soon(read_bridge, url, token, self._config.value, self._seed, *hooks)
                await self._asked_to_resynchronise()

    async def _await_doubt(self) -> None:
        """It is called again once the bridge has answered."""
        self._reporter.change(pinging=False)
        await self._doubt.wait()
        self._doubt = trio.Event()
        self._reporter.change(pinging=True)

    async def _await_room(self) -> None:
        started = trio.current_time()
        await self._backlog.line.join()
        self._held_secs = trio.current_time() - started

    def _engine_feed(self, endpoint: str) -> Feed:
        worker, seed = self._worker, self._seed
        block_size = worker.feed_block_size or worker.facts.block_size
        if self._subscribe and worker.transport == "grpc" and not endpoint:
            spec, facts = worker.spec, worker.facts
            return StreamFeed(self._subscribe, spec, facts, seed=seed, block_size=block_size)
        sources = list(worker.facts.event_sources)
        if endpoint:
            try:
                sources = event_sources(endpoint, worker.spec.kv_replay, worker.facts.ranks)
            except ValueError as error:
                raise ActorFailure("misconfigured", str(error)) from None
        if not sources:
            raise ActorFailure("misconfigured", "the worker has no source of KV events")
        return EngineFeed(sources, seed=seed, block_size=block_size)

    async def _follow_engine(self, endpoint: str) -> None:
        feed = self._engine_feed(endpoint)
        with feed.follow() as follower:
            async with open_helpers() as nursery:
                nursery.start_soon(feed.run, self._config.value.connect_timeout_secs)
                nursery.start_soon(self._read_engine, follower)
                while True:
                    await self._asked_to_resynchronise()
                    follower.resynchronise()

    async def _read_engine(self, follower: Follower) -> None:
        reason = "refused"
        while (update := await follower.next_update()).status.state != "down":
            if update.status.state != "connecting":
                reason = "lost"
            await self._handle(update)
        raise ActorFailure(reason, update.status.detail)

    async def _asked_to_resynchronise(self) -> None:
        while isinstance(message := await self._inbox.receive(), PingBridge):
            self._doubt.set()
        if not isinstance(message, Resynchronise):
            assert_never(message)
        await take_turn()  # a new indexer asks all feeds at once

    async def _handle(self, update: Update) -> None:
        source, worker = update.status, self._worker
        if size := source.block_size:
            shape = FeedShape(worker.id, worker.incarnation, size, source.checkpoints)
            if shape != self._shape:
                self._shape = shape
                self._registry.deliver(shape)
        lag_secs = 0.0
        if events := [Cleared(), *update.events] if update.seq == 0 else update.events:
            started = trio.current_time() - self._held_secs
            for portion in portions(events):
                await self._send(portion)
            lag_secs = round(source.lag_secs + trio.current_time() - started, 3)
        self._stored_blocks += sum(len(each.keys) for each in events if isinstance(each, Stored))
        baseline = self._baseline = self._baseline or source
        self._reporter.update(
            FeedStatus(
                state=source.state,
                detail=source.detail,
                block_size=self._shape.block_size if self._shape else None,
                heard_ranks=source.heard_ranks,
                incomplete_ranks=source.incomplete_ranks,
                stored_blocks=self._stored_blocks,
                malformed_events=max(0, source.malformed_events - baseline.malformed_events),
                gaps=max(0, source.gaps - baseline.gaps),
                lag_secs=lag_secs,
                unusable_cache=source.unusable_cache,
                checkpoints=source.checkpoints,
            )
        )
