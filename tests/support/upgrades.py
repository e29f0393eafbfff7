"""A daemon under a stand-in for systemd, and its successors."""

import os
import signal
from contextlib import asynccontextmanager, suppress

from tests.support.client import Client
from tests.support.command import children_of, free_ports, warmroute
from tests.support.waiting import eventually


@asynccontextmanager
async def daemon_with(nursery, manager, path, ports=None):
    ports = ports or free_ports(2)
    command = warmroute("serve", "--config", path, "--port", ports[0], "--admin-port", ports[1])
    async with manager.start(command) as daemon:
        daemon.client, daemon.admin = (Client(nursery, f"http://127.0.0.1:{p}") for p in ports)
        daemon.successors = []
        await daemon.ready(daemon.client)
        try:
            yield daemon
        finally:
            for pid in {*daemon.successors, *children_of(daemon.process.pid)}:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)


async def upgrade(manager, daemon):
    os.kill([daemon.process.pid, *daemon.successors][-1], signal.SIGUSR2)
    await upgraded(manager, daemon)


async def upgraded(manager, daemon):
    await eventually(lambda: "BARRIER=1" in manager.heard, 90)
    *_, named = (x for x in manager.heard if x.startswith("MAINPID="))
    daemon.successors.append(int(named.partition("=")[2]))
    await manager.hears("BARRIER=1")
    await manager.hears("READY=1")
