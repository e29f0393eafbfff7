"""`warmroute bridge`: runs beside an engine."""

import argparse
import os
from functools import partial

import structlog
import trio

from actors.runtime.supervisor import Run
from messages.config import Config
from router.bridge import BridgeSettings, run_bridge
from router.commands import announce_ready, raise_descriptor_limit, until_stopped
from router.config.convert import ConfigError, convert
from router.config.flags import add_flags, given_flags
from router.config.references import expand
from router.config.schema import settings_of
from router.process import systemd
from router.process.garbage_collection import thaw_when_grown
from router.process.logs import configure_logs

log = structlog.get_logger()

_LOG_SETTINGS = {name: settings_of(Config)[name] for name in ("log_level", "log_format")}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "settings", settings_of(BridgeSettings))
    add_flags(parser, "logs", _LOG_SETTINGS)


def run(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments, settings_of(BridgeSettings))
    settings = convert(expand(flags, os.environ), BridgeSettings)
    logs = convert(given_flags(arguments, _LOG_SETTINGS), Config)
    configure_logs(logs.log_level, logs.log_format)
    raise_descriptor_limit()
    trio.run(until_stopped, partial(_bridge, settings))
    return 0


async def _bridge(settings: BridgeSettings) -> None:
    upkeep: dict[str, Run] = {"watchdog": systemd.feed_watchdog, "thaw": thaw_when_grown}
    run = partial(run_bridge, settings, narrate=log.info, upkeep=upkeep)
    async with trio.open_nursery() as nursery:
        try:
            port = await nursery.start(run)
        except ValueError as error:
            raise ConfigError("", str(error)) from None
        announce_ready(f"Serving on port {port}")
