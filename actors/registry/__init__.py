"""The registry: publishes the fleet, and starts the actors that each worker and model needs."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, assert_never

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
    FeedBlockSize,
    Fleet,
    MergeWorkers,
    RemoteFeed,
    StoredWorker,
    Worker,
)
from messages.inboxes import RegistryInbox, SupervisorInbox

__all__ = ["WorkerSource", "WorkerStore", "run_registry"]

log = structlog.get_logger()

# Every reader pays for a snapshot by the size of the fleet, so large fleets get them less often.
_PAUSE_SECS_PER_WORKER = 50e-6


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
    sources: Sequence[WorkerSource],
    store: WorkerStore | None,
    remote_index_secs: float = 0.0,
) -> None:
    # After a crash the last snapshot still holds every id, address and discovered fact.
    roster, started_at = Roster(fleet.value, reads_cache, remote_index_secs), time.time()
    listed, origins = listed_by(sources), {source.origin for source in sources}
    _follow(roster, listed.values())
    loaded = await store.load() if store else []
    for stored in loaded:
        api_edits.merge(roster, stored, started_at)
    await _save_changes(store, loaded, roster)
    answers: list[tuple[Reply[Worker | EditRefusal], Worker | EditRefusal]] = []
    merged: list[Reply[None]] = []
    # The workers that a source drops serve until the listed ones answer, or until then.
    handover_ends = -math.inf
    while True:
        patient = trio.current_time() < handover_ends
        if handover_ends < math.inf and roster.retire(listed, origins, patient=patient):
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

        answers = []
        batch: list[RegistryInbox] = []
        with trio.move_on_at(handover_ends):
            batch += await inbox.batch()
        fresh = []
        if any(isinstance(message, Changed) for message in batch):
            fresh = relisted(listed, listed := listed_by(sources))
            handover_ends = trio.current_time() + config.value.health_check_timeout_secs
        before = roster.stored(time.time())
        _learn(roster, batch, fresh, started_at)
        for edit in batch:
            if isinstance(edit, api_edits.Edit):
                now = time.time() if config.value.cluster else None
                answers.append((edit.reply, api_edits.apply(roster, edit, now)))
        if refusal := await _save_changes(store, before, roster):
            # An edit that a restart would forget is refused whole. The cluster keeps its own.
            answers = [(reply, refusal) for reply, _ in answers]
            roster = Roster(fleet.value, reads_cache, remote_index_secs)
            _learn(roster, batch, fresh, started_at)
        merged = [each.reply for each in batch if isinstance(each, MergeWorkers)]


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


def _learn(
    roster: Roster, batch: list[RegistryInbox], fresh: list[Listed], started_at: float
) -> None:
    """All but the API's edits, which alone can be refused."""
    for message in batch:
        match message:
            case MergeWorkers():
                for edit in message.edits:
                    api_edits.merge(roster, edit, started_at)
            case Discovered():
                roster.discovered(message.worker_id, message.facts)
            case FeedBlockSize():
                roster.saw_block_size(message.worker_id, message.incarnation, message.block_size)
            case RemoteFeed():
                roster.saw_remote_feed(message.worker_id, message.exists)
            case Changed():
                _follow(roster, fresh)
            case _:
                if not isinstance(message, api_edits.Edit):
                    assert_never(message)


def _follow(roster: Roster, listed: Iterable[Listed]) -> None:
    for worker in roster.follow(listed):
        api_edits.hand_over(roster, worker)
