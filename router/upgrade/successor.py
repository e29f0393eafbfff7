"""The old daemon's side: it starts the new one, and then tells it what its last requests use."""

import os
import signal
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec
import structlog
import trio
from msgspec.structs import replace

from actors.registry.roster import identities_of
from actors.runtime.replies import NoAnswer, ask
from messages.config import ClientKey
from messages.fleet import MergeWorkers
from messages.memory import Audience
from messages.upgrade import Handover, Inheritance, InspectDebts, KeyUsage
from router.gateway.report.tallies import Reports
from router.process import systemd
from router.process.listeners import Port
from router.process.token_counts import FAMILIES
from router.storage.state_file import saved
from router.tree import Core
from router.upgrade.handover import INHERITANCE_VARIABLE, MERGE_SECS, HandoverLink, UpgradeError

log = structlog.get_logger()

_USAGE_EVERY_SECS, _NEWS_EVERY_SECS = 0.5, 0.1


class Successor:
    def __init__(self, core: Core, reports: Reports) -> None:
        self._core = core
        self._reports = reports
        ours, self._theirs = socket.socketpair()
        self._link = HandoverLink(ours)
        self._pid: int | None = None
        self._told = KeyUsage()
        self._gave_way = False
        self._wants_memories, self._leaving, self._all_told = (trio.Event() for _ in range(3))

    async def run(
        self,
        ports: Mapping[str, Port],
        socket_activated: bool,
        was_ready: bool,
        task_status: trio.TaskStatus[None],
    ) -> None:
        """It has started once the successor has the ports, and runs on until either has gone."""
        timeout = self._core.config.value.upgrade_timeout_secs
        with self._theirs:
            inheritance = Inheritance(
                link=self._theirs.fileno(),
                sockets={name: [x.socket.fileno() for x in p.plain] for name, p in ports.items()},
                socket_activated=socket_activated,
                was_ready=was_ready,
                had_keys=bool(self._core.config.value.keys),
                timeout_secs=timeout,
                tells_memories=True,
            )
            await self._tell_workers()
            process = await _start(inheritance)
        log.info("upgrading", successor=process.pid)
        try:
            with trio.move_on_after(timeout) as waiting:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._give_way, process, waiting, task_status)
                    nursery.start_soon(self._keep_telling_memories)
                    await self._link.run(self._core.selector, self._hear)
                    nursery.cancel_scope.cancel()
                if self._gave_way:
                    return
                await process.wait()
                status = process.returncode
                raise UpgradeError(f"the new daemon exited with {status}; the log says why")
            limit = f"{timeout:g} s (upgrade_timeout_secs)"
            raise UpgradeError(f"the new daemon was not ready within {limit}")
        finally:
            if not self._gave_way:
                with suppress(ProcessLookupError):  # it leads a group only if it is a stand-in
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()

    async def _give_way(
        self, process: trio.Process, waiting: trio.CancelScope, task_status: trio.TaskStatus[None]
    ) -> None:
        await self._link.stepped.wait()
        await self._tell_usage()
        waiting.deadline, self._gave_way = float("inf"), True
        systemd.name_successor(process.pid)
        self._link.say(Handover(step="go"))
        log.info("upgraded; finishing the open requests", successor=self._pid or process.pid)
        task_status.started()
        while True:
            await trio.sleep(_USAGE_EVERY_SECS)
            await self._tell_usage()

    def order_reload(self) -> None:
        self._link.say(Handover(reload=True))

    async def bid_farewell(self) -> None:
        await self._tell_usage()
        self._leaving.set()
        if self._wants_memories.is_set() and not self._link.ended.is_set():
            await self._all_told.wait()
        await self._link.hang_up()

    async def _keep_telling_memories(self) -> None:
        """This daemon still books the requests that it holds, and one more on each connection."""
        await self._wants_memories.wait()
        await self._tell_memories("successor")
        self._link.say(Handover(recollection="told"))
        while not self._all_told.is_set():
            with trio.move_on_after(_NEWS_EVERY_SECS):
                await self._leaving.wait()
            is_last = self._leaving.is_set()
            await self._tell_memories("news")
            if is_last:
                self._all_told.set()

    async def _tell_memories(self, audience: Audience) -> None:
        reader = self._core.memories.reader(audience)
        with suppress(NoAnswer):
            while (pieces := await reader.read()) is not None:
                await self._link.say_in_turn(Handover(memories=pieces))

    async def _tell_workers(self) -> None:
        if os.getpid() == 1:
            raise UpgradeError("this is a container's first process, whose exit ends the new one")
        try:  # once it has answered, the fleet holds the last id that this daemon deals
            await ask(self._core.registry, partial(MergeWorkers, []), MERGE_SECS)
        except NoAnswer:
            raise UpgradeError("the registry does not answer") from None
        fleet = self._core.fleet.value
        known = identities_of(fleet.workers.values(), fleet.awaited, fleet.next_worker_id)
        self._link.say(Handover(workers=list(map(saved, fleet.edits.values())), identities=known))

    async def _tell_usage(self) -> None:
        debts = self._told.debts
        with suppress(NoAnswer):
            debts = await ask(self._core.limiter, InspectDebts)
        await self._reports.refresh()
        counts = [each for each in self._reports.total().metrics if each.name in FAMILIES]
        if (usage := KeyUsage(debts, counts)) != self._told:
            self._link.say(Handover(usage=usage))
            self._told = usage

    async def _hear(self, line: Handover) -> None:
        self._pid = line.pid or self._pid
        if line.recollection:
            self._wants_memories.set()
        config, keys = self._core.config.value, tuple(map(_client_key, line.keys))
        if keys and keys != config.keys:
            self._core.config.publish(replace(config, api_key=None, client_keys=keys))


def _client_key(fields: dict[str, Any]) -> ClientKey:
    """A later release may have more settings."""
    known = fields.keys() & ClientKey.__struct_fields__
    return msgspec.convert({name: fields[name] for name in known}, ClientKey)


async def _start(inheritance: Inheritance) -> trio.Process:
    """The same command line, so whichever release is now installed under that name."""
    is_script = os.access(sys.argv[0], os.X_OK)  # and not `python -m router`
    environment = os.environ | {INHERITANCE_VARIABLE: msgspec.json.encode(inheritance).decode()}
    environment.pop("WATCHDOG_PID", None)
    listeners = [each for port in inheritance.sockets.values() for each in port]
    try:
        return await trio.lowlevel.open_process(
            sys.argv if is_script else sys.orig_argv,
            pass_fds=[inheritance.link, *listeners],
            env=environment,
        )
    except OSError as error:
        raise UpgradeError(f"the new daemon cannot be started: {error}") from None
