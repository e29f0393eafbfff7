"""The `warmroute` command as a process. WARMROUTE_TEST_COMMAND names an installed one."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import trio

from router.http.client import HttpError
from tests.support.waiting import eventually

_FROM_SOURCE = [
    sys.executable,
    "-c",
    "import sys, router.commands.cli; sys.exit(router.commands.cli.main())",
]


def warmroute(*arguments):
    installed = shlex.split(os.environ.get("WARMROUTE_TEST_COMMAND", ""))
    return [*(installed or _FROM_SOURCE), *map(str, arguments)]


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def children_of(pid):
    """Of any of its threads."""
    found = []
    for path in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += map(int, path.read_text().split())
    return found


def has_ended(pid):
    """Also if nobody has collected its status yet."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except OSError:
        return True


class Program:
    def __init__(self, process, log):
        self.process = process
        self._log = log

    @property
    def output(self):
        """Standard output and error so far."""
        return os.pread(self._log.fileno(), 2**24, 0).decode(errors="replace")

    async def wait(self, timeout=30):
        with trio.fail_after(timeout):
            return await self.process.wait()

    async def ready(self, client):
        """Wait until the gateway that `client` points at can serve."""

        async def is_ready():
            if self.process.returncode is not None:
                raise RuntimeError(f"it exited with {self.process.returncode}:\n{self.output}")
            try:
                return (await client.get("/readiness")).status == 200
            except HttpError:
                return False

        await eventually(is_ready, timeout=60)


@asynccontextmanager
async def running(command, **options):
    """Run `command` for the length of the block. A failed test shows its output."""
    with tempfile.TemporaryFile() as log:
        process = await trio.lowlevel.open_process(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options
        )
        program = Program(process, log)
        try:
            yield program
        finally:
            process.kill()
            with trio.CancelScope(shield=True):
                await process.wait()
            print(program.output)
