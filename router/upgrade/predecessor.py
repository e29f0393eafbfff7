"""The new daemon's side: what it inherits from the one that started it."""

import os
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec
import trio
from msgspec.structs import replace

from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import Fleet, MergeWorkers
from messages.upgrade import Handover, Inheritance, TakeDebts, TokenDebt
from router.config.access import is_open_unasked
from router.gateway.report.tallies import Reports
from router.http.client import HttpClient, HttpError
from router.process import systemd
from router.process.stand_in import StandIn
from router.storage.state_file import restored
from router.tree import Core
from router.upgrade.handover import INHERITANCE_VARIABLE, MERGE_SECS, HandoverLink, UpgradeError

_SHARE_FOR_READINESS = 0.8  # of the upgrade's time; then this daemon gives up, and says why


class Predecessor:
    def __init__(self, inheritance: Inheritance) -> None:
        self.socket_activated = inheritance.socket_activated
        self.sockets = {
            name: list(map(_inherited, port)) for name, port in inheritance.sockets.items()
        }
        self.was_ready = inheritance.was_ready
        self._had_keys = inheritance.had_keys
        self._give_up_at = time.monotonic() + inheritance.timeout_secs * _SHARE_FOR_READINESS
        self._link = HandoverLink(_inherited(inheritance.link))
        self._stand_in: StandIn | None = None
        self._bindings_arrived = trio.Event()
        self._tells_memories, self._memories_arrived = inheritance.tells_memories, trio.Event()
        self._charged: dict[str, int] | None = None  # by key, as it last said

    @classmethod
    def find(cls) -> Self | None:
        text = os.environ.pop(INHERITANCE_VARIABLE, None)
        return cls(msgspec.json.decode(text, type=Inheritance)) if text else None

    def detach(self) -> None:
        """Under systemd this forks, so call it before any thread or event loop is running."""
        if systemd.is_listening():
            self._stand_in = StandIn.leave_behind()

    @property
    def secs_left(self) -> float:
        return max(self._give_up_at - time.monotonic(), 0.0)

    async def has_keys(self, gateway_url: str, config: Config) -> bool:
        """If it has not said, its gateway tells. One that does not answer is taken to have some."""
        if self._had_keys is not None or not is_open_unasked(config):  # then it does not matter
            return bool(self._had_keys)
        trusting = replace(config, ca_cert_path=config.ca_cert_path or config.tls_cert_path)
        with suppress(HttpError):
            client, url = HttpClient(Published(trusting)), f"{gateway_url}/v1/responses/none"
            reply = await client.fetch("GET", url, headers={"connection": "close"}, timeout=10)
            return reply.status == 401
        return True

    async def first_fleet(self) -> Fleet:
        """For the registry to start from, so that every worker keeps its id."""
        with trio.move_on_after(MERGE_SECS):
            known = (await self._link.peek()).identities
            return Fleet(next_worker_id=known.next_id, awaited=known.by_url) if known else Fleet()
        raise UpgradeError("the old daemon did not say which workers it has")

    async def inherit(
        self, core: Core, reports: Reports, task_status: trio.TaskStatus[None]
    ) -> None:
        """It has started once the workers and the bindings are here."""

        async def listen() -> None:
            await self._link.run(core.selector, partial(self._hear, core, reports))
            if not self._link.stepped.is_set():
                raise UpgradeError("the old daemon ended before it had handed over")
            nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            with trio.move_on_after(MERGE_SECS):
                await self._bindings_arrived.wait()
            task_status.started()
            await self._link.stepped.wait()
            with core.config.changes() as changes:
                while True:  # the old daemon still answers on the connections that it has
                    self._link.say(Handover(keys=msgspec.to_builtins(core.config.value.keys)))
                    await changes.receive()

    async def recollect(self) -> None:
        """Ask as late as can be. What has not come in time still comes, after the take-over."""
        if self._tells_memories:
            self._link.say(Handover(recollection="asked"))
            with trio.move_on_after(min(MERGE_SECS, self.secs_left)):
                await self._memories_arrived.wait()

    async def take_over(self, unready_reason: str | None) -> None:
        if unready_reason and self.was_ready:
            raise UpgradeError(f"not taking over from a daemon that is ready: {unready_reason}")
        self._link.say(Handover(step="ready", pid=os.getpid()))
        await self._link.stepped.wait()  # the other has the deadline
        if self._stand_in:
            await self._stand_in.dismiss()

    async def wait_until_gone(self) -> None:
        await self._link.ended.wait()

    async def _hear(self, core: Core, reports: Reports, line: Handover) -> None:
        if line.workers:
            edits = [restored(each, "the old daemon's worker") for each in line.workers]
            await ask(core.registry, partial(MergeWorkers, edits), MERGE_SECS)
        if line.bindings and line.bindings.complete:
            self._bindings_arrived.set()
        for piece in line.memories:
            with suppress(ValueError):
                await core.memories.give(core.memories.unseal(piece))
        if line.recollection:
            self._memories_arrived.set()
        if line.usage:
            reports.inherited = line.usage.token_counts
            core.limiter.deliver(TakeDebts(self._news_in(line.usage.debts)))
        if line.reload:
            signal.raise_signal(signal.SIGHUP)

    def _news_in(self, debts: list[TokenDebt]) -> list[TokenDebt]:
        """With only what was charged since the last report. The first has it all in `owed`."""
        now = {each.key_name: each.charged for each in debts}
        before, self._charged = now if self._charged is None else self._charged, now
        return [
            replace(each, charged=max(each.charged - before.get(each.key_name, 0), 0))
            for each in debts
        ]


def _inherited(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
