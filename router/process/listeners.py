"""The daemon's listening sockets: bound here or inherited from systemd, plain or TLS."""

import errno
import ipaddress
import os
import socket
import ssl
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

import trio

_BACKLOG = 0xFFFF
_EVERYWHERE = "*"  # IPv4 and IPv6, or whichever of them the kernel has


def listener_url(host: str, port: int, *, encrypted: bool) -> str:
    """Where a client on this machine reaches it."""
    host = {_EVERYWHERE: "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if encrypted else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


class PausableListener(trio.abc.Listener[trio.SocketStream]):
    """Once paused, new connections wait in the kernel's queue for the socket's next owner."""

    def __init__(self, listener: trio.SocketListener) -> None:
        self.socket = listener.socket
        self._listener = listener
        self._accepting = trio.CancelScope()
        self._paused = False
        self._last: list[trio.SocketStream] = []

    def pause(self) -> None:
        self._paused = True
        self._accepting.cancel()

    def close(self) -> None:
        self.pause()
        self.socket.close()

    def take_waiting(self) -> None:
        """Accept all that the kernel has queued for this socket, which closing it would reset."""
        # It ends when the queue is empty, or at once if an upgrade has closed the socket.
        with suppress(OSError), socket.socket(fileno=os.dup(self.socket.fileno())) as twin:
            for _ in range(_BACKLOG):
                accepted = trio.socket.from_stdlib_socket(twin.accept()[0])
                self._last.append(trio.SocketStream(accepted))

    async def accept(self) -> trio.SocketStream:
        while not self._last:
            with trio.CancelScope() as self._accepting:
                if self._paused:
                    await trio.sleep_forever()
                # An accept that has already woken is not cancelled, and finds the socket closed.
                with suppress(trio.ClosedResourceError):
                    return await self._listener.accept()
                self._paused = True
        return self._last.pop()

    async def aclose(self) -> None:
        await self._listener.aclose()


class Port:
    """One of the daemon's ports, on each address of its host."""

    def __init__(
        self, listeners: Sequence[trio.SocketListener], tls: ssl.SSLContext | None
    ) -> None:
        self.plain = [PausableListener(listener) for listener in listeners]
        self.listeners: list[trio.abc.Listener[Any]] = [
            trio.SSLListener(listener, tls, https_compatible=True) if tls else listener
            for listener in self.plain
        ]
        self.hosts: list[str] = [listener.socket.getsockname()[0] for listener in listeners]
        host, port = listeners[0].socket.getsockname()[:2]
        self.number: int = port
        self.url = listener_url(host, port, encrypted=bool(tls))

    @classmethod
    async def open(
        cls,
        host: str,
        port: int,
        inherited: Sequence[socket.socket],
        tls: ssl.SSLContext | None,
        shared: bool = False,
    ) -> "Port":
        if inherited:
            sockets = map(trio.socket.from_stdlib_socket, inherited)
            return cls([trio.SocketListener(sock) for sock in sockets], tls)
        try:
            return cls(await _listeners(host.strip("[]"), port, shared), tls)
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise OSError(f"cannot listen on {host}:{port}: {reason}") from None

    def pause(self) -> None:
        for listener in self.plain:
            listener.pause()

    def close(self) -> None:
        for listener in self.plain:
            listener.close()

    def leave_to_others(self) -> None:
        """Close a port that is shared with `reuse_port`, and serve those who were waiting."""
        for listener in self.plain:
            listener.take_waiting()
            listener.close()


async def _listeners(host: str, port: int, shared: bool) -> list[trio.SocketListener]:
    """The kernel spreads connections over all of this user's processes that listen `shared`."""
    name = None if host == _EVERYWHERE else host
    found = await trio.socket.getaddrinfo(name, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE)
    sockets: list[socket.socket] = []
    with ExitStack() as on_failure:
        for number, (family, *_, address) in enumerate(found, 1):
            try:
                at = (address[0], port, *address[2:])
                bound = socket.create_server(at, family=family, backlog=_BACKLOG, reuse_port=shared)
            except OSError as error:
                if error.errno != errno.EAFNOSUPPORT or (number == len(found) and not sockets):
                    raise
            else:
                sockets.append(on_failure.enter_context(bound))
                port = bound.getsockname()[1]  # one that was picked holds for every address
        on_failure.pop_all()
    return [trio.SocketListener(trio.socket.from_stdlib_socket(each)) for each in sockets]
