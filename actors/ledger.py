"""The ledger: keeps on disk who owns each stored response, and what tokens each key owes."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol, assert_never

import trio

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, answer, ask
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.cluster import Bound
from messages.config import Config
from messages.inboxes import LedgerInbox, LimiterInbox, SelectorInbox
from messages.upgrade import (
    InspectDebts,
    ShareBindings,
    SharedBindings,
    SyncLedger,
    TakeBindings,
    TakeDebts,
    TokenDebt,
)

_DEBTS_EVERY_SECS = 5.0
_PAUSE_SECS = 0.05  # so that one write serves many responses
_MESSAGES_A_WRITE = 65536


class LedgerStore(Protocol):
    """Its calls block, and fail with `ActorFailure`. `limit` is the most owners to keep."""

    def load(self, limit: int) -> tuple[list[Bound], list[TokenDebt]]: ...

    def save(self, owners: list[Bound], debts: list[TokenDebt], limit: int) -> None: ...


async def run_ledger(
    inbox: Mailbox[LedgerInbox],
    store: LedgerStore,
    config: Published[Config],
    selector: Address[SelectorInbox],
    limiter: Address[LimiterInbox],
) -> None:
    selector.deliver(ShareBindings(inbox, ("response",)))  # after a crash, all of them again
    owners, debts = await trio.to_thread.run_sync(store.load, config.value.max_sessions)
    selector.deliver(TakeBindings(owners, inbox))
    limiter.deliver(TakeDebts(debts))
    debts_due_at = trio.current_time() + _DEBTS_EVERY_SECS
    while True:
        messages: Iterable[LedgerInbox] = ()
        with trio.move_on_at(debts_due_at):
            messages = [await inbox.receive(), *inbox.pending(_MESSAGES_A_WRITE)]
        owners, waiting, debts = [], [], []
        for message in messages:
            match message:
                case SharedBindings():
                    owners += message.bound
                case SyncLedger():
                    waiting.append(message.reply)
                case _:
                    assert_never(message)
        if waiting or trio.current_time() >= debts_due_at:
            debts_due_at = trio.current_time() + _DEBTS_EVERY_SECS
            with suppress(NoAnswer):
                every: list[TokenDebt] = await ask(limiter, InspectDebts)
                debts = [each for each in every if each.owed]
        try:
            if owners or debts:
                await trio.to_thread.run_sync(store.save, owners, debts, config.value.max_sessions)
        finally:  # a daemon that is stopping gains nothing by waiting for another try
            for reply in waiting:
                answer(reply, None)
        await trio.sleep(_PAUSE_SECS)
