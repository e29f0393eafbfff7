"""The gateway processes, as the core sees them: it runs them, and deals connections to them."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

import structlog
import trio

from actors.runtime.failure import ActorFailure
from actors.runtime.replies import NoAnswer, ask, ask_each
from messages.processes import CallGateway, GatewayMethod, GatewayReport, GoUnready, InspectGateway
from messages.requests import FindRequests, RequestFilter, RequestList, RequestView
from router.gateway.report.tallies import Reports
from router.multiprocess.core_end import CoreEnd
from router.multiprocess.handoff import ConnectionHandoff
from router.multiprocess.protocol import RELEASE
from router.tree import Core, Run

log = structlog.get_logger()

_IDS_A_PROCESS = 2**40
_START_SECS = 60.0  # or as long as an upgrade may take
_REPORT_EVERY_SECS = 1.0
_ANSWER_SECS = 2.0
_MISSED_REPORTS = 5  # in a row, and the process is taken to hang
_EXIT_SECS = 3.0
_HOLD_SECS, _RETRY_SECS = 10.0, 0.01  # for a connection that no process can take yet


@dataclass
class _Process:
    link: CoreEnd
    handoff: ConnectionHandoff
    closed: int = 0
    loading: bool = False  # its tokenizers
    stalled: bool = False  # late with its report, or in taking connections

    def reluctance(self) -> tuple[int, ...]:
        handed = self.handoff.handed
        return self.stalled, self.loading, handed - self.closed, handed


class GatewayProcesses:
    """Stands in for the `GatewayServer` in the core process."""

    def __init__(self, core: Core, reports: Reports) -> None:
        self._core = core
        self._reports = reports
        self._running: dict[int, _Process] = {}
        self._first_ids = count(_IDS_A_PROCESS, _IDS_A_PROCESS)
        self._was_ready = False
        self._unready = self._draining = False
        self._held = 0
        self._dealers: trio.Nursery | None = None

    def actors(self) -> list[Run]:
        numbers = range(1, self._core.config.value.gateway_processes + 1)
        return [partial(self._run, number) for number in numbers]

    @property
    def answering(self) -> bool:
        return bool(self._running)

    @property
    def _start_secs(self) -> float:
        return max(_START_SECS, self._core.config.value.upgrade_timeout_secs)

    async def started(self) -> None:
        with trio.move_on_after(self._start_secs):
            while len(self._running) < self._core.config.value.gateway_processes:
                await trio.sleep(0.05)

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        try:
            async with trio.open_nursery() as self._dealers:
                await trio.serve_listeners(self._deal, list(listeners))
        finally:
            self._dealers = None

    async def unready_reason(self) -> str | None:
        reasons = await self._call("unready_reason", 2 * _ANSWER_SECS, self._reports.late)
        return next(filter(None, reasons), None) if reasons else "No gateway process is answering."

    async def find_requests(self, wanted: RequestFilter, ends_them: bool) -> list[RequestView]:
        peers = dict(self._core.gateway_processes)
        question = partial(FindRequests, wanted, ends_them)
        answers: dict[int, RequestList] = await ask_each(peers, question, _ANSWER_SECS)
        found = [view for each in answers.values() for view in each.requests]
        if not found and len(answers) < len(peers):
            raise NoAnswer("a gateway process does not answer")
        return found

    def go_unready(self) -> None:
        self._unready = True
        for process in self._running.values():
            process.link.peer.deliver(GoUnready())

    async def hand_over(self) -> None:
        await self._call("hand_over", _ANSWER_SECS)

    async def see_out(self) -> None:
        while self._held:  # for _HOLD_SECS at most
            await trio.sleep(_RETRY_SECS)
        await self._call("see_out", self._core.config.value.request_timeout_secs + _EXIT_SECS)

    async def drain(self) -> None:
        self._draining = True
        await self._call("drain", self._core.config.value.shutdown_grace_period_secs + _EXIT_SECS)

    async def _call(
        self, method: GatewayMethod, timeout: float, but: Container[int] = ()
    ) -> list[str | None]:
        peers = {n: process.link.peer for n, process in self._running.items() if n not in but}
        return list((await ask_each(peers, partial(CallGateway, method), timeout)).values())

    async def _deal(self, stream: trio.SocketStream) -> None:
        """Hand a connection to the process that has fewest. Our descriptor closes on return."""
        with stream.socket:
            if self._hand(stream) or self._held >= self._core.config.value.max_connections:
                return
            self._held += 1
            try:
                with trio.move_on_after(_HOLD_SECS):
                    while not self._hand(stream):
                        await trio.sleep(_RETRY_SECS)
            finally:
                self._held -= 1

    def _hand(self, stream: trio.SocketStream) -> bool:
        running = sorted(self._running.values(), key=_Process.reluctance)
        return any(process.handoff.offer(stream) for process in running)

    def _deal_again(self, process: _Process) -> None:
        if self._dealers:
            for stream in process.handoff.take_back():
                self._dealers.start_soon(self._deal, stream)

    async def _relieve(self, process: _Process) -> None:
        while True:
            await process.handoff.stalled()
            process.stalled = True
            self._deal_again(process)

    async def _run(self, number: int) -> None:
        """The actor `gateway_process:N`. It fails when its process ends."""
        if self._draining:
            await trio.sleep_forever()
        messages, their_messages = socket.socketpair()
        with messages, closing(ConnectionHandoff()) as handoff:
            with their_messages:
                program = await _start(number, [their_messages.fileno(), handoff.far_end.fileno()])
            try:
                log.info("gateway process started", process=number, pid=program.pid)
                name, first_id = f"gateway_process:{number}", next(self._first_ids)
                link = CoreEnd(messages, self._core, name, first_id, self._was_ready)
                await self._attend(number, _Process(link, handoff))
            finally:
                await _stop(program, messages)
        raise _failure(program)

    async def _attend(self, number: int, process: _Process) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(process.link.follow)
                nursery.start_soon(self._watch, number, process)
                nursery.start_soon(self._relieve, process)
                await process.link.run()
                nursery.cancel_scope.cancel()
        finally:
            self._running.pop(number, None)
            self._core.gateway_processes.pop(number, None)
            self._reports.retire(number)
            process.link.release_all()
            self._deal_again(process)

    async def _watch(self, number: int, process: _Process) -> None:
        missed, patience = 0, self._start_secs / _MISSED_REPORTS
        while missed < _MISSED_REPORTS:
            try:
                report: GatewayReport = await ask(process.link.peer, InspectGateway, patience)
            except NoAnswer:
                missed, process.stalled = missed + 1, True
                if number in self._running:  # else it is still starting
                    self._reports.late.add(number)
                continue
            missed, patience = 0, _ANSWER_SECS
            self._reports.note(number, report)
            process.closed = report.closed_connections
            process.stalled = False
            process.loading = "loading" in report.tokenizers.values()
            self._was_ready |= report.was_ready
            if self._unready and number not in self._running:
                process.link.peer.deliver(GoUnready())
            self._running[number] = process
            self._core.gateway_processes[number] = process.link.peer
            await trio.sleep(_REPORT_EVERY_SECS)
        raise ActorFailure("unresponsive", "the process stopped answering, and was killed")


async def _start(number: int, descriptors: list[int]) -> trio.Process:
    clock_offset = trio.current_time() - time.perf_counter()
    arguments = map(str, (number, RELEASE, clock_offset, *descriptors))
    # It imports what this process would, and leaves systemd and the terminal to this one.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    environment.pop("NOTIFY_SOCKET", None)
    return await trio.lowlevel.open_process(
        [sys.executable, "-P", "-m", "router.multiprocess", *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=environment,
        start_new_session=True,
    )


async def _stop(program: trio.Process, messages: socket.socket) -> None:
    """It exits by itself when its link closes, unless it hangs."""
    messages.close()
    with trio.move_on_after(_EXIT_SECS, shield=True):
        await program.wait()
    program.kill()
    with trio.move_on_after(_EXIT_SECS, shield=True):
        await program.wait()


def _failure(program: trio.Process) -> ActorFailure:
    if (status := program.returncode or 0) < 0:
        cause = signal.strsignal(-status)
        return ActorFailure("killed", f"process {program.pid} got signal {-status} ({cause})")
    return ActorFailure("exited", f"process {program.pid} exited with {status}; see the log")
