"""An engine's ranks as one feed, which a bridge's clients or a direct subscriber follow."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from math import inf
from typing import Any, Literal

import trio
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from actors.subscriber.normaliser import MAX_BLOCKS, Normaliser
from actors.subscriber.zeromq import RankReader
from messages.cache import MAX_KEYS_PER_EVENT, CacheEvent
from messages.feed import PublisherStatus, Update
from messages.fleet import EventSource

MAX_QUEUED_KEYS = 1_000_000
_EVENT_OVERHEAD = 8  # in keys, so that small events are bounded too


def key_fingerprint(seed: int) -> str:
    """Equal on both ends of a feed exactly when their block keys are comparable."""
    return xxh3_64_hexdigest(b"warmroute block keys 1", seed)


class Follower:
    """One reader's place: a snapshot, then deltas. One that falls behind gets a new snapshot."""

    def __init__(
        self,
        snapshot: Callable[[], Iterator[CacheEvent]],
        status: Callable[[], PublisherStatus],
        max_queued_keys: int = MAX_QUEUED_KEYS,
    ) -> None:
        self._take_snapshot = snapshot
        self._status = status
        self._max_queued_keys = max_queued_keys
        self._epoch = 0
        self._seq = 0
        self._stale = True
        self._snapshot: Iterator[CacheEvent] | None = None
        self._deltas: deque[CacheEvent] = deque()
        self._queued_keys = 0
        self._news = trio.Event()

    @property
    def behind(self) -> bool:
        return self._stale or self._snapshot is not None or bool(self._deltas)

    def push(self, events: Iterable[CacheEvent]) -> None:
        if not self._stale:
            for event in events:
                self._deltas.append(event)
                self._queued_keys += _EVENT_OVERHEAD + event.size
            if self._queued_keys > self._max_queued_keys:
                self.resynchronise()
        self._news.set()

    def resynchronise(self) -> None:
        self._stale = True
        self._snapshot = None
        self._deltas.clear()
        self._queued_keys = 0
        self._news.set()

    def take(self) -> Update:
        """The next update, which is a heartbeat if nothing is owed."""
        if self._stale:
            self._stale = False
            self._epoch, self._seq = self._epoch + 1, 0
            self._snapshot = self._take_snapshot()
        status = self._status()
        events: list[CacheEvent] = []
        if self._snapshot is not None and (part := next(self._snapshot, None)):
            events.append(part)
            status = replace(status, state="syncing")
        else:
            self._snapshot = None
            remaining = self._queued_keys - MAX_KEYS_PER_EVENT
            while self._deltas and self._queued_keys > remaining:
                events.append(self._deltas.popleft())
                self._queued_keys -= _EVENT_OVERHEAD + events[-1].size
        self._seq += 1
        return Update(epoch=self._epoch, seq=self._seq - 1, status=status, events=events)

    async def next_update(self, heartbeat_secs: float = inf) -> Update:
        if self.behind:
            await trio.lowlevel.checkpoint()
        else:
            with trio.move_on_after(heartbeat_secs):
                await self._news.wait()
        self._news = trio.Event()
        return self.take()


class Feed:
    """A subclass reads the ranks' events from somewhere, and publishes what they change."""

    def __init__(self, ranks: list[Normaliser]) -> None:
        self.followers: list[Follower] = []
        self._ranks = ranks
        self._starting = True

    async def run(self, connect_timeout: float) -> None:
        raise NotImplementedError

    def status(self) -> PublisherStatus:
        raise NotImplementedError

    @contextmanager
    def follow(self) -> Iterator[Follower]:
        follower = Follower(self._snapshot, self.status)
        self.followers.append(follower)
        try:
            yield follower
        finally:
            self.followers.remove(follower)

    def _status(self, **of_source: Any) -> PublisherStatus:
        ranks = self._ranks
        return PublisherStatus(
            block_size=max((rank.block_size or 0 for rank in ranks), default=0) or None,
            incomplete_ranks=tuple(rank.rank for rank in ranks if rank.incomplete),
            malformed_events=sum(rank.malformed for rank in ranks),
            unusable_cache=next(filter(None, (rank.unusable_cache for rank in ranks)), None),
            # Ranks run the same model, so they differ only while "announced" gives way.
            checkpoints=max(filter(None, (rank.checkpoints for rank in ranks)), default=None),
            **of_source,
        )

    def _snapshot(self) -> Iterator[CacheEvent]:
        # A list, so that every rank is copied now.
        return chain.from_iterable([rank.snapshot() for rank in self._ranks])

    def _publish(self, events: list[CacheEvent]) -> None:
        self._starting = False
        for follower in self.followers:
            follower.push(events)


class EngineFeed(Feed):
    """From each rank's ZeroMQ publisher."""

    def __init__(
        self,
        sources: Sequence[EventSource],
        *,
        seed: int = 0,
        block_size: int | None = None,
        max_blocks: int = MAX_BLOCKS,
    ) -> None:
        self._readers = [
            RankReader(
                source,
                Normaliser(source.rank, seed=seed, block_size=block_size, max_blocks=max_blocks),
                self._publish,
            )
            for source in sources
        ]
        super().__init__([reader.normaliser for reader in self._readers])

    async def run(self, connect_timeout: float) -> None:
        async with trio.open_nursery() as nursery:
            for reader in self._readers:
                nursery.start_soon(reader.run)
            await trio.sleep(connect_timeout)
            self._publish([])

    def status(self) -> PublisherStatus:
        readers = self._readers
        away = [reader.source.endpoint for reader in readers if reader.state == "away"]
        state: Literal["connecting", "syncing", "live", "down"] = "live"
        if len(away) == len(readers):
            state = "connecting" if self._starting else "down"
        elif any(reader.state == "syncing" for reader in readers):
            state = "syncing"
        return self._status(
            state=state,
            detail=f"no publisher at {', '.join(away)}"[:256] if away else "",
            heard_ranks=tuple(each.source.rank for each in readers if each.sequencer.expected),
            gaps=sum(reader.sequencer.gaps for reader in readers),
            lag_secs=max((reader.lag_secs for reader in readers), default=0.0),
        )
