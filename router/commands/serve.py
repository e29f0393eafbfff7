"""`warmroute serve`: the daemon, with its signals and its conversation with systemd."""

import argparse
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
import trio

from actors.runtime.supervisor import CrashLoop
from messages.config import Config
from router.commands import STOP_SIGNALS, announce_ready, raise_descriptor_limit
from router.config.convert import ConfigError
from router.config.loader import add_config_arguments, load_config
from router.daemon import Daemon, serve
from router.process import systemd
from router.process.garbage_collection import return_free_memory, sweep_young_objects
from router.process.logs import configure_logs
from router.upgrade import Predecessor, UpgradeError

log = structlog.get_logger()

add_arguments = add_config_arguments


def run(arguments: argparse.Namespace) -> int:
    config = load_config(arguments)
    predecessor = Predecessor.find()
    configure_logs(config.log_level, config.log_format)
    raise_descriptor_limit()
    status = 0
    try:
        trio.run(_serve, config, partial(_load_again, arguments), predecessor)
    except* CrashLoop:
        log.critical("exiting, because an essential actor keeps crashing")
        status = 1
    return status


def _load_again(arguments: argparse.Namespace) -> Config:
    # A file caught while it is being rewritten would remove every worker and key.
    with suppress(OSError):
        if arguments.config and not arguments.config.stat().st_size:
            raise ConfigError(str(arguments.config), "is empty")
    return load_config(arguments)


def _activated_sockets() -> dict[str, list[socket.socket]]:
    """A socket named "admin" is the admin port, and any other the gateway's."""
    ports: dict[str, list[socket.socket]] = {}
    for name, sockets in systemd.inherited_sockets().items():
        ports.setdefault("admin" if name == "admin" else "gateway", []).extend(sockets)
    return ports


async def _serve(
    config: Config, load: Callable[[], Config], predecessor: Predecessor | None
) -> None:
    start = partial(serve, config, sockets=_activated_sockets(), predecessor=predecessor)
    with trio.open_signal_receiver(signal.SIGHUP, signal.SIGUSR2, *STOP_SIGNALS) as signals:
        async with trio.open_nursery() as nursery:
            daemon: Daemon = await nursery.start(start)
            nursery.start_soon(systemd.feed_watchdog, daemon.actors_answer)
            nursery.start_soon(return_free_memory)
            announce_ready(f"Serving on {daemon.url}")
            nursery.start_soon(sweep_young_objects)
            upgrading = trio.CancelScope()
            while (number := await anext(signals)) not in STOP_SIGNALS:
                if daemon.core.handing_over:
                    log.warning("signal ignored, because of an upgrade", signal=number)
                elif number == signal.SIGHUP:
                    await _reload(daemon, load)
                else:
                    daemon.core.handing_over, upgrading = True, trio.CancelScope()
                    nursery.start_soon(_upgrade, daemon, nursery, upgrading)

            upgrading.cancel()
            config = daemon.core.config.value
            longest = config.shutdown_delay_secs + config.shutdown_grace_period_secs
            log.info("draining", at_most_secs=longest)
            systemd.notify("STOPPING=1", "STATUS=Draining")
            nursery.start_soon(_drain, daemon, nursery.cancel_scope)
            while await anext(signals) != signal.SIGINT:
                pass  # process managers repeat SIGTERM; only Ctrl-C cuts the drain short
            nursery.cancel_scope.cancel()
    log.info("stopped")


async def _upgrade(daemon: Daemon, everything: trio.Nursery, upgrading: trio.CancelScope) -> None:
    with upgrading:
        try:
            await daemon.upgrade(everything)
        except UpgradeError as error:
            daemon.core.handing_over = False
            daemon.lifecycle.upgrade_error = str(error)
            log.error("upgrade failed; this process carries on", error=str(error))
            systemd.notify(f"STATUS=Serving on {daemon.url}; the last upgrade failed: {error}")
            return
        await daemon.gateway.see_out()
        await daemon.gateway.drain()
        everything.cancel_scope.cancel()


async def _drain(daemon: Daemon, everything: trio.CancelScope) -> None:
    await daemon.drain()
    everything.cancel()


async def _reload(daemon: Daemon, load: Callable[[], Config]) -> None:
    systemd.notify_reloading()
    status = f"Serving on {daemon.url}"
    try:
        config = await trio.to_thread.run_sync(load)
        await daemon.reload(config)
    except Exception as error:  # a plugin's check may raise anything
        unexpected = not isinstance(error, ConfigError)
        log.error(
            "reload failed; the old configuration stays", error=str(error), exc_info=unexpected
        )
        daemon.lifecycle.reload_error = str(error)
        status += f"; the last reload failed: {error}"
    else:
        configure_logs(config.log_level, config.log_format)
        log.info("configuration reloaded")
    systemd.notify("READY=1", f"STATUS={status}")
