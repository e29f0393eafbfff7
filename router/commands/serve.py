"""`warmroute serve`: the daemon, with its signals and its conversation with systemd."""

import argparse
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial

import structlog
import trio

from actors.runtime.supervisor import CrashLoop
from messages.config import Config
from router.commands import STOP_SIGNALS, announce_ready, raise_descriptor_limit
from router.commands.flag_report import parse_or_refuse
from router.config.convert import ConfigError
from router.config.loader import add_config_arguments, load_config
from router.daemon import Daemon, in_time, serve
from router.process import systemd
from router.process.garbage_collection import MEMORY_UPKEEP
from router.process.logs import configure_logs
from router.upgrade import Predecessor, UpgradeError

log = structlog.get_logger()

_EXIT_SECS = 30.0  # after the drain

Load = Callable[[], Config]

parse = parse_or_refuse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    predecessor = Predecessor.find()
    config = load_config(arguments, again=bool(predecessor))
    if predecessor:
        predecessor.detach()
    configure_logs(config.log_level, config.log_format)
    raise_descriptor_limit()
    status = 0
    try:
        trio.run(_serve, config, partial(load_config, arguments, again=True), predecessor)
    except* CrashLoop:
        log.critical("exiting, because an essential actor keeps crashing")
        status = 1
    return status


def _activated_sockets() -> dict[str, list[socket.socket]]:
    """A socket named "admin" is the admin port, and any other the gateway's."""
    ports: dict[str, list[socket.socket]] = {}
    for name, sockets in systemd.inherited_sockets().items():
        ports.setdefault("admin" if name == "admin" else "gateway", []).extend(sockets)
    return ports


async def _serve(config: Config, load: Load, predecessor: Predecessor | None) -> None:
    start = partial(
        serve,
        config,
        sockets=_activated_sockets(),
        predecessor=predecessor,
        catch_up=partial(_read_again, load=load, unless=config),  # a key may have been revoked
    )
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGUSR2, *STOP_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            daemon: Daemon = await nursery.start(start)
            watchdog = partial(systemd.feed_watchdog, daemon.actors_answer)
            daemon.core.keep_up({"watchdog": watchdog, **MEMORY_UPKEEP})
            announce_ready(_status(daemon))
            if sys.stdout.isatty():  # else the token would reach a log
                print(f"Dashboard: {daemon.dashboard_url}", flush=True)
            upgrade = _Upgrade(daemon, load)
            while (number := await anext(signals)) not in STOP_SIGNALS:
                if number == signal.SIGHUP and daemon.core.handing_over:
                    upgrade.pass_on_reload()
                elif number == signal.SIGHUP:
                    await _reload(daemon, load)
                elif daemon.core.handing_over:
                    log.warning("SIGUSR2 ignored, because of an upgrade")
                else:
                    daemon.core.handing_over, upgrade = True, _Upgrade(daemon, load)
                    nursery.start_soon(upgrade.run, nursery)

            upgrade.life.cancel()
            config = daemon.core.config.value
            longest = config.shutdown_delay_secs + config.shutdown_grace_period_secs
            log.info("draining", at_most_secs=longest)
            patience = f"EXTEND_TIMEOUT_USEC={(longest + _EXIT_SECS) * 1e6:.0f}"
            systemd.notify("STOPPING=1", "STATUS=Draining", patience)
            nursery.start_soon(_drain, daemon, nursery.cancel_scope)
            while await anext(signals) != signal.SIGINT:
                pass  # process managers repeat SIGTERM; only Ctrl-C cuts the drain short
            nursery.cancel_scope.cancel()
    log.info("stopped")


class _Upgrade:
    def __init__(self, daemon: Daemon, load: Load) -> None:
        self.life = trio.CancelScope()
        self._daemon = daemon
        self._load = load
        self._owes_reload = False

    def pass_on_reload(self) -> None:
        if successor := self._daemon.successor:
            successor.order_reload()
        else:  # a successor reads the file again as it takes over
            self._owes_reload = True
            log.info("the reload will be applied when the upgrade ends")

    async def run(self, everything: trio.Nursery) -> None:
        daemon = self._daemon
        with self.life:
            try:
                await daemon.upgrade(everything)
            except UpgradeError as error:
                log.error("upgrade failed; this process carries on", error=str(error))
                while self._owes_reload:
                    self._owes_reload = False
                    await _reload(daemon, self._load)
                daemon.core.handing_over, daemon.lifecycle.upgrade_error = False, str(error)
                systemd.notify(f"STATUS={_status(daemon)}")
                return
            await daemon.see_out()
            everything.cancel_scope.cancel()


async def _drain(daemon: Daemon, everything: trio.CancelScope) -> None:
    await daemon.drain()
    everything.cancel()


async def _reload(daemon: Daemon, load: Load) -> None:
    systemd.notify_reloading()
    await _read_again(daemon, load)
    systemd.notify("READY=1", f"STATUS={_status(daemon)}")


async def _read_again(daemon: Daemon, load: Load, unless: Config | None = None) -> None:
    """Apply the configuration, unless it equals the one given."""
    try:
        if (config := await in_time(load)) != unless:
            await daemon.reload(config)
            configure_logs(config.log_level, config.log_format)
            log.info("configuration reloaded")
    except Exception as error:  # a plugin's check may raise anything
        unexpected = not isinstance(error, ConfigError)
        log.error(
            "reload failed; the old configuration stays", error=str(error), exc_info=unexpected
        )
        daemon.lifecycle.reload_error = str(error)


def _status(daemon: Daemon) -> str:
    errors = {"reload": daemon.lifecycle.reload_error, "upgrade": daemon.lifecycle.upgrade_error}
    failed = (f"; the last {order} failed: {error}" for order, error in errors.items() if error)
    return f"Serving on {daemon.url}{''.join(failed)}"
