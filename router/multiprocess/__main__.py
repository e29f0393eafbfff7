"""A gateway process's start and end. The core runs this; it is not a command for people."""

import os
import signal
import socket
import sys
import time
from typing import NoReturn

import structlog
import trio

from router.multiprocess.gateway_end import GatewayEnd
from router.multiprocess.protocol import RELEASE
from router.process import logs
from router.process.garbage_collection import keep_collections_short

log = structlog.get_logger()


class _CoresClock(trio.abc.Clock):
    """Messages carry times, and trio would give each process's clock a random offset."""

    def __init__(self, offset: float) -> None:
        self._offset = offset

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self._offset + time.perf_counter()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return deadline - self.current_time()


async def _serve(messages: socket.socket, connections: socket.socket) -> None:
    async with trio.open_nursery() as nursery:
        await GatewayEnd(messages, connections, nursery).run()
        _exit(0)


def _exit(status: int) -> NoReturn:
    """At once: no request can go on without the core, and a thread may be busy for long."""
    logs.flush_all()
    os._exit(status)


def main(number: str, release: str, clock_offset: str, messages: str, connections: str) -> None:
    # systemd signals every process of a service, but the core alone decides what follows.
    for each in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR2):
        signal.signal(each, signal.SIG_IGN)
    logs.configure_logs()
    structlog.contextvars.bind_contextvars(process=int(number))
    if release != RELEASE:
        log.critical("another release was installed; upgrade the daemon", running=release)
        _exit(1)
    keep_collections_short()
    sockets = socket.socket(fileno=int(messages)), socket.socket(fileno=int(connections))
    try:
        trio.run(_serve, *sockets, clock=_CoresClock(float(clock_offset)))
    except Exception:
        log.critical("gateway process crashed", exc_info=True)
    _exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
