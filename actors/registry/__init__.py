"""The registry: publishes the fleet, and starts the actors that each worker and model needs."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, assert_never

import structlog
import trio

from actors.registry import api_edits
from actors.registry.roster import Roster
from actors.registry.sources import Listed, WorkerSource, listed_by, relisted
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.address import Address, Reply
from messages.config import Config
from messages.fleet import (
    Changed,
    Discovered,
    EditRefusal,
    FeedShape,
    Fleet,
    Identities,
    MergeWorkers,
    Origin,
    RemoteFeed,
    StoredWorker,
    Worker,
)
from messages.inboxes import RegistryInbox, SupervisorInbox

__all__ = ["Registry", "WorkerSource", "WorkerStore"]

log = structlog.get_logger()

# Every reader pays for a snapshot by the size of the fleet, so large fleets get them less often.
_PAUSE_SECS_PER_WORKER = 50e-6
_DISCOVERY_HANDOVER_SECS = 1.0
_AWAITED_SECS = 60.0  # and for as long as some source has yet to answer
_SAVE_AGAIN_SECS = 5.0

_Answers = list[tuple[Reply[Worker | EditRefusal], Worker | EditRefusal]]


class _News(NamedTuple):
    listed: list[Listed]  # only the entries that have changed
    reloaded: bool


class WorkerStore(Protocol):
    """Keeps the workers that were added through the API, and every worker's identity."""

    identities: Identities  # as last loaded or saved

    async def load(self) -> list[StoredWorker]: ...

    async def save(self, workers: list[StoredWorker], identities: Identities) -> None:
        """Raises OSError."""


@dataclass(eq=False)
class Registry:
    _inbox: Mailbox[RegistryInbox]
    _fleet: Published[Fleet]
    _config: Published[Config]
    _supervisor: Address[SupervisorInbox]
    _reads_cache: Callable[[str], bool]
    _sources: Sequence[WorkerSource]  # a reload may change it, and then `Changed` arrives
    _store: WorkerStore | None
    _handing_over: Callable[[], bool]  # to a successor, which deals the ids and writes the file
    _remote_index_secs: float = 0.0

    async def run(self) -> None:
        await self._start()
        answers: _Answers = []
        batch: list[RegistryInbox] = []
        while True:
            if self._roster.changed:
                snapshot, orders = self._roster.commit(time.time())
                self._fleet.publish(snapshot)
                for order in orders:
                    self._supervisor.deliver(order)
            for reply, result in answers:
                answer(reply, result)
            for message in batch:
                if isinstance(message, MergeWorkers):
                    answer(message.reply, None)
            await trio.sleep(_PAUSE_SECS_PER_WORKER * len(self._fleet.value.workers))
            batch = []
            with trio.move_on_at(self._next_duty()):
                batch += await self._inbox.batch()
            answers = await self._handle(batch)

    async def _start(self) -> None:
        # After a crash the last snapshot still holds every id, address and discovered fact.
        self._roster, self._started_at = self._last_roster(), time.time()
        self._awaited_until = trio.current_time() + _AWAITED_SECS
        self._save_at = math.inf
        loaded = await self._store.load() if self._store else []
        if self._store:
            self._roster.resume(self._store.identities)
        self._listed: dict[str, Listed] = {}
        self._followed: Config | None = None
        # The workers that a source drops serve until its listed ones answer, or until then.
        self._handovers: dict[Origin, float] = {}
        self._follow(self._relist())
        for stored in loaded:
            api_edits.merge(self._roster, stored, self._started_at)
        self._retire()
        await self._save(loaded)

    def _last_roster(self) -> Roster:
        return Roster(self._fleet.value, self._reads_cache, self._remote_index_secs)

    def _next_duty(self) -> float:
        awaiting = self._roster.awaited and self._awaited_until > trio.current_time()
        awaited_until = self._awaited_until if awaiting else math.inf
        return min(self._save_at, awaited_until, *self._handovers.values())

    async def _handle(self, batch: list[RegistryInbox]) -> _Answers:
        fresh = self._relist() if any(isinstance(each, Changed) for each in batch) else None
        before = self._roster.stored(time.time())
        self._learn(batch, fresh)
        now = time.time() if self._config.value.cluster else None
        answers = [
            (edit.reply, api_edits.apply(self._roster, edit, now))
            for edit in batch
            if isinstance(edit, api_edits.Edit)
        ]
        if refusal := await self._save(before):
            # An edit that a restart would forget is refused whole. The cluster keeps its own.
            answers = [(reply, refusal) for reply, _ in answers]
            self._roster = self._last_roster()
            self._learn(batch, fresh)
        if self._retire():
            await self._save(self._roster.stored(time.time()))
        return answers

    def _relist(self) -> _News:
        config, now = self._config.value, trio.current_time()
        reloaded, self._followed = config is not self._followed, config
        listed = listed_by(self._sources, config.workers)
        self._states = {source.state for source in self._sources}  # as of these very lists
        if self._handing_over():  # take no news that would add a worker
            known = {url: each for url, each in listed.items() if self._roster.find(url)}
            listed = {url: each for url, each in self._listed.items() if url in listed} | known
        for origin in {worker.origin for worker in self._fleet.value.workers.values()} - {"api"}:
            if origin != "config":
                self._handovers.setdefault(origin, now + _DISCOVERY_HANDOVER_SECS)
            elif reloaded:
                self._handovers[origin] = now + config.health_check_timeout_secs
        before, self._listed = self._listed, listed
        return _News(relisted(before, listed, reloaded), reloaded)

    def _follow(self, news: _News) -> None:
        if news.reloaded:
            self._roster.follow_policies()
        for worker in self._roster.follow(news.listed):
            api_edits.hand_over(self._roster, worker)

    def _learn(self, batch: list[RegistryInbox], fresh: _News | None) -> None:
        """All but the API's edits, which alone can be refused."""
        roster = self._roster
        if fresh is not None:
            self._follow(fresh)
        for message in batch:
            match message:
                case MergeWorkers():
                    for edit in message.edits:  # the cluster offers a skipped one again
                        if edit.kind != "added" or not self._handing_over():
                            api_edits.merge(roster, edit, self._started_at)
                case Discovered():
                    roster.discovered(message.worker_id, message.facts)
                case FeedShape():
                    roster.saw_feed_shape(message)
                case RemoteFeed():
                    roster.saw_remote_feed(message.worker_id, message.exists)
                case _:
                    if not isinstance(message, api_edits.Edit | Changed):
                        assert_never(message)

    def _retire(self) -> bool:
        """Let go of the workers that no source lists. True if that may have changed any."""
        now, states = trio.current_time(), self._states
        handovers, awaited = len(self._handovers), self._roster.awaited
        for origin, ends in list(self._handovers.items()):
            if now < ends and "starting" in states:
                continue  # a new source may list them
            if self._roster.retire(self._listed, {origin}, patient=now < ends):
                del self._handovers[origin]
        if awaited and now >= self._awaited_until and states <= {"live"}:
            self._roster.stop_awaiting()
        return len(self._handovers) < handovers or self._roster.awaited is not awaited

    async def _save(self, before: list[StoredWorker]) -> EditRefusal | None:
        """Identities that cannot be written refuse nothing, so a full disk stops no drain."""
        failed_before, self._save_at = self._save_at < math.inf, math.inf
        if not self._store:
            return None
        if self._handing_over():  # if that fails, the file is ours again
            self._save_at = trio.current_time() + _SAVE_AGAIN_SECS
            return None
        edits, identities = self._roster.stored(time.time()), self._roster.identities()
        try:
            if failed_before or edits != before or identities != self._store.identities:
                await self._store.save(edits, identities)
        except OSError as error:
            if edits != before or not failed_before:
                log.error("state file not written", error=str(error))
            self._save_at = trio.current_time() + _SAVE_AGAIN_SECS
            if edits != before:
                return EditRefusal("state_not_saved", f"The state file was not written: {error}")
        return None
