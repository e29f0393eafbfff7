"""Holds each client key to its limits: requests a second, open requests and tokens a minute.

A crash forgets the counts. Tickets that it no longer knows are ignored, so none goes negative.
"""

import math
from collections.abc import Iterable
from typing import assert_never

import trio

from actors.limiter.accounts import KeyAccounts
from actors.limiter.debts import debts_of, take_debts
from actors.limiter.sharing import SharedLimits
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.cluster import ClusterStatus, HeardOfKeys, KeyReport
from messages.config import Config
from messages.inboxes import LimiterInbox
from messages.limits import Enter, Leave, Reserve
from messages.upgrade import InspectDebts, TakeDebts

__all__ = ["Limits", "run_limiter"]


async def run_limiter(
    inbox: Mailbox[LimiterInbox],
    config: Published[Config],
    cluster: Published[ClusterStatus] | None,
    outbox: Address[KeyReport],
    seed: int,
) -> None:
    limits, configured = KeyAccounts(), None
    shared = SharedLimits(limits, seed)
    while True:
        messages: Iterable[LimiterInbox] = ()
        with trio.move_on_at(shared.due_at if cluster else math.inf):
            messages = await inbox.batch()
        now, is_shared = trio.current_time(), bool(cluster and cluster.value.state == "live")
        if configured is not config.value:
            configured = config.value
            limits.configure(configured.client_keys, now)
            shared.configure(configured.client_keys)
        for message in messages:
            match message:
                case Enter() | Reserve():
                    if not is_shared:
                        answer(message.reply, limits.admit(message, now))
                    elif limited := shared.claim(message, now):
                        answer(message.reply, limited)
                case Leave():
                    shared.withdraw(message.ticket)
                    limits.leave(message, now)
                case HeardOfKeys():
                    for claim in shared.hear(message, now):
                        answer(claim.reply, limits.admit(claim, now))
                case InspectDebts():
                    answer(message.reply, debts_of(limits, now, in_cluster=bool(cluster)))
                case TakeDebts():
                    take_debts(limits, message.debts, now)
                case _:
                    assert_never(message)
        if cluster:
            for claim in shared.overdue(now, is_shared):
                answer(claim.reply, limits.admit(claim, now))
            if (report := shared.report(now)) and is_shared:
                outbox.offer(report)
