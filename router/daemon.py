"""Starts everything. Signals and systemd are the `serve` command's business."""

import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import structlog
import trio
from msgspec.structs import replace
from quart_trio import QuartTrio

from actors.runtime.replies import NoAnswer, ask
from messages.config import Config
from messages.fleet import UpdateWorker
from messages.load import InspectSelector, SelectorStatus
from messages.supervision import InspectSupervisor, Watching
from messages.upgrade import SyncLedger
from router.admin.api import Admin, Lifecycle
from router.admin.app import create_app
from router.admin.dashboard.sampler import Sampler
from router.admin.server import serve_admin
from router.config import access
from router.config.convert import ConfigError
from router.config.loader import checked_config
from router.discovery import Discovery
from router.gateway import GatewayServer
from router.gateway.report.tallies import Reports
from router.http.client import HttpClient
from router.multiprocess.processes import GatewayProcesses
from router.probes import probe_for, subscribe
from router.process.listeners import Port, load_certificate
from router.process.log_file import why_unwritable
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.remote_index import use_remote_index
from router.storage.admin_token import AdminToken, dashboard_url
from router.storage.ledger_file import LedgerFile
from router.storage.state_file import StateFile
from router.storage.state_folder import last_had_keys, make_state_folder, note_keys
from router.tree import Core
from router.upgrade import Predecessor, Successor

T = TypeVar("T")

log = structlog.get_logger()

RESTART_SETTINGS = (
    "host",
    "port",
    "admin_host",
    "admin_port",
    "gateway_processes",
    "reuse_port",
    "cluster",
    "indexer_url",
    "indexer_timeout_secs",
    "shared_key_path",
    "state_dir",
    "tls_cert_path",
    "tls_key_path",
)

_NO_WORKER = 0  # ids start at 1
_START_SECS = 60.0
_DISCOVERY_SECS = 5.0
_SUCCESSOR_DISCOVERY_SECS = 30.0
_LAST_ADMIN_SECS = 2.0
_SAVE_SECS = _READ_SECS = 10.0


@dataclass
class Daemon:
    core: Core
    gateway: GatewayServer | GatewayProcesses
    _gateway_port: Port
    _admin_port: Port
    _tls: ssl.SSLContext | None
    _socket_activated: bool
    _discovery: Discovery
    _sampler: Sampler
    lifecycle: Lifecycle
    _reports: Reports
    _state_folder: Path | None
    _admin_token: AdminToken
    _predecessor: Predecessor | None
    successor: Successor | None = None  # once it has the ports
    _admin_life: trio.CancelScope = field(default_factory=trio.CancelScope)

    @property
    def url(self) -> str:
        return self._gateway_port.url

    @property
    def admin_url(self) -> str:
        return self._admin_port.url

    @property
    def dashboard_url(self) -> str:
        """With the token that the router made, if any, so it is not for a log."""
        return dashboard_url(self.admin_url, self._admin_token.made)

    async def serve_gateway(self, discovered: bool) -> None:
        config = self.core.config.value
        inherited = self._socket_activated and (self.core.fleet.value.workers or config.discovery)
        if not discovered and (config.reuse_port or inherited):
            # Those who waited through a restart would be refused before workers are discovered.
            await self.discover(_DISCOVERY_SECS)
        port = self._gateway_port  # a gateway process does its own TLS
        await self.gateway.serve(
            port.listeners if isinstance(self.gateway, GatewayServer) else port.plain
        )

    async def serve_admin(self, app: QuartTrio) -> None:
        with self._admin_life:
            await serve_admin(app, self._admin_port.listeners)

    async def discover(self, timeout: float) -> None:
        """Wait until it is ready, and every worker has had its first probe."""
        with trio.move_on_after(timeout):
            while await self.gateway.unready_reason() or await self._some_unprobed():
                await trio.sleep(0.05)

    async def upgrade(self, nursery: trio.Nursery) -> None:
        """Returns once a successor has the ports. After an `UpgradeError`, nothing has changed."""
        ports = {"gateway": self._gateway_port, "admin": self._admin_port}
        was_ready = not await self.gateway.unready_reason()
        successor = Successor(self.core, self._reports)
        await nursery.start(successor.run, ports, self._socket_activated, was_ready)
        self.successor = successor
        for port in ports.values():
            port.close()
        self._admin_life.deadline = trio.current_time() + _LAST_ADMIN_SECS

    async def take_over(self, predecessor: Predecessor) -> None:
        await self.discover(min(_SUCCESSOR_DISCOVERY_SECS, predecessor.secs_left))
        with trio.move_on_after(predecessor.secs_left):
            while predecessor.was_ready and await self.gateway.unready_reason():
                await trio.sleep(0.05)
        await predecessor.take_over(await self.gateway.unready_reason())

    async def see_out(self) -> None:
        """After an upgrade: finish the open requests, and pass on what an older daemon says."""
        await self.gateway.see_out()
        await self.gateway.drain()
        if self._predecessor:
            with trio.move_on_after(self.core.config.value.request_timeout_secs):
                await self._predecessor.wait_until_gone()
        await self._leave_records()

    async def _leave_records(self) -> None:
        await self.sync_ledger()
        if self.successor:
            with trio.move_on_after(_SAVE_SECS):
                await self.successor.bid_farewell()

    async def sync_ledger(self) -> None:
        with suppress(NoAnswer):
            await ask(self.core.selector, InspectSelector)  # it shares its news before we wake
            if self.core.ledger:
                await ask(self.core.ledger, SyncLedger, _SAVE_SECS)

    async def _some_unprobed(self) -> bool:
        if any(source.state == "starting" for source in self.core.sources):
            return True
        with suppress(NoAnswer):
            status: SelectorStatus = await ask(
                self.core.selector, partial(InspectSelector, workers=True)
            )
            loads = (worker.load for worker in status.workers.values())
            return any(load.health == "pending" and not load.last_error for load in loads)
        return True

    async def reload(self, config: Config) -> None:
        """Raises `ConfigError`, and changes nothing, if the configuration is bad."""
        running = self.core.config.value
        if config.cluster and running.cluster:  # the next connection can use a new password
            cluster = replace(running.cluster, password=config.cluster.password)
            running = replace(running, cluster=cluster)
        kept = {
            name: getattr(running, name)
            for name in RESTART_SETTINGS
            if getattr(running, name) != getattr(config, name)
        }
        config = checked_config(replace(config, **kept))
        hosts = (self._gateway_port.hosts, self._admin_port.hosts)
        access.check_access(config, *hosts, had_keys=bool(running.keys))
        await read_in_time(load_certificate, config, self._tls)
        await read_in_time(_require_writable, config, running)
        guarded = await trio.to_thread.run_sync(self._admin_token.added_to, config)
        await trio.to_thread.run_sync(note_keys, self._state_folder, config)
        self.core.config.publish(guarded)
        self.core.use_sources(self._discovery.sources_for(config.discovery))
        self.lifecycle.made_token = bool(self._admin_token.made)
        self.lifecycle.reload_error = self.lifecycle.upgrade_error = None
        self.lifecycle.awaiting_restart = tuple(kept)
        self.log_access(config)
        if kept:
            log.warning("some changes need a restart", settings=", ".join(kept))

    def log_access(self, config: Config) -> None:
        hosts = self._gateway_port.hosts
        users = {
            "gateway": access.gateway_users(config, hosts),
            "admin": access.admin_users(config),
        }
        if self.lifecycle.made_token:
            users["admin_token"] = self._admin_token.whereabouts
        log.info("who can get in", **users)
        for risk in access.risks(config, hosts):
            log.warning("access may be wider than meant", detail=risk.detail, remedy=risk.remedy)

    async def drain(self) -> None:
        """Finish the open requests, within the grace period."""
        self.lifecycle.stopping = True
        self.core.sampler.offer(Watching(refresh=True))  # open dashboards should hear it first
        if delay := self.core.config.value.shutdown_delay_secs:
            self.gateway.go_unready()  # load balancers take a while to notice
            await trio.sleep(delay)
        if self._socket_activated:  # systemd keeps it open, so newcomers wait for a restart
            self._gateway_port.pause()
            await self.gateway.hand_over()
        elif self.core.config.value.reuse_port:
            self._gateway_port.leave_to_others()
            await self.gateway.hand_over()
        await self.gateway.drain()
        await self._leave_records()
        await self._sampler.bid_farewell()

    async def actors_answer(self, timeout: float) -> bool:
        core = self.core
        try:
            with trio.fail_after(timeout):
                await ask(core.supervisor, partial(InspectSupervisor, actors=False), timeout)
                await ask(core.registry, partial(UpdateWorker, _NO_WORKER), timeout)
                await ask(core.selector, InspectSelector, timeout)
        except (NoAnswer, trio.TooSlowError):
            log.warning("the supervisor, the registry or the selector does not answer")
            return False
        return isinstance(self.gateway, GatewayServer) or self.gateway.answering


async def read_in_time(read: Callable[..., T], *args: object) -> T:
    """Signals wait for a reload, so a mount that hangs must not hold that up for ever."""
    with trio.move_on_after(_READ_SECS):
        return await trio.to_thread.run_sync(read, *args, abandon_on_cancel=True)
    raise ConfigError("", f"a file was not read within {_READ_SECS:g} s")


def _require_writable(config: Config, running: Config | None = None) -> None:
    for setting in ("access_log", "record_trace"):
        path = getattr(config, setting)
        if path and path != getattr(running, setting, None) and (reason := why_unwritable(path)):
            raise ConfigError(setting, f"{path} cannot be written: {reason}")


async def serve(
    config: Config,
    *,
    sockets: Mapping[str, Sequence[socket.socket]] = {},
    predecessor: Predecessor | None = None,
    catch_up: Callable[[Daemon], Awaitable[None]] | None = None,
    task_status: trio.TaskStatus[Daemon] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. `sockets` may hold listening ones for "gateway" and "admin".

    `catch_up` runs once the predecessor has given way, before the first connection is accepted.
    """
    sockets = predecessor.sockets if predecessor else sockets
    activated = predecessor.socket_activated if predecessor else "gateway" in sockets
    config = checked_config(config)
    tls = load_certificate(config)
    _require_writable(config)
    with ExitStack() as ports:
        gateway_port = await Port.open(
            config.host, config.port, sockets.get("gateway", ()), tls, config.reuse_port
        )
        ports.enter_context(closing(gateway_port))
        admin_port = await Port.open(
            config.admin_host, config.admin_port, sockets.get("admin", ()), tls
        )
        ports.enter_context(closing(admin_port))
        folder = make_state_folder(
            replace(config, admin_port=config.admin_port and admin_port.number)
        )
        if predecessor:
            had_keys = await predecessor.has_keys(gateway_port.url, config)
        else:
            had_keys = last_had_keys(folder, config, access.is_local(gateway_port.hosts))
        access.check_access(config, gateway_port.hosts, admin_port.hosts, had_keys)
        state, ledger = (StateFile(folder), LedgerFile(folder)) if folder else (None, None)
        admin_token = AdminToken(folder)
        guarded = admin_token.added_to(config)

        core: Core = Core(
            guarded, lambda spec: probe_for(client, core.config, spec), state, ledger_store=ledger
        )
        if predecessor:
            core.fleet.publish(await predecessor.first_fleet())
        discovery = Discovery()
        core.use_sources(discovery.sources_for(config.discovery))
        client = HttpClient(core.config)
        core.subscribe = partial(subscribe, client)
        prompts = Prompts(core.config, client, core.key.seed)
        metrics = Metrics()
        cluster = None
        if config.cluster:
            from router.storage.cluster import join_cluster  # its libraries take time and memory

            cluster = join_cluster(
                core, config.cluster, f"{socket.gethostname()}:{admin_port.number}"
            )
        index = use_remote_index(core, client, config.indexer_url) if config.indexer_url else None
        reports = Reports(metrics, prompts, core.gateway_processes)
        gateway: GatewayServer | GatewayProcesses
        if config.gateway_processes > 1:
            gateway = GatewayProcesses(core, reports)
            connections, processes = None, gateway.actors()
        else:
            gateway = GatewayServer(core, client, prompts, metrics)
            connections, processes = gateway.transports, []
        lifecycle = Lifecycle(made_token=bool(admin_token.made))
        admin = Admin(core, prompts, reports, state, lifecycle, gateway.unready_reason)
        sampler = Sampler(admin)
        daemon = Daemon(
            *(core, gateway, gateway_port, admin_port, tls, activated, discovery),
            *(sampler, lifecycle, reports, folder, admin_token, predecessor),
        )
        app = create_app(admin, sampler)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(core.run, connections, sampler.run, cluster, processes, index)
            nursery.start_soon(client.run)
            for run in prompts.upkeep(core.fleet).values():
                nursery.start_soon(run)
            await daemon.actors_answer(_START_SECS)  # the stored workers are in the fleet by then
            await daemon.sync_ledger()
            daemon.log_access(config)
            if isinstance(gateway, GatewayProcesses):
                await gateway.started()
            if predecessor:
                await nursery.start(predecessor.inherit, core, reports)
                await daemon.take_over(predecessor)
            note_keys(folder, config)
            if predecessor and catch_up:
                await catch_up(daemon)
            nursery.start_soon(daemon.serve_gateway, predecessor is not None)
            nursery.start_soon(daemon.serve_admin, app)
            log.info("listening", gateway=daemon.url, admin=daemon.admin_url)
            task_status.started(daemon)
