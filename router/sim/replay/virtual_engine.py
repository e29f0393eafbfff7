"""A simulated engine for virtual time, which has no socket."""

from collections import deque
from collections.abc import Iterator

import trio
from msgspec.structs import replace

from actors.probe import Pulse
from actors.runtime.snapshots import Published
from actors.subscriber.actor import FeedReporter
from actors.subscriber.checkpoints import SparseGroups
from messages.address import Address
from messages.cache import (
    MAX_KEYS_PER_EVENT,
    CacheEvent,
    CacheEvents,
    Checkpoints,
    Removed,
    Stored,
    Tier,
)
from messages.feed import EngineStored
from messages.fleet import FeedShape, Fleet, Worker, WorkerFacts
from messages.load import FeedStatus, RankLoad
from router.sim.kv_events import BlocksRemoved, BlocksStored, HostChanged, KvEvent
from router.sim.rank import SimRank
from router.sim.settings import EngineSettings

_FEED_LAG_SECS = 0.002


class VirtualEngine:
    """A simulated rank, with the probe and the feed that stand in for its sockets."""

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.restarts = 0
        self.checkpoints: Checkpoints | None = None if settings.layers == "dense" else "presumed"
        names_groups = self.checkpoints and settings.framework == "vllm"
        self.sparse = SparseGroups() if names_groups else None
        self.rank = SimRank(settings, self._publish)
        self._batches: deque[list[KvEvent]] | None = None  # None while nobody follows
        self._published = trio.Event()

    async def discover(self) -> WorkerFacts:
        return WorkerFacts(
            framework=self.settings.framework,
            models=(self.settings.model,),
            block_size=self.settings.block_size,
            kv_capacity_tokens=self.settings.kv_capacity_tokens,
            checkpoints=self.checkpoints,
            takes_transfer_hints=True,
        )

    async def check_health(self, stalled: bool = False) -> None:
        pass

    async def take_pulse(self, model: str) -> Pulse:
        return "alive"

    async def read_load(self) -> tuple[RankLoad, ...]:
        scheduler = self.rank.scheduler
        usage = scheduler.cache.in_use / scheduler.cache.capacity
        return (
            RankLoad(running=scheduler.running, waiting=len(scheduler.waiting), kv_usage=usage),
        )

    async def feed(
        self, worker: Worker, fleet: Published[Fleet], registry: Address[FeedShape]
    ) -> None:
        reporter, stored, size = FeedReporter(worker.tracker), 0, self.settings.block_size
        if self.sparse is not None:
            registry.deliver(FeedShape(worker.id, worker.incarnation, size, "announced"))
        status = FeedStatus(state="live", block_size=size, heard_ranks=(0,))
        self._batches = batches = deque[list[KvEvent]]()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(reporter.run)
            while True:
                reporter.update(replace(status, stored_blocks=stored))
                if not batches:
                    self._published = trio.Event()
                    await self._published.wait()
                await trio.sleep(_FEED_LAG_SECS)
                events = _as_cache_events(batch := batches.popleft())
                if self.sparse is not None:
                    events += _checkpoints_changed(batch, self.sparse, self.settings)
                stored += sum(len(event.keys) for event in events if isinstance(event, Stored))
                if indexer := fleet.value.models[self.settings.model].indexer:
                    await indexer.events.send(CacheEvents(worker.id, worker.incarnation, events))

    def _publish(self, batch: list[KvEvent]) -> None:
        if self._batches is not None:
            self._batches.append(batch)
            self._published.set()


def _as_cache_events(batch: list[KvEvent]) -> list[CacheEvent]:
    changes: list[tuple[type[Stored | Removed], Tier, list[int]]] = []
    for event in batch:
        match event:  # nothing here resets a cache
            case BlocksStored():
                changes.append((Stored, "device", event.keys))
            case BlocksRemoved():
                changes.append((Removed, "device", event.keys))
            case HostChanged():
                changes += (Removed, "host", event.removed), (Stored, "host", event.stored)
    return [
        kind(0, tier, keys[start : start + MAX_KEYS_PER_EVENT])
        for kind, tier, keys in changes
        for start in range(0, len(keys), MAX_KEYS_PER_EVENT)
    ]


def _checkpoints_changed(
    batch: list[KvEvent], sparse: SparseGroups, settings: EngineSettings
) -> Iterator[CacheEvent]:
    """As a bridge finds them, with keys in place of the engine's hashes."""
    shape = EngineStored(
        block_hashes=[],
        block_size=settings.block_size,
        group_idx=0,
        kv_cache_spec_kind=settings.layers,
        kv_cache_spec_sliding_window=settings.window_tokens,
    )
    for event in batch:
        if isinstance(event, BlocksStored):
            sparse.store(shape, "device", event.sparse or [])
        elif isinstance(event, BlocksRemoved):
            sparse.remove(0, "device", event.sparse)
    stores = [(each.parent, each.keys) for each in batch if isinstance(each, BlocksStored)]
    for tier, lost, gained in sparse.settle(stores, settings.block_size, lambda key: key):
        changes = Removed(0, tier, [], lost), Stored(0, tier, [], gained)
        yield from (change for change in changes if change.size)
