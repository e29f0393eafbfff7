"""Starts everything. Signals and systemd are the `serve` command's business."""

import socket
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import structlog
import trio
from msgspec.structs import replace

from actors.gateway import keep_vacating
from actors.runtime.replies import NoAnswer, ask
from actors.runtime.snapshots import Published
from messages.config import Config
from messages.fleet import Fleet, UpdateWorker
from messages.load import InspectSelector, SelectorStatus
from messages.supervision import InspectSupervisor, Watching
from messages.upgrade import SyncLedger
from router.admin.api import Admin, Lifecycle
from router.admin.app import create_app
from router.admin.dashboard.sampler import Sampler
from router.admin.server import serve_admin
from router.config import access
from router.config.certificates import load_certificate
from router.config.convert import ConfigError
from router.config.loader import checked_config
from router.discovery import Discovery
from router.gateway import GatewayServer
from router.gateway.report.tallies import Reports
from router.http.client import HttpClient
from router.multiprocess.processes import GatewayProcesses
from router.probes import probe_for, subscribe
from router.process.listeners import Port
from router.process.log_file import why_unwritable
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.remote_index import HttpIndexLink
from router.storage.admin_token import AdminToken, dashboard_url
from router.storage.ledger_file import LedgerFile
from router.storage.remembering import Remembering
from router.storage.shared_key import load_shared_key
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
_DISCOVERY_SECS, _MEMORY_SECS = 5.0, 2.0
_SUCCESSOR_DISCOVERY_SECS = 30.0
_LAST_ADMIN_SECS = 2.0
_SAVE_SECS = _FILE_SECS = 10.0


class Ports(NamedTuple):
    gateway: Port
    admin: Port
    tls: ssl.SSLContext | None
    socket_activated: bool


class Daemon:
    """Builds the router's parts, and then starts, reloads, upgrades and stops them."""

    def __init__(
        self,
        config: Config,
        ports: Ports,
        folder: Path | None,
        predecessor: Predecessor | None,
        first_fleet: Fleet | None,
    ) -> None:
        self.url, self.admin_url = ports.gateway.url, ports.admin.url
        self.successor: Successor | None = None  # once it has the ports
        self.lifecycle = Lifecycle(admin_token=AdminToken().renewed(config, folder))
        self._ports, self._state_folder, self._predecessor = ports, folder, predecessor
        self._admin_life = trio.CancelScope()

        client = HttpClient(guarded := Published(self.lifecycle.admin_token.added_to(config)))
        state = StateFile(folder) if folder else None
        self.core = core = self._make_core(guarded, client, state, first_fleet)
        self._remembering = Remembering(core.memories, folder, guarded, core.shared_key)
        self._discovery = Discovery()
        core.use_sources(self._discovery.sources_for(config.discovery))

        prompts, metrics = Prompts(guarded, client, core.shared_key.seed), Metrics()
        core.keep_up({"connection_pool": client.run, **prompts.upkeep(core.fleet)})
        core.keep_up({"vacating": partial(keep_vacating, core.fleet, core.gateway)})
        self._reports = Reports(metrics, prompts, core.gateway_processes)
        self.gateway: GatewayServer | GatewayProcesses
        if config.gateway_processes > 1:
            self.gateway = GatewayProcesses(core, self._reports)
        else:
            self.gateway = GatewayServer(core, client, prompts, metrics)
            core.keep_up(self.gateway.upkeep)

        questions = self.gateway.unready_reason, self.gateway.find_requests
        admin = Admin(core, prompts, self._reports, state, self.lifecycle, *questions)
        self._sampler = Sampler(admin)
        self._app = create_app(admin, self._sampler)

    def _make_core(
        self,
        config: Published[Config],
        client: HttpClient,
        state: StateFile | None,
        first_fleet: Fleet | None,
    ) -> Core:
        key, indexer_url = load_shared_key(config.value.shared_key_path), config.value.indexer_url
        cluster = None
        if settings := config.value.cluster:
            from router.storage.cluster import cluster_link  # its libraries take time and memory

            default_name = f"{socket.gethostname()}:{self._ports.admin.number}"
            cluster = cluster_link(config, settings, key, default_name)
        return Core(
            config,
            partial(probe_for, client, config),
            key=key,
            first_fleet=first_fleet,
            subscribe=partial(subscribe, client),
            store=state,
            ledger_store=LedgerFile(self._state_folder) if self._state_folder else None,
            cluster_link=cluster,
            index_link=HttpIndexLink(client, config, indexer_url) if indexer_url else None,
        )

    @property
    def dashboard_url(self) -> str:
        """With the token that the router made, if any, so it is not for a log."""
        return dashboard_url(self.admin_url, self.lifecycle.admin_token.made)

    async def start_actors(self, nursery: trio.Nursery) -> None:
        gateway, sampler = self.gateway, self._sampler.run
        if isinstance(gateway, GatewayServer):
            nursery.start_soon(self.core.run, gateway.transports, sampler)
        else:
            nursery.start_soon(self.core.run, None, sampler, gateway.actors())
        await self.actors_answer(_START_SECS)  # the stored workers are in the fleet by then
        await self.sync_ledger()
        if isinstance(gateway, GatewayProcesses):
            await gateway.started()

    async def serve_gateway(self) -> None:
        config = self.core.config.value
        inherited = self._ports.socket_activated and (
            self.core.fleet.value.workers or config.discovery
        )
        if not self._predecessor and (config.reuse_port or inherited):
            # Those who waited through a restart would be refused before workers are discovered.
            await self.discover(_DISCOVERY_SECS)
        self.core.keep_up(self._remembering.upkeep(self._predecessor is not None))
        with trio.move_on_after(_MEMORY_SECS):  # for the workers that have the first prompts
            if not self._predecessor and await self._remembering.found_any():
                await self.discover(_MEMORY_SECS)
                await self.core.memories.give()
        port = self._ports.gateway  # a gateway process does its own TLS
        await self.gateway.serve(
            port.listeners if isinstance(self.gateway, GatewayServer) else port.plain
        )

    async def serve_admin(self) -> None:
        with self._admin_life:
            await serve_admin(self._app, self._ports.admin.listeners)

    async def discover(self, timeout: float) -> None:
        """Wait until it is ready, and every worker has had its first probe."""
        with trio.move_on_after(timeout):
            while await self.gateway.unready_reason() or await self._some_unprobed():
                await trio.sleep(0.05)

    async def upgrade(self, nursery: trio.Nursery) -> None:
        """Returns once a successor has the ports. After an `UpgradeError`, nothing has changed."""
        ports = {"gateway": self._ports.gateway, "admin": self._ports.admin}
        was_ready = not await self.gateway.unready_reason()
        successor = Successor(self.core, self._reports)
        await nursery.start(successor.run, ports, self._ports.socket_activated, was_ready)
        self.successor = successor
        self._remembering.stop_saving()
        for port in ports.values():
            port.close()
        self._admin_life.deadline = trio.current_time() + _LAST_ADMIN_SECS

    async def take_over(self, predecessor: Predecessor, nursery: trio.Nursery) -> None:
        await nursery.start(predecessor.inherit, self.core, self._reports)
        await self.discover(min(_SUCCESSOR_DISCOVERY_SECS, predecessor.secs_left))
        with trio.move_on_after(predecessor.secs_left):
            while predecessor.was_ready and await self.gateway.unready_reason():
                await trio.sleep(0.05)
        await predecessor.recollect()
        await predecessor.take_over(await self.gateway.unready_reason())
        self.lifecycle.has_predecessor = True
        nursery.start_soon(self._outlive, predecessor)

    async def _outlive(self, predecessor: Predecessor) -> None:
        await predecessor.wait_until_gone()
        self.lifecycle.has_predecessor = False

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
        with trio.move_on_after(_SAVE_SECS):
            if self.successor:
                await self.successor.bid_farewell()
            else:
                await self._remembering.save_at_last()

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
            # A worker's first load may be here before the registry has published what it serves.
            known = {w.id for w in self.core.fleet.value.workers.values() if w.discovered}
            loads = (worker.load for worker in status.workers.values())
            return any(
                (load.health == "pending" or load.worker_id not in known) and not load.last_error
                for load in loads
            )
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
        hosts = (self._ports.gateway.hosts, self._ports.admin.hosts)
        access.check_access(config, *hosts, had_keys=bool(running.keys))
        await in_time(load_certificate, config, self._ports.tls)
        await in_time(_require_writable, config, running)
        token = await in_time(self.lifecycle.admin_token.renewed, config, self._state_folder)
        await in_time(note_keys, self._state_folder, config)
        self.core.config.publish(token.added_to(config))
        self.core.use_sources(self._discovery.sources_for(config.discovery))
        self.lifecycle.admin_token = token
        self.lifecycle.reload_error = self.lifecycle.upgrade_error = None
        self.lifecycle.awaiting_restart = tuple(kept)
        self.log_access(config)
        if kept:
            log.warning("some changes need a restart", settings=", ".join(kept))

    def log_access(self, config: Config) -> None:
        hosts = self._ports.gateway.hosts
        log.info(
            "who can get in",
            gateway=access.gateway_users(config, hosts),
            admin=access.admin_users(config),
            admin_token=self.lifecycle.admin_token.whereabouts,
        )
        for risk in access.risks(config, hosts):
            log.warning("access may be wider than meant", detail=risk.detail, remedy=risk.remedy)

    async def drain(self) -> None:
        """Finish the open requests, within the grace period."""
        self.lifecycle.stopping = True
        self.core.sampler.offer(Watching(refresh=True))  # open dashboards should hear it first
        if delay := self.core.config.value.shutdown_delay_secs:
            self.gateway.go_unready()  # load balancers take a while to notice
            await trio.sleep(delay)
        if self._ports.socket_activated:  # systemd keeps it open, so newcomers wait for a restart
            self._ports.gateway.pause()
            await self.gateway.hand_over()
        elif self.core.config.value.reuse_port:
            self._ports.gateway.leave_to_others()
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


async def in_time(work: Callable[..., T], *args: object) -> T:
    """Signals wait for a reload, so a mount that hangs must not hold that up for ever."""
    with trio.move_on_after(_FILE_SECS):
        return await trio.to_thread.run_sync(work, *args, abandon_on_cancel=True)
    raise ConfigError("", f"a file was not read or written within {_FILE_SECS:g} s")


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
    config = checked_config(config)
    _require_writable(config)
    activated = predecessor.socket_activated if predecessor else "gateway" in sockets
    inherited = predecessor.sockets if predecessor else sockets
    async with _open_ports(config, inherited, activated) as ports:
        admin_port = config.admin_port and ports.admin.number
        folder = make_state_folder(replace(config, admin_port=admin_port))
        if predecessor:
            had_keys = await predecessor.has_keys(ports.gateway.url, config)
        else:
            had_keys = last_had_keys(folder, config, access.is_local(ports.gateway.hosts))
        access.check_access(config, ports.gateway.hosts, ports.admin.hosts, had_keys)
        first_fleet = await predecessor.first_fleet() if predecessor else None
        daemon = Daemon(config, ports, folder, predecessor, first_fleet)

        async with trio.open_nursery() as nursery:
            await daemon.start_actors(nursery)
            daemon.log_access(config)
            if predecessor:
                await daemon.take_over(predecessor, nursery)
            note_keys(folder, config)
            if predecessor and catch_up:
                await catch_up(daemon)
            # These two are not supervised: a restart would close the port and every connection.
            nursery.start_soon(daemon.serve_gateway)
            nursery.start_soon(daemon.serve_admin)
            log.info("listening", gateway=daemon.url, admin=daemon.admin_url)
            task_status.started(daemon)


@asynccontextmanager
async def _open_ports(
    config: Config, inherited: Mapping[str, Sequence[socket.socket]], socket_activated: bool
) -> AsyncIterator[Ports]:
    tls = load_certificate(config)
    of_gateway, of_admin = inherited.get("gateway", ()), inherited.get("admin", ())
    gateway = await Port.open(config.host, config.port, of_gateway, tls, config.reuse_port)
    with closing(gateway):
        admin = await Port.open(config.admin_host, config.admin_port, of_admin, tls)
        with closing(admin):
            yield Ports(gateway, admin, tls, socket_activated)
