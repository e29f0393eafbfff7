"""A connection that pushes what it reads to a callback, so that a chunk costs no task switch.

On Linux one task reads every socket through an epoll set of its own. Elsewhere, each connection
gets an ordinary task that feeds the same callback.
"""

import os
import select
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress

import structlog
import trio
from trio.lowlevel import RunVar

from actors.runtime.deadlines import Waiter
from router.http.tls import TlsSession

Carrier = trio.SocketStream | TlsSession

USE_EPOLL = hasattr(select, "epoll")

_READ_SIZE = 65536
_WRITE_SIZE = 262144
_READS_A_TURN = 256
# Waking the process costs more than relaying a chunk, so many busy streams are read in rounds.
_GATHER_SECS = 0.004
_BUSY_LINKS, _BUSY_READS, _COUNTING_SECS = 128, 300, 0.1

_log = structlog.get_logger()


class LinkError(Exception):
    """The peer has gone, or has stopped reading."""


class Link(Waiter, ABC):
    """One task at a time may `wait` on a link, and one may `flush` it."""

    def __init__(self, carrier: Carrier) -> None:
        self._tls = carrier if isinstance(carrier, TlsSession) else None
        self.stream = carrier.stream if isinstance(carrier, TlsSession) else carrier
        self.closed = False
        self.read_at = 0.0  # trio's time, when `received` was last called
        self._unsent: deque[bytes | memoryview] = deque()
        self._begun = False  # the first of those is the rest of a write, and so is encrypted
        self._resumed: trio.Event | None = None  # exists while reading is paused
        self._fd = self.stream.socket.fileno()
        self._reactor = _Reactor.current() if USE_EPOLL else None
        if self._reactor:
            self._reactor.watch(self._fd, self)
        else:
            trio.lowlevel.spawn_system_task(self._read_in_task)
        if self._tls and not self._tls.established:
            self.pause()
        elif self._tls:
            trio.lowlevel.current_trio_token().run_sync_soon(self._catch_up)

    @abstractmethod
    def received(self, data: bytes) -> None:
        """Take the next bytes, without waiting."""

    @abstractmethod
    def ended(self, error: str | None) -> None:
        """Learn that the peer closed the connection, or that it broke. It is closed by now."""

    async def secure(self, patience: float) -> None:
        """Do the handshake, if one is due. Nothing is read until then."""
        if self._tls and not self._tls.established:
            try:
                with trio.fail_after(patience):
                    await self._tls.shake_hands()
            except (OSError, trio.TooSlowError, trio.BrokenResourceError, trio.ClosedResourceError):
                raise LinkError("the handshake failed") from None
            self.resume()
            self._catch_up()

    def write(self, data: bytes | memoryview) -> bool:
        """Send what the socket takes at once. False means that `flush` must send the rest."""
        if not (self.closed or self._unsent):
            if self._tls is None:
                return self._send_now(data)
            if len(data) <= _WRITE_SIZE:  # more would hold up the other links
                try:
                    return self._send_now(self._tls.encrypt(data))
                except OSError:
                    pass  # `flush` meets it again
        self._unsent.append(data)
        return False

    def _send_now(self, data: bytes | memoryview) -> bool:
        try:
            sent = os.write(self._fd, data)
        except OSError:
            sent = 0  # if it is more than a full buffer, `flush` meets it again
        if sent == len(data):
            return True
        self._unsent.append(memoryview(data)[sent:])
        self._begun = True
        return False

    async def flush(self, patience: float) -> None:
        """Send all that was written, unless the peer takes nothing for `patience` seconds."""
        try:
            while self._unsent:
                data, tls = memoryview(self._unsent[0]), None if self._begun else self._tls
                for start in range(0, len(data), _WRITE_SIZE):
                    part = data[start : start + _WRITE_SIZE]
                    with trio.fail_after(patience):
                        await self.stream.send_all(tls.encrypt(part) if tls else part)
                self._unsent.popleft()
                self._begun = False
        except trio.TooSlowError:
            raise LinkError(f"the peer read nothing for {patience:g} s") from None
        except (OSError, trio.BrokenResourceError, trio.ClosedResourceError):
            raise LinkError("the connection closed while sending") from None
        finally:
            if self._unsent:  # how much of it went out is unknown, so nothing may follow
                self._unsent.clear()
                self.close()

    def pause(self) -> None:
        if self._resumed is None and not self.closed:
            self._resumed = trio.Event()
            if self._reactor:
                self._reactor.unwatch(self._fd)

    def resume(self) -> None:
        if self._resumed is not None:
            self._resumed.set()
            self._resumed = None
            if self._reactor:
                self._reactor.watch(self._fd, self)

    def say_farewell(self) -> None:
        """After the last write."""
        if self._tls and not (self.closed or self._unsent):
            self._send_now(self._tls.farewell())

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        if self._reactor and self._resumed is None:
            self._reactor.unwatch(self._fd)
        self._reactor = None
        self.resume()
        self.wake()
        self.stream.socket.close()

    def _end(self, error: str | None) -> None:
        if not self.closed:
            self.close()
            self.ended(error)

    def _deliver(self, data: bytes, now: float) -> None:
        self.read_at = now
        try:
            if self._tls:
                self._decrypt(self._tls, data)
            else:
                self.received(data)
        except Exception:  # the reading task is shared, and must outlive any one connection
            _log.exception("connection failed")
            self._end("an internal error")

    def _decrypt(self, tls: TlsSession, data: bytes) -> None:
        try:
            data = tls.decrypt(data)
        except OSError as error:
            self._end(str(error))
            return
        if (replies := tls.replies()) and (self._unsent or not self._send_now(replies)):
            self._end("the peer renegotiates, and does not read")
        elif data:
            self.received(data)
        if tls.ended:
            self._end(None)

    def _catch_up(self) -> None:
        """With what arrived together with the end of the handshake."""
        if not self.closed:
            self._deliver(b"", trio.current_time())

    async def _read_in_task(self) -> None:
        try:
            while not self.closed:
                if self._resumed is not None:
                    await self._resumed.wait()
                elif data := await self.stream.receive_some(_READ_SIZE):
                    self._deliver(data, trio.current_time())
                else:
                    self._end(None)
        except Exception as error:  # anything that left a system task would end the process
            self._end(str(error.__cause__ or error) or "the connection broke")


_current_reactor: RunVar["_Reactor"] = RunVar("reactor")


class _Reactor:
    """The task that reads for all links of a trio run."""

    def __init__(self) -> None:
        self._watched: dict[int, Link] = {}
        self._epoll = select.epoll()
        trio.lowlevel.spawn_system_task(self._read)

    @classmethod
    def current(cls) -> "_Reactor":
        with suppress(LookupError):
            return _current_reactor.get()
        _current_reactor.set(reactor := cls())
        return reactor

    def watch(self, fd: int, link: Link) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        self._watched[fd] = link

    def unwatch(self, fd: int) -> None:
        del self._watched[fd]
        if not self._epoll.closed:
            self._epoll.unregister(fd)

    def _read_each(self, ready: list[tuple[int, int]]) -> list[tuple[Link, bytes]]:
        """All reads come before any callback: work of one kind is cheaper together."""
        arrivals = []
        for fd, _ in ready:
            if link := self._watched.get(fd):
                try:
                    arrivals.append((link, os.read(fd, _READ_SIZE)))
                except BlockingIOError:
                    pass
                except OSError as error:
                    link._end(error.strerror or "a socket error")
        return arrivals

    async def _read(self) -> None:
        reads, counting_until, busy = 0, 0.0, False
        with self._epoll as epoll:
            while True:
                began = trio.current_time()
                ready = epoll.poll(0, _READS_A_TURN)
                for link, data in self._read_each(ready):
                    if not data:
                        link._end(None)
                    elif not link.closed:
                        link._deliver(data, began)
                reads += len(ready)
                if began >= counting_until:
                    busy = reads >= _BUSY_READS and len(self._watched) >= _BUSY_LINKS
                    reads, counting_until = 0, began + _COUNTING_SECS
                if busy and 0 < len(ready) < _READS_A_TURN:
                    await trio.sleep_until(began + _GATHER_SECS)
                else:
                    await trio.lowlevel.wait_readable(epoll.fileno())
