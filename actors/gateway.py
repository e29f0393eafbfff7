"""The gateway's inbox. Its requests ask for bookings themselves; this answers for all of them."""

from typing import Protocol, assert_never

from actors.attempt import Caller
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from messages.inboxes import GatewayInbox
from messages.routing import Abandon, Announce, InspectSilence


class Connections(Protocol):
    """The gateway's connections to workers."""

    def abandon(self, worker: str, reason: str) -> None:
        """Fail the requests that still await this worker's response, so that they are retried."""

    def silent_secs(self, worker: str) -> float | None:
        """How long ago any open response from this worker brought a byte; None without one."""


async def run_gateway_inbox(
    inbox: Mailbox[GatewayInbox], caller: Caller, connections: Connections | None
) -> None:
    while True:
        match message := await inbox.receive():
            case Announce():
                caller.announce()
            case Abandon():
                if connections:
                    connections.abandon(message.worker_url, message.reason)
            case InspectSilence():
                silence = connections.silent_secs(message.worker_url) if connections else None
                answer(message.reply, silence)
            case _:
                assert_never(message)
