"""A feed that the worker itself serves as one stream, as over gRPC.

Its server puts each rank's batches in order, and ends the stream rather than leave a gap.
"""

import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, NamedTuple

from actors.runtime.failure import ActorFailure
from actors.runtime.pacing import take_turn
from actors.subscriber.feed import Feed
from actors.subscriber.normaliser import Normaliser
from actors.subscriber.zeromq import free_litter
from messages.config import WorkerSpec
from messages.feed import PublisherStatus
from messages.fleet import WorkerFacts


class EventBatch(NamedTuple):
    rank: int  # by the engine's number
    sent_at: float  # Unix time
    events: list[dict[str, Any]]  # as engines publish them
    has_forerunners: bool  # the engine had published something before what this batch covers
    is_snapshot: bool = False


# Takes a worker, its framework and the seconds to connect in. It fails with `ActorFailure`.
Subscribe = Callable[
    [WorkerSpec, str, float], AbstractAsyncContextManager[AsyncIterator[EventBatch]]
]


class StreamFeed(Feed):
    def __init__(
        self,
        subscribe: Subscribe,
        spec: WorkerSpec,
        facts: WorkerFacts,
        *,
        seed: int = 0,
        block_size: int | None = None,
    ) -> None:
        super().__init__(
            [Normaliser(rank, seed=seed, block_size=block_size) for rank in range(facts.ranks)]
        )
        self._subscribe, self._spec, self._framework = subscribe, spec, facts.framework
        self._first_rank = facts.first_rank
        self._live = False
        self._heard: set[int] = set()
        self._lag_secs = 0.0

    async def run(self, connect_timeout: float) -> None:
        try:
            async with self._subscribe(self._spec, self._framework, connect_timeout) as batches:
                self._live = True
                self._publish([])
                async for batch in batches:
                    await take_turn()
                    self.apply(batch)
                    await self._free_litter()
            raise ActorFailure("lost", "the worker ended its stream of KV events")
        finally:
            for rank in self._ranks:
                rank.clear()
            await self._free_litter()

    def apply(self, batch: EventBatch) -> None:
        number = batch.rank - self._first_rank
        if not 0 <= number < len(self._ranks):
            self._ranks[0].malformed += 1
            self._publish([])
            return
        rank = self._ranks[number]
        if number not in self._heard:
            self._heard.add(number)
            rank.incomplete = batch.has_forerunners
        changes = rank.apply_events(batch.events)
        if batch.is_snapshot:  # it opens with a clear, which says nothing of the engine's cache
            rank.incomplete |= batch.has_forerunners
        lag = time.time() - batch.sent_at
        self._lag_secs = lag if 0 < lag < 86400 else 0.0
        self._publish(changes)

    def status(self) -> PublisherStatus:
        return self._status(
            state="live" if self._live else "connecting",
            heard_ranks=tuple(sorted(self._heard)),
            lag_secs=self._lag_secs,
        )

    async def _free_litter(self) -> None:
        for rank in self._ranks:
            await free_litter(rank)
