"""The loops around an `Index`: queries, events, upkeep and dumps take turns by the slice."""

from dataclasses import dataclass
from math import inf
from typing import assert_never

import structlog
import trio
from msgspec.structs import replace

from actors.indexer.index import Index
from actors.indexer.table import SLICE_KEYS
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.cache import CacheEvents, Cleared, DumpIndex, HeldBlocks, InspectIndex, Resynchronise
from messages.config import Config
from messages.fleet import Changed, Fleet
from messages.inboxes import IndexerInbox
from messages.routing import MatchKeys, Prompt, Route, Routed

_MESSAGE_WORK = 16  # what any message costs, in keys
_SETTLE_SECS = 1.0  # an idle indexer follows a changing fleet no more often than this
_WARN_EVERY_SECS = 60.0

log = structlog.get_logger()


async def run_indexer(
    model: str,
    queries: Mailbox[IndexerInbox],
    events: Mailbox[CacheEvents],
    fleet: Published[Fleet],
    config: Published[Config],
    selector: Address[Route],
) -> None:
    """With a remote index, its actor stands in as `selector`, and passes the routes on."""
    pools = fleet.value.models.get(model)
    if pools and events.accepted > events.depth:  # a predecessor took events, and they are lost
        for target in pools.targets:
            if target.rank == 0 and target.worker.subscriber:
                target.worker.subscriber.offer(Resynchronise())
    indexer = _Indexer(model, fleet, config, selector)
    with fleet.changes() as new_fleets, config.changes() as new_configs:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(indexer.answer_queries, queries)
            nursery.start_soon(indexer.apply_events, events)
            nursery.start_soon(indexer.keep_tidy)
            nursery.start_soon(indexer.answer_dumps)
            nursery.start_soon(indexer.follow, new_fleets)
            nursery.start_soon(indexer.follow, new_configs)


@dataclass(eq=False)
class _Indexer:
    _model: str
    _fleet: Published[Fleet]
    _config: Published[Config]
    _selector: Address[Route]

    def __post_init__(self) -> None:
        self._index = Index(0)
        self._seen_fleet: Fleet | None = None
        self._seen_config: Config | None = None
        self._dumps = Mailbox[DumpIndex](4)  # when full, the question goes unanswered
        self._nap = trio.CancelScope()

    async def follow(self, changes: Mailbox[Changed]) -> None:
        while True:
            await changes.receive()
            self._wake_by(trio.current_time() + _SETTLE_SECS)

    async def answer_queries(self, queries: Mailbox[IndexerInbox]) -> None:
        while True:
            first = await queries.receive()
            self._catch_up()
            work = self._answer(first)
            for query in queries.pending() if work < SLICE_KEYS else ():
                work += self._answer(query)
                if work >= SLICE_KEYS:
                    break
            self._wake_by(self._index.tidy_at())

    async def apply_events(self, events: Mailbox[CacheEvents]) -> None:
        while True:
            work = await self._apply(await events.receive(), 0)
            for batch in events.pending():
                work = await self._apply(batch, work)
            self._wake_by(self._index.tidy_at())

    async def keep_tidy(self) -> None:
        index = self._index
        warned_at, reported = -inf, 0
        while True:
            self._catch_up()
            now = trio.current_time()
            index.tidy(now)
            if index.shed_blocks > reported and now >= warned_at + _WARN_EVERY_SECS:
                log.warning(
                    "index is over its memory budget; raise index_memory_mb",
                    model=self._model,
                    budget_bytes=index.budget_bytes,
                    shed_blocks=index.shed_blocks,
                )
                warned_at, reported = now, index.shed_blocks
            if (due := index.tidy_at()) <= now:
                await trio.lowlevel.checkpoint()
            else:
                with trio.CancelScope(deadline=due) as self._nap:
                    await trio.sleep_forever()

    async def answer_dumps(self) -> None:
        while True:
            question = await self._dumps.receive()
            held: list[HeldBlocks] = []
            for _ in self._index.dump(held, question.max_blocks):
                await trio.lowlevel.checkpoint()
            answer(question.reply, held)

    def _answer(self, query: IndexerInbox) -> int:
        """Returns the work that it took, in keys."""
        match query:
            case Route():
                if self._model not in self._fleet.value.models:
                    self._selector.deliver(query)
                    return _MESSAGE_WORK
                prompt = query.request.prompt
                self._selector.deliver(replace(query, overlaps=self._index.match(prompt)))
                looked_up = len(prompt.rough) + sum(map(len, prompt.chains.values()))
                return _MESSAGE_WORK + looked_up // 8
            case MatchKeys():
                prompts = (Prompt(tokens=0, chains=chains) for chains in query.prompts)
                answer(query.reply, list(map(self._index.match, prompts)))
                return SLICE_KEYS
            case Routed():
                self._index.record(query)
                if query.shed_blocks:
                    self._wake_by(-inf)  # to warn of it
                return sum(_MESSAGE_WORK * (1 + len(each.evicted)) for each in query.changes)
            case InspectIndex():
                answer(query.reply, self._index.status(self._model))
            case DumpIndex():
                self._dumps.offer(query)
            case _:
                assert_never(query)
        return _MESSAGE_WORK

    async def _apply(self, batch: CacheEvents, work: int) -> int:
        """Carries on a slice that has done `work` already, and returns where the last one got."""
        self._catch_up()
        for whole in batch.events:
            parts = [whole]
            if not isinstance(whole, Cleared) and len(whole.keys) > SLICE_KEYS:
                starts = range(0, len(whole.keys), SLICE_KEYS)
                parts = [replace(whole, keys=whole.keys[at : at + SLICE_KEYS]) for at in starts]
            for event in parts:
                self._index.apply(batch.worker_id, batch.incarnation, event)
                work += _MESSAGE_WORK + event.size
                if work >= SLICE_KEYS:
                    work = 0
                    self._wake_by(self._index.tidy_at())
                    await trio.lowlevel.checkpoint()
                    self._catch_up()
        return work

    def _catch_up(self) -> None:
        fleet, config = self._fleet.value, self._config.value
        if fleet is self._seen_fleet and config is self._seen_config:
            return
        self._seen_fleet, self._seen_config = fleet, config
        indexers = sum(pools.indexer is not None for pools in fleet.models.values())
        self._index.budget_bytes = config.index_memory_mb * 2**20 // max(1, indexers)
        if pools := fleet.models.get(self._model):  # else it returns soon, or this actor is stopped
            self._index.follow(pools.targets)

    def _wake_by(self, due: float) -> None:
        if due < self._nap.deadline:
            self._nap.deadline = due
