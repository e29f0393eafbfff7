"""Makes a successor the child of systemd, which stops any other main process with SIGKILL.

The old daemon's child forks twice, and the first fork exits, so that systemd adopts the second.
The child stays as a stand-in. The old daemon names it as the main process, and it names the real
one in turn. Only the main process ever speaks, which is all that systemd allows by default.
"""

import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn, Self

import trio

from router.process import systemd

_HEARD_SECS = 5.0


class StandIn:
    def __init__(self, link: socket.socket) -> None:
        self._link = link

    @classmethod
    def leave_behind(cls) -> Self:
        """Returns in the adopted process. Call it before any thread or event loop is running."""
        os.setpgid(0, 0)  # so that the old daemon can kill them together
        ours, theirs = socket.socketpair()
        if first_fork := os.fork():
            ours.close()
            _stand_in(theirs, first_fork)
        if os.fork():
            os._exit(0)
        theirs.close()
        return cls(ours)

    async def dismiss(self) -> None:
        """Once the stand-in has been named as the main process, take its place."""
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(self._link))
        with trio.move_on_after(2 * _HEARD_SECS), suppress(trio.BrokenResourceError):
            async with stream:
                await stream.send_all(b"%d" % os.getpid())
                await stream.receive_some()  # its exit


def _stand_in(link: socket.socket, first_fork: int) -> NoReturn:
    for number in (signal.SIGHUP, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.waitpid(first_fork, 0)
    if not (pid := link.recv(32)):  # the successor has failed
        os._exit(1)
    systemd.notify(f"MAINPID={int(pid)}")
    systemd.wait_until_heard(_HEARD_SECS)  # it would not believe a process that has ended
    os._exit(0)
