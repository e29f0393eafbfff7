"""Stand-ins for systemd, and a request to keep open while it acts."""

import os
import socket
from contextlib import asynccontextmanager

import pytest
import trio

from tests.support.command import running
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

# Passes its first argument's descriptor as systemd does, and becomes the rest.
ACTIVATE = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.environ.update(LISTEN_PID=str(os.getpid()), LISTEN_FDS="1", LISTEN_FDNAMES="gateway")
os.execvp(sys.argv[2], sys.argv[2:])
"""


class Manager:
    """Stands in for systemd."""

    def __init__(self, nursery, sock, address):
        self.heard = []
        self._address = address
        nursery.start_soon(self._listen, sock)

    async def _listen(self, sock):
        with sock:
            while True:
                self.heard += (await sock.recv(4096)).decode().split("\n")

    async def hears(self, assignment):
        await eventually(lambda: assignment in self.heard, timeout=60)
        del self.heard[: self.heard.index(assignment) + 1]

    @asynccontextmanager
    async def start(self, command, **options):
        environment = os.environ | {"NOTIFY_SOCKET": self._address, "WATCHDOG_USEC": "1000000"}
        async with running(command, env=environment, **options) as program:
            await self.hears("READY=1")
            yield program


@pytest.fixture
async def manager(nursery, tmp_path_factory):
    address = str(tmp_path_factory.mktemp("run") / "notify")
    sock = trio.socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    await sock.bind(address)
    return Manager(nursery, sock, address)


async def hold_a_chat(nursery, client, worker):
    """Start a chat that the engine holds. The result lets it go, and waits for its end."""
    release, done = trio.Event(), trio.Event()
    worker.engine.faults.append(Fault(hold=release))

    async def chat():
        assert (await client.chat("hello")).usage["completion_tokens"] == 4
        done.set()

    async def finish():
        release.set()
        await done.wait()

    nursery.start_soon(chat)
    await eventually(lambda: not worker.engine.faults)
    return finish
