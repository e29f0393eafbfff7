"""The programs of a soak, each a process of its own, and their ports."""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import trio

from tests.support.command import children_of


def hold_a_port(held):
    """Bound but not listening, so that it stays ours while its server is dead."""
    sock = held.enter_context(socket.socket())
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(("127.0.0.1", 0))
    return sock


class Process:
    def __init__(self, command, log, **options):
        self.command = command
        self.log = log
        log.touch()
        self.process = None
        self._options = options

    async def start(self):
        with self.log.open("ab") as log:
            self.process = await trio.lowlevel.open_process(
                self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._options
            )

    async def kill(self):
        if self.process:
            self.process.kill()
            with trio.CancelScope(shield=True):
                await self.process.wait()

    def usage(self):
        """Resident MiB and open descriptors, its children's included."""
        pages = descriptors = 0
        for pid in (self.process.pid, *children_of(self.process.pid)):
            with suppress(OSError):  # it has just been killed
                pages += int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                descriptors += len(os.listdir(f"/proc/{pid}/fd"))
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, descriptors
