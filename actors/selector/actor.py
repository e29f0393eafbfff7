"""The loop around the selector's state."""

import math
from collections.abc import Sequence

import trio

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from actors.selector.admission.admission import FAILED
from actors.selector.replicas.succession import Succession
from actors.selector.state import Selector
from messages.address import Address
from messages.cluster import Membership
from messages.config import Config
from messages.fleet import Fleet
from messages.inboxes import SelectorInbox
from messages.routing import Announce, Route


async def run_selector(
    inbox: Mailbox[SelectorInbox],
    fleet: Published[Fleet],
    config: Published[Config],
    callers: Sequence[Address[Announce]],
    succession: Succession,
    seed: int | None = None,
    membership: Membership | None = None,
) -> None:
    selector = Selector(config.value, seed, succession, membership)
    selector.follow(fleet.value, config.value, trio.current_time())
    if inbox.accepted > inbox.depth:  # an earlier selector took messages
        selector.recover(callers, trio.current_time())
    message = None
    try:
        while True:
            if selector.due_at == math.inf:
                batch = await inbox.batch()
            else:
                batch = inbox.pending()  # or work that is always due would starve the inbox
                with trio.move_on_at(selector.due_at):
                    batch = await inbox.batch()
            now = trio.current_time()
            selector.follow(fleet.value, config.value, now)
            for message in batch:
                selector.handle(message, now)
            message = None
            selector.settle(now)
    finally:
        selector.abandon()
        if isinstance(message, Route):  # offered again, it would crash the next selector too
            answer(message.reply, FAILED)
