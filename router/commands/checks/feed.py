"""Listens to one worker's feed for the length of a check."""

from collections import defaultdict
from collections.abc import Callable

import trio

from actors.runtime.failure import ActorFailure, first_cause
from actors.subscriber.feed import Feed
from actors.subscriber.websocket import read_bridge
from messages.cache import Stored
from messages.config import Config, WorkerSpec
from messages.feed import PublisherStatus, Update

SYNC_SECS = 30.0
_MAX_KEYS = 1_000_000


class Listener:
    def __init__(self, seed: int) -> None:
        self._seed = seed
        self.status = PublisherStatus(state="connecting")
        self.failure: ActorFailure | None = None
        self.stored: defaultdict[int, set[int]] = defaultdict(set)  # by rank, once it is live
        self._keys = 0
        self._news = trio.Event()

    async def follow_bridge(self, spec: WorkerSpec, config: Config) -> None:
        try:
            await read_bridge(
                spec.kv_events or "", spec.kv_events_token, config, self._seed, self._hear
            )
        except* ActorFailure as group:
            self._fail(group)

    async def follow_engine(self, feed: Feed, config: Config) -> None:
        try:
            with feed.follow() as follower:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(feed.run, config.connect_timeout_secs)
                    while True:
                        await self._hear(await follower.next_update())
        except* ActorFailure as group:
            self._fail(group)

    async def catch_up(self, connect_secs: float) -> None:
        """A feed is live from its first rank's connection, and syncs again as others connect."""
        await self.until(lambda: self.status.state in ("live", "down"), SYNC_SECS)
        if self.status.state == "live":
            await self.until(lambda: not self.status.detail, connect_secs)
            await self.until(lambda: self.status.state != "syncing", SYNC_SECS)

    async def until(self, condition: Callable[[], bool], patience: float) -> bool:
        with trio.move_on_after(patience):
            while not condition() and not self.failure:
                self._news = trio.Event()
                await self._news.wait()
        return condition()

    async def _hear(self, update: Update) -> None:
        self.status = update.status
        for event in update.events if update.status.state == "live" else ():
            if isinstance(event, Stored) and self._keys < _MAX_KEYS:
                self.stored[event.rank].update(event.keys)
                self._keys += len(event.keys)
        self._news.set()

    def _fail(self, group: Exception) -> None:
        cause = first_cause(group)
        assert isinstance(cause, ActorFailure)
        self.failure = cause
        self._news.set()
