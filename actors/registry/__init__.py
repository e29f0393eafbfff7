"""The registry: publishes the fleet, and starts the actors that each worker and model needs."""

import time
from typing import Any, Protocol, assert_never

import structlog
import trio

from actors.mailbox import Mailbox, Published, answer
from actors.registry.roster import Children, Roster
from messages.address import Address, Reply
from messages.config import Config
from messages.fleet import (
    AddWorker,
    Changed,
    Discovered,
    FeedBlockSize,
    Fleet,
    MergeWorkers,
    RegistryMessage,
    Rejected,
    RemoveWorker,
    StoredWorker,
    UpdateWorker,
    Worker,
)
from messages.supervision import SupervisorMessage

__all__ = ["WorkerStore", "run_registry"]

log = structlog.get_logger()

# Every reader pays for a snapshot by the size of the fleet, so large fleets get them less often.
_PAUSE_SECS_PER_WORKER = 50e-6

_Edit = AddWorker | UpdateWorker | RemoveWorker
_News = MergeWorkers | Discovered | FeedBlockSize | Changed
_Answers = list[tuple[Reply[Any], Worker | Rejected | None]]


class WorkerStore(Protocol):
    """Keeps the workers that were added through the API."""

    async def load(self) -> list[StoredWorker]: ...

    async def save(self, workers: list[StoredWorker]) -> None:
        """Raises OSError."""


async def run_registry(
    inbox: Mailbox[RegistryMessage],
    fleet: Published[Fleet],
    config: Published[Config],
    supervisor: Address[SupervisorMessage],
    children: Children,
    store: WorkerStore | None,
) -> None:
    # After a crash the last snapshot still holds every id, address and discovered fact.
    roster, started_at = Roster(fleet.value, children), time.time()
    roster.configure(config.value.workers)
    for stored in await store.load() if store else ():
        roster.merge(stored, started_at)
    answers: _Answers = []
    while True:
        if roster.changed:
            snapshot, orders = roster.commit()
            fleet.publish(snapshot)
            for order in orders:
                supervisor.deliver(order)
        for reply, result in answers:
            answer(reply, result)
        await trio.sleep(_PAUSE_SECS_PER_WORKER * len(fleet.value.workers))

        answers = []
        news: list[_News] = []
        for message in await inbox.batch():
            if isinstance(message, _Edit):
                answers.append((message.reply, result := _edit(roster, message)))
                if isinstance(result, Worker):
                    roster.record(result, time.time() if config.value.cluster else None)
            else:
                _learn(roster, message, config.value, started_at)
                news.append(message)
                if isinstance(message, MergeWorkers):
                    answers.append((message.reply, None))
        if all(isinstance(result, Rejected) for _, result in answers):
            continue
        edits = roster.stored(time.time())
        try:
            if store:
                await store.save(edits)
        except OSError as error:
            # An edit that a restart would forget is refused whole. The cluster keeps its own.
            log.error("state file not written", error=str(error))
            refusal = Rejected("state_not_saved", f"The state file was not written: {error}")
            answers = [(reply, result and refusal) for reply, result in answers]
            roster = Roster(fleet.value, children)
            for item in news:
                _learn(roster, item, config.value, started_at)


def _edit(roster: Roster, message: _Edit) -> Worker | Rejected:
    match message:
        case AddWorker():
            return roster.add(message.spec, "api")
        case UpdateWorker():
            return roster.update(message.worker_id, message.spec, message.draining)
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
