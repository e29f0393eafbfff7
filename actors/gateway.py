"""The gateway's inbox. Its requests ask for bookings themselves; this answers for all of them."""

from collections.abc import Mapping
from functools import partial
from typing import Protocol, assert_never

import trio

from actors.attempt import Caller
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer, ask_each
from messages.address import Address
from messages.inboxes import GatewayInbox
from messages.routing import Abandon, Announce, InspectSilence

_ANSWER_SECS = 0.5


class WorkerConnections(Protocol):
    """The gateway's connections to workers."""

    def abandon(self, worker: str, reason: str) -> None:
        """Fail the requests that await this worker's response, if they can be retried elsewhere."""

    def silent_secs(self, worker: str) -> float | None:
        """How long ago any open response from this worker brought a byte; None without one."""


Processes = Mapping[int, Address[Abandon | InspectSilence]]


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
                case InspectSilence():
                    if connections:
                        answer(message.reply, connections.silent_secs(message.worker_url))
                    else:
                        nursery.start_soon(_answer_shortest_silence, message, processes)
                case _:
                    assert_never(message)


async def _answer_shortest_silence(question: InspectSilence, processes: Processes) -> None:
    again = partial(InspectSilence, question.worker_url)
    silences: dict[int, float | None] = await ask_each(processes, again, _ANSWER_SECS)
    answer(question.reply, min((x for x in silences.values() if x is not None), default=None))
