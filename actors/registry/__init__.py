"""The registry: publishes the fleet, and starts the actors that each worker and model needs."""

import math
import time
from collections.abc import Callable
from typing import Protocol, assert_never

import structlog
import trio

from actors.registry.roster import Roster
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.address import Address, Reply
from messages.config import Config
from messages.fleet import (
    AddWorker,
    Changed,
    Discovered,
    EditRefusal,
    FeedBlockSize,
    Fleet,
    MergeWorkers,
    RemoveWorker,
    StoredWorker,
    UpdateWorker,
    Worker,
)
from messages.inboxes import RegistryInbox, SupervisorInbox

__all__ = ["WorkerStore", "run_registry"]

log = structlog.get_logger()

# Every reader pays for a snapshot by the size of the fleet, so large fleets get them less often.
_PAUSE_SECS_PER_WORKER = 50e-6

_Edit = AddWorker | UpdateWorker | RemoveWorker
_News = MergeWorkers | Discovered | FeedBlockSize | Changed
_Answers = list[tuple[Reply[Worker | EditRefusal], Worker | EditRefusal]]


class WorkerStore(Protocol):
    """Keeps the workers that were added through the API."""

    async def load(self) -> list[StoredWorker]: ...

    async def save(self, workers: list[StoredWorker]) -> None:
        """Raises OSError."""


async def run_registry(
    inbox: Mailbox[RegistryInbox],
    fleet: Published[Fleet],
    config: Published[Config],
    supervisor: Address[SupervisorInbox],
    reads_cache: Callable[[str], bool],
    store: WorkerStore | None,
) -> None:
    # After a crash the last snapshot still holds every id, address and discovered fact.
    roster, started_at = Roster(fleet.value, reads_cache), time.time()
    roster.configure(config.value.workers)
    loaded = await store.load() if store else []
    for stored in loaded:
        roster.merge(stored, started_at)
    await _save_changes(store, loaded, roster)
    answers: _Answers = []
    merged: list[Reply[None]] = []
    # After a reload, the workers that it drops serve until the listed ones answer, or until then.
    handover_ends = -math.inf
    while True:
        patient = trio.current_time() < handover_ends
        if handover_ends < math.inf and roster.retire(config.value.workers, patient=patient):
            handover_ends = math.inf
        if roster.changed:
            snapshot, orders = roster.commit()
            fleet.publish(snapshot)
            for order in orders:
                supervisor.deliver(order)
        for reply, result in answers:
            answer(reply, result)
        for waiting in merged:
            answer(waiting, None)
        await trio.sleep(_PAUSE_SECS_PER_WORKER * len(fleet.value.workers))

        answers, merged = [], []
        news: list[_News] = []
        with trio.move_on_at(handover_ends) as wait:
            batch = await inbox.batch()
        if wait.cancelled_caught:
            continue
        before = roster.stored(time.time())
        for message in batch:
            if isinstance(message, _Edit):
                answers.append((message.reply, result := _edit(roster, message)))
                if isinstance(result, Worker):
                    roster.record(result, time.time() if config.value.cluster else None)
            else:
                _learn(roster, message, config.value, started_at)
                news.append(message)
                if isinstance(message, MergeWorkers):
                    merged.append(message.reply)
                elif isinstance(message, Changed):
                    handover_ends = trio.current_time() + config.value.health_check_timeout_secs
        if refusal := await _save_changes(store, before, roster):
            # An edit that a restart would forget is refused whole. The cluster keeps its own.
            answers = [(reply, refusal) for reply, _ in answers]
            roster = Roster(fleet.value, reads_cache)
            for item in news:
                _learn(roster, item, config.value, started_at)


async def _save_changes(
    store: WorkerStore | None, before: list[StoredWorker], roster: Roster
) -> EditRefusal | None:
    try:
        if store and (after := roster.stored(time.time())) != before:
            await store.save(after)
    except OSError as error:
        log.error("state file not written", error=str(error))
        return EditRefusal("state_not_saved", f"The state file was not written: {error}")
    return None


def _edit(roster: Roster, message: _Edit) -> Worker | EditRefusal:
    match message:
        case AddWorker():
            return roster.add(message.spec, "api")
        case UpdateWorker():
            return roster.patch(message.worker_id, message.settings, message.draining)
        case RemoveWorker():
            return roster.remove(message.worker_id)


def _learn(roster: Roster, message: _News, config: Config, started_at: float) -> None:
    match message:
        case MergeWorkers():
            for edit in message.edits:
                roster.merge(edit, started_at)
        case Discovered():
            roster.discovered(message.worker_id, message.facts)
        case FeedBlockSize():
            roster.saw_block_size(message.worker_id, message.incarnation, message.block_size)
        case Changed():
            roster.configure(config.workers)
        case _:
            assert_never(message)
