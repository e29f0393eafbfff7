"""Starts everything in this process. Signals and systemd are the `serve` command's business."""

import socket
import ssl
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

import structlog
import trio
from msgspec.structs import replace

from actors.runtime.replies import NoAnswer, ask
from messages.config import Config
from messages.fleet import UpdateWorker
from messages.load import InspectSelector, SelectorStatus
from messages.supervision import InspectSupervisor
from router.admin.api import Admin
from router.admin.app import create_app
from router.admin.dashboard.sampler import Sampler
from router.admin.server import serve_admin
from router.config import access
from router.config.loader import checked_config, require_admin_token
from router.engines import HttpProbe
from router.gateway import Gateway
from router.http.client import HttpClient
from router.process.listeners import Port, load_certificate
from router.process.metrics import Metrics
from router.prompts import Prompts
from router.storage.state_file import StateFile
from router.tree import Core

log = structlog.get_logger()

RESTART_SETTINGS = (
    "host",
    "port",
    "admin_host",
    "admin_port",
    "reuse_port",
    "cluster",
    "shared_key_path",
    "state_dir",
    "tls_cert_path",
    "tls_key_path",
)

_NO_WORKER = 0  # ids start at 1
_START_SECS = 60.0
_DISCOVERY_SECS = 5.0


@dataclass
class Daemon:
    core: Core
    gateway: Gateway
    _gateway_port: Port
    _admin_port: Port
    _tls: ssl.SSLContext | None
    _socket_activated: bool

    @property
    def url(self) -> str:
        return self._gateway_port.url

    @property
    def admin_url(self) -> str:
        return self._admin_port.url

    async def serve_gateway(self) -> None:
        config = self.core.config.value
        if config.reuse_port or (self._socket_activated and self.core.fleet.value.workers):
            # Those who waited through a restart would be refused before workers are discovered.
            with trio.move_on_after(_DISCOVERY_SECS):
                while await self.gateway.unready_reason() or await self._some_unprobed():
                    await trio.sleep(0.05)
        await self.gateway.serve(self._gateway_port.listeners)

    async def _some_unprobed(self) -> bool:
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
        kept = {
            name: getattr(running, name)
            for name in RESTART_SETTINGS
            if getattr(running, name) != getattr(config, name)
        }
        config = checked_config(replace(config, **kept))
        for host in self._admin_port.hosts:
            require_admin_token(config, host)
        await trio.to_thread.run_sync(load_certificate, config, self._tls)
        self.core.config.publish(config)
        self.log_access(running)
        if kept:
            log.warning("some changes need a restart", settings=", ".join(kept))

    def log_access(self, before: Config | None = None) -> None:
        config, hosts = self.core.config.value, self._gateway_port.hosts
        users = {
            "gateway": access.gateway_users(config, hosts),
            "admin": access.admin_users(config),
        }
        log.info("who can get in", **users)
        for risk in access.risks(config, hosts, before):
            log.warning("access may be wider than meant", detail=risk.detail, remedy=risk.remedy)

    async def drain(self) -> None:
        """Finish the open requests, within the grace period."""
        if self._socket_activated or self.core.config.value.reuse_port:
            # systemd keeps the socket open, so newcomers can wait for the next process.
            self._gateway_port.pause()
            if not self._socket_activated:
                self._gateway_port.close()  # the kernel sends them to the other replicas
            await self.gateway.hand_over()
        await self.gateway.drain()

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
        return True


async def serve(
    config: Config,
    *,
    sockets: Mapping[str, Sequence[socket.socket]] = {},
    task_status: trio.TaskStatus[Daemon] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Run until cancelled. `sockets` may hold listening ones for "gateway" and "admin"."""
    config = checked_config(config)
    tls = load_certificate(config)
    state = StateFile.open(config)
    with ExitStack() as ports:
        gateway_port = await Port.open(
            config.host, config.port, sockets.get("gateway", ()), tls, config.reuse_port
        )
        ports.enter_context(closing(gateway_port))
        admin_port = await Port.open(
            config.admin_host, config.admin_port, sockets.get("admin", ()), tls
        )
        ports.enter_context(closing(admin_port))
        for host in admin_port.hosts:
            require_admin_token(config, host)

        core: Core = Core(config, lambda spec: HttpProbe(client, core.config, spec), state)
        client = HttpClient(core.config)
        prompts = Prompts(core.config, client, core.key.seed)
        metrics = Metrics()
        cluster = None
        if config.cluster:
            from router.storage.cluster import join_cluster  # its libraries take time and memory

            cluster = join_cluster(
                core, config.cluster, f"{socket.gethostname()}:{admin_port.number}"
            )
        gateway = Gateway(core, client, prompts, metrics)
        admin = Admin(core, prompts, metrics, state)
        sampler = Sampler(admin)
        app = create_app(admin, sampler)
        daemon = Daemon(core, gateway, gateway_port, admin_port, tls, "gateway" in sockets)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(core.run, gateway.transports, sampler.run, cluster)
            nursery.start_soon(client.run)
            nursery.start_soon(prompts.run)
            await daemon.actors_answer(_START_SECS)  # the stored workers are in the fleet by then
            nursery.start_soon(daemon.serve_gateway)
            nursery.start_soon(serve_admin, app, admin_port.listeners)
            log.info("listening", gateway=daemon.url, admin=daemon.admin_url)
            daemon.log_access()
            task_status.started(daemon)
