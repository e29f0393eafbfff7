"""The gateway's inbox. Its requests ask for bookings themselves; this answers for all of them."""

import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Protocol, assert_never

import trio

from actors.attempt import Caller
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer, ask_each
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.fleet import Fleet
from messages.inboxes import GatewayInbox
from messages.requests import MoveCause
from messages.routing import Abandon, Announce, InspectSilence, Vacate

_ANSWER_SECS = 0.5
_VACATE_EVERY_SECS = 0.5


class WorkerConnections(Protocol):
    """The gateway's connections to workers."""

    def abandon(self, worker: str, reason: str) -> None:
        """Fail the requests that await this worker's response, if they can be retried elsewhere."""

    def move(self, worker: str, cause: MoveCause) -> None:
        """Ask its begun streams to go on elsewhere."""

    def silent_secs(self, worker: str) -> float | None:
        """How long ago any open response from this worker brought a byte; None without one."""


Processes = Mapping[int, Address[Abandon | Vacate | InspectSilence]]


async def run_gateway_inbox(
    inbox: Mailbox[GatewayInbox],
    caller: Caller,
    connections: WorkerConnections | None,
    processes: Processes,
) -> None:
    """Where gateway `processes` hold the connections, it passes the questions on to them."""
    async with trio.open_nursery() as nursery:
        while True:
            match message := await inbox.receive():
                case Announce():
                    caller.announce()
                case Abandon():
                    if connections:
                        connections.abandon(message.worker_url, message.reason)
                    for process in processes.values():
                        process.deliver(message)
                case Vacate():
                    if connections:
                        connections.move(message.worker_url, "drain")
                    for process in processes.values():
                        process.offer(message)
                case InspectSilence():
                    if connections:
                        answer(message.reply, connections.silent_secs(message.worker_url))
                    else:
                        nursery.start_soon(_answer_shortest_silence, message, processes)
                case _:
                    assert_never(message)


async def keep_vacating(fleet: Published[Fleet], gateway: Address[Vacate]) -> None:
    """Repeats the order to move for as long as an operator or a source wants it."""
    with fleet.changes() as changes:
        while True:
            leaving = [w for w in fleet.value.workers.values() if w.is_vacated(math.inf)]
            for worker in leaving:
                if worker.is_vacated(time.time()):
                    gateway.offer(Vacate(worker.url))
            await (trio.sleep(_VACATE_EVERY_SECS) if leaving else changes.receive())


async def _answer_shortest_silence(question: InspectSilence, processes: Processes) -> None:
    again = partial(InspectSilence, question.worker_url)
    silences: dict[int, float | None] = await ask_each(processes, again, _ANSWER_SECS)
    answer(question.reply, min((x for x in silences.values() if x is not None), default=None))
