"""Upgrading in place: the daemon starts a successor, and gives it the ports once it is ready."""

import os
import signal
import socket
import sys
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Self

import msgspec
import structlog
import trio

from actors.registry.roster import identities_of
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import NoAnswer, ask
from messages.fleet import Fleet, MergeWorkers
from messages.upgrade import Handover, Inheritance, ShareBindings, SharedBindings
from router.process import systemd
from router.process.listeners import Port
from router.process.stand_in import StandIn
from router.storage.state_file import restored, saved
from router.tree import Core

log = structlog.get_logger()

_VARIABLE = "WARMROUTE_INHERITANCE"
_SHARE_FOR_READINESS = 0.8  # of the upgrade's time; then the successor gives up, and says why
_MERGE_SECS = 30.0
_BATCHES = 4096  # of bindings, unsent


class UpgradeError(OSError):
    """The old daemon carries on, and the new one exits."""


class _Handover:
    """One end of the link, for as long as both daemons run."""

    def __init__(self, sock: socket.socket) -> None:
        self.bindings_arrived = trio.Event()
        self.stepped = trio.Event()
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        self._outbox = Mailbox[Handover | SharedBindings](0, _BATCHES)
        self._unread = b""

    async def peek(self) -> Handover:
        """The first line, which `run` will hear too."""
        with suppress(trio.BrokenResourceError):
            async for data in self._stream:
                self._unread += data
                if b"\n" in data:
                    return msgspec.json.decode(self._unread.partition(b"\n")[0], type=Handover)
        raise UpgradeError("the old daemon ended before it had handed over")

    def say(self, line: Handover) -> None:
        self._outbox.deliver(line)

    async def run(self, core: Core) -> None:
        """Returns when the other daemon has gone."""
        core.selector.deliver(ShareBindings(self._outbox))
        try:
            async with self._stream, trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                async for line in self._lines():
                    await self._hear(line, core)
                nursery.cancel_scope.cancel()
        finally:
            core.selector.deliver(ShareBindings(self._outbox, wanted=False))

    async def _hear(self, line: Handover, core: Core) -> None:
        if line.workers:
            edits = [restored(each, "the old daemon's worker") for each in line.workers]
            await ask(core.registry, partial(MergeWorkers, edits), _MERGE_SECS)
        if line.bindings:
            core.selector.deliver(line.bindings)
            if line.bindings.complete:
                self.bindings_arrived.set()
        if line.step:
            self.stepped.set()

    async def _lines(self) -> AsyncIterator[Handover]:
        with suppress(trio.BrokenResourceError):
            while True:
                *lines, self._unread = self._unread.split(b"\n")
                for line in lines:
                    yield msgspec.json.decode(line, type=Handover)
                if not (data := await self._stream.receive_some()):
                    return
                self._unread += data

    async def _write(self) -> None:
        with suppress(trio.BrokenResourceError):
            while True:
                item = await self._outbox.receive()
                line = item if isinstance(item, Handover) else Handover(bindings=item)
                await self._stream.send_all(msgspec.json.encode(line) + b"\n")


async def hand_to_successor(
    core: Core,
    ports: Mapping[str, Port],
    socket_activated: bool,
    was_ready: bool,
    task_status: trio.TaskStatus[None],
) -> None:
    """It has started once the successor has the ports, and then goes on sharing bindings."""
    if os.getpid() == 1:
        raise UpgradeError("this is a container's first process, whose exit would end the new one")
    try:  # once it has answered, the fleet holds the last id that this daemon deals
        await ask(core.registry, partial(MergeWorkers, []), _MERGE_SECS)
    except NoAnswer:
        raise UpgradeError("the registry does not answer") from None
    fleet = core.fleet.value
    identities = identities_of(fleet.workers.values(), fleet.awaited, fleet.next_worker_id)
    timeout = core.config.value.upgrade_timeout_secs
    ours, theirs = socket.socketpair()
    handover = _Handover(ours)
    handover.say(Handover(workers=list(map(saved, fleet.edits.values())), identities=identities))
    with theirs:
        inheritance = Inheritance(
            link=theirs.fileno(),
            sockets={name: [x.socket.fileno() for x in port.plain] for name, port in ports.items()},
            socket_activated=socket_activated,
            was_ready=was_ready,
            timeout_secs=timeout,
        )
        successor = await _start(inheritance)
    log.info("upgrading", successor=successor.pid)

    async def give_way(waiting: trio.CancelScope) -> None:
        await handover.stepped.wait()
        waiting.deadline = float("inf")
        systemd.name_successor(successor.pid)
        handover.say(Handover(step="go"))
        log.info("upgraded; finishing the open requests", successor=successor.pid)
        task_status.started()

    try:
        with trio.move_on_after(timeout) as waiting:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(give_way, waiting)
                await handover.run(core)
                if not handover.stepped.is_set():
                    await successor.wait()
                nursery.cancel_scope.cancel()
    finally:
        if not handover.stepped.is_set():
            with suppress(ProcessLookupError):  # it leads a group only if it is a stand-in
                os.killpg(successor.pid, signal.SIGKILL)
            successor.kill()
    if waiting.cancelled_caught:
        limit = f"{timeout:g} s (upgrade_timeout_secs)"
        raise UpgradeError(f"the new daemon was not ready within {limit}")
    if not handover.stepped.is_set():
        raise UpgradeError(f"the new daemon exited with {successor.returncode}; the log says why")


async def _start(inheritance: Inheritance) -> trio.Process:
    """The same command line, so whichever release is now installed under that name."""
    is_script = os.access(sys.argv[0], os.X_OK)  # and not `python -m router`
    environment = os.environ | {_VARIABLE: msgspec.json.encode(inheritance).decode()}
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


class Predecessor:
    """The daemon that started this one."""

    def __init__(self, inheritance: Inheritance) -> None:
        self.socket_activated = inheritance.socket_activated
        self.sockets = {
            name: list(map(_inherited, port)) for name, port in inheritance.sockets.items()
        }
        self.was_ready = inheritance.was_ready
        self._give_up_at = time.monotonic() + inheritance.timeout_secs * _SHARE_FOR_READINESS
        self._stand_in = StandIn.leave_behind() if systemd.is_listening() else None
        self._handover = _Handover(_inherited(inheritance.link))

    @property
    def secs_left(self) -> float:
        return max(self._give_up_at - time.monotonic(), 0.0)

    @classmethod
    def find(cls) -> Self | None:
        """Under systemd this forks, so call it before any thread or event loop is running."""
        text = os.environ.pop(_VARIABLE, None)
        return cls(msgspec.json.decode(text, type=Inheritance)) if text else None

    async def first_fleet(self) -> Fleet:
        """For the registry to start from, so that every worker keeps its id."""
        with trio.move_on_after(_MERGE_SECS):
            known = (await self._handover.peek()).identities
            return Fleet(next_worker_id=known.next_id, awaited=known.by_url) if known else Fleet()
        raise UpgradeError("the old daemon did not say which workers it has")

    async def inherit(self, core: Core, task_status: trio.TaskStatus[None]) -> None:
        """It has started once the workers and the bindings are here."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._listen, core)
            with trio.move_on_after(_MERGE_SECS):
                await self._handover.bindings_arrived.wait()
            task_status.started()

    async def take_over(self, unready_reason: str | None) -> None:
        if unready_reason and self.was_ready:
            raise UpgradeError(f"not taking over from a daemon that is ready: {unready_reason}")
        self._handover.say(Handover(step="ready"))
        await self._handover.stepped.wait()  # the other has the deadline
        if self._stand_in:
            await self._stand_in.dismiss()

    async def _listen(self, core: Core) -> None:
        await self._handover.run(core)
        if not self._handover.stepped.is_set():
            raise UpgradeError("the old daemon ended before it had handed over")


def _inherited(descriptor: int) -> socket.socket:
    os.set_inheritable(descriptor, False)
    return socket.socket(fileno=descriptor)
