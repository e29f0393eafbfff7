"""A gateway process: the gateway of a single process, with the actors at the end of a link."""

import socket
import ssl
from functools import partial
from itertools import count, starmap
from typing import Any, assert_never

import structlog
import trio
from msgspec.structs import force_setattr, replace

from actors.attempt import Caller
from actors.gateway import run_gateway_inbox
from actors.runtime.link import ProcessLink
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from actors.runtime.supervisor import Supervisor, for_ever, upkeep_child
from messages.config import Config
from messages.fleet import Fleet
from messages.inboxes import GatewayInbox, GatewayProcessInbox, Welcome
from messages.processes import CallGateway, FleetChange, GoUnready, InspectGateway, Reconfigured
from messages.requests import FindRequests, RequestList
from messages.routing import Abandon, InspectSilence, ResponseStored, Vacate
from router.config.certificates import load_certificate
from router.config.convert import ConfigError
from router.gateway import GatewayServer
from router.gateway.report.tallies import report_of
from router.http.client import HttpClient
from router.multiprocess.handoff import take_connection
from router.multiprocess.protocol import AS_JSON, KINDS, Granted, changed
from router.process.garbage_collection import MEMORY_UPKEEP
from router.process.logs import configure_logs
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.storage.shared_key import SharedKey
from router.tree import CoreAccess

log = structlog.get_logger()


class _HandedConnections(trio.abc.Listener[trio.SocketStream]):
    """The connections that the core has accepted for this process."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self.count = 0
        self._socket = sock

    async def accept(self) -> trio.SocketStream:
        while True:
            await trio.lowlevel.wait_readable(self._socket)
            try:
                stream = take_connection(self._socket)
            except BlockingIOError:
                continue  # the core has taken it back
            except EOFError:
                await trio.sleep_forever()  # the core has gone, which the link sees too
            self.count += 1
            if stream:
                return stream

    async def aclose(self) -> None:
        self._socket.close()


class GatewayEnd(ProcessLink):
    def __init__(
        self, messages: socket.socket, connections: socket.socket, nursery: trio.Nursery
    ) -> None:
        super().__init__(messages, KINDS, AS_JSON)
        self._connections = _HandedConnections(connections)
        self._nursery = nursery
        self._fleet = Published(Fleet())
        self._inbox = Mailbox[GatewayInbox](8192)

    def arriving(self, message: Any) -> Any:
        if isinstance(message, Granted):
            force_setattr(message, "worker", self._fleet.value.workers[message.worker])
        return message

    def send(self, addressee: int, verb: int, message: object) -> bool:
        sent = super().send(addressee, verb, message)
        if sent and isinstance(message, ResponseStored):
            self.flush()  # before the client has the id, and takes it to another process
        return sent

    def received(self, message: GatewayProcessInbox) -> None:
        match message:
            case Welcome():
                self._start(message)
            case FleetChange():
                self._fleet.publish(changed(self._fleet.value, message))
            case Reconfigured(config):
                configure_logs(config.log_level, config.log_format)
                self._config.publish(config)
                self._nursery.start_soon(_renew_certificate, config, self._tls)
            case Abandon() | Vacate() | InspectSilence():
                self._inbox.offer(message)
            case InspectGateway(reply):
                report = replace(
                    report_of(self._metrics, self._prompts),
                    closed_connections=self._connections.count - self._gateway.open_connections,
                    was_ready=self._gateway.had_initial_workers,
                )
                answer(reply, report)
            case GoUnready():
                self._gateway.go_unready()
            case CallGateway():
                self._nursery.start_soon(self._call, message)
            case FindRequests():
                self._nursery.start_soon(self._find, message)
            case _:
                assert_never(message)

    def _start(self, welcome: Welcome) -> None:
        configure_logs(welcome.config.log_level, welcome.config.log_format)
        self._config = config = Published(welcome.config)
        caller = Caller(self._fleet, welcome.selector, count(welcome.first_id))
        core = CoreAccess(
            config,
            caller,
            welcome.limiter,
            SharedKey(welcome.key_seed, recording=welcome.recording_key),
        )
        client = HttpClient(config)
        self._metrics = Metrics()
        self._prompts = Prompts(config, client, welcome.key_seed)
        self._gateway = GatewayServer(core, client, self._prompts, self._metrics)
        self._gateway.had_initial_workers = welcome.was_ready
        self._tls = load_certificate(welcome.config)
        listener: trio.abc.Listener[Any] = self._connections
        if self._tls:
            listener = trio.SSLListener(listener, self._tls, https_compatible=True)
        self._nursery.start_soon(self._gateway.serve, [listener])

        inbox = partial(run_gateway_inbox, self._inbox, caller, self._gateway.transports, {})
        loops = {"connection_pool": client.run, **self._prompts.upkeep(core.fleet)}
        upkeep = starmap(upkeep_child, {**loops, **self._gateway.upkeep, **MEMORY_UPKEEP}.items())
        supervisor = Supervisor(report=self.peer.deliver)  # the core counts the crashes
        self._nursery.start_soon(supervisor.run, [for_ever("gateway", inbox), *upkeep])

    async def _call(self, call: CallGateway) -> None:
        answer(call.reply, await getattr(self._gateway, call.method)())

    async def _find(self, find: FindRequests) -> None:
        found = await self._gateway.find_requests(find.wanted, find.ends_them)
        answer(find.reply, RequestList(len(found), found))


async def _renew_certificate(config: Config, tls: ssl.SSLContext | None) -> None:
    try:
        await trio.to_thread.run_sync(load_certificate, config, tls)
    except ConfigError as error:  # the core has just read it, so it changed again meanwhile
        log.error("the old certificate stays", error=str(error))
