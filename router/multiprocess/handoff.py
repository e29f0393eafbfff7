"""Passes accepted connections from the core to one gateway process."""

import fcntl
import socket
import sys
import termios
from contextlib import suppress

import trio

_STALL_SECS = 0.25


def take_connection(sock: socket.socket) -> trio.SocketStream | None:
    """Raises `BlockingIOError` if none waits, and `EOFError` if the core has gone."""
    data, descriptors, *_ = socket.recv_fds(sock, 1, 1)
    if not data:
        raise EOFError
    for descriptor in descriptors:  # none if this process has run out of them
        return trio.SocketStream(trio.socket.socket(fileno=descriptor))
    return None


class ConnectionHandoff:
    """The core keeps both ends, so that it can take back what the process leaves waiting.

    The kernel gives each connection to exactly one of the two.
    """

    def __init__(self) -> None:
        self._near_end, self.far_end = socket.socketpair()
        self._near_end.setblocking(False)
        self.far_end.setblocking(False)
        self.handed = 0  # and not taken back

    def close(self) -> None:
        self._near_end.close()
        self.far_end.close()

    def offer(self, stream: trio.SocketStream) -> bool:
        try:
            socket.send_fds(self._near_end, [b"."], [stream.socket.fileno()])
        except OSError:  # the process is far behind
            return False
        self.handed += 1
        return True

    async def stalled(self) -> None:
        """Returns once connections have waited, and the process has taken none for a while."""
        while True:
            handed, taken = self.handed, self._taken()
            await trio.sleep(_STALL_SECS)
            if handed > taken == self._taken():
                return

    def take_back(self) -> list[trio.SocketStream]:
        streams = []
        with suppress(BlockingIOError):
            while True:
                streams.append(take_connection(self.far_end))
                self.handed -= 1
        return list(filter(None, streams))

    def _taken(self) -> int:
        waiting = fcntl.ioctl(self.far_end, termios.FIONREAD, bytes(4))  # a byte for each
        return self.handed - int.from_bytes(waiting, sys.byteorder)
