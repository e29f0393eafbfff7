"""The ledger: keeps on disk who owns each stored response, and what tokens each key owes."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Protocol, assert_never

import trio

from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, answer, ask
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.cluster import Bound
from messages.config import Config
from messages.fleet import MergeWorkers
from messages.inboxes import LedgerInbox, LimiterInbox, RegistryInbox, SelectorInbox
from messages.upgrade import (
    InspectDebts,
    ShareBindings,
    SharedBindings,
    SyncLedger,
    TakeBindings,
    TakeDebts,
    TokenDebt,
)

_REGISTRY_SECS = 60.0
_DEBTS_EVERY_SECS = 5.0
_PAUSE_SECS = 0.05  # so that one write serves many responses
_MESSAGES_A_WRITE = 65536


class LedgerStore(Protocol):
    """Its calls block, and fail with `ActorFailure`. `limit` is the most owners to keep."""

    def load(self, limit: int) -> tuple[list[Bound], list[TokenDebt]]: ...

    def save(self, owners: list[Bound], debts: list[TokenDebt] | None, limit: int) -> None: ...


async def run_ledger(
    inbox: Mailbox[LedgerInbox],
    store: LedgerStore,
    config: Published[Config],
    registry: Address[RegistryInbox],
    selector: Address[SelectorInbox],
    limiter: Address[LimiterInbox],
) -> None:
    # Once the registry has answered, the selector knows the workers that the owners name.
    await ask(registry, partial(MergeWorkers, []), _REGISTRY_SECS)
    selector.deliver(ShareBindings(inbox, ("response",)))  # after a crash, all of them again
    owners, saved_debts = await trio.to_thread.run_sync(store.load, config.value.max_sessions)
    selector.deliver(TakeBindings(owners, inbox))
    limiter.deliver(TakeDebts(saved_debts))
    debts_due_at = trio.current_time() + _DEBTS_EVERY_SECS
    while True:
        messages: Iterable[LedgerInbox] = ()
        with trio.move_on_at(debts_due_at):
            messages = [await inbox.receive(), *inbox.pending(_MESSAGES_A_WRITE)]
        owners, waiting, debts = [], [], None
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
                if (owed := [each for each in every if each.owed]) or saved_debts:
                    debts = saved_debts = owed
        if owners or debts is not None:
            await trio.to_thread.run_sync(store.save, owners, debts, config.value.max_sessions)
        for reply in waiting:
            answer(reply, None)
        await trio.sleep(_PAUSE_SECS)
