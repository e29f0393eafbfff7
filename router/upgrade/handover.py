"""The link between a daemon and its successor, for as long as both run."""

import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import msgspec
import trio

from actors.runtime.mailbox import Mailbox
from messages.address import Address
from messages.inboxes import SelectorInbox
from messages.upgrade import Handover, ShareBindings, SharedBindings, TakeBindings

INHERITANCE_VARIABLE = "WARMROUTE_INHERITANCE"
MERGE_SECS = 30.0

_UNSENT_LINES = 65536
_ROOM_POLL_SECS = 0.005


class UpgradeError(OSError):
    """The old daemon carries on, and the new one exits."""


class HandoverLink:
    """One end. Bindings cross it by themselves, in both directions."""

    def __init__(self, sock: socket.socket) -> None:
        self.stepped = trio.Event()
        self.ended = trio.Event()
        self._stream = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        self._outbox = Mailbox[Handover | SharedBindings | None](0, _UNSENT_LINES)
        self._unread = b""

    async def peek(self) -> Handover:
        """The first line, which `run` will hear too."""
        with suppress(trio.BrokenResourceError):
            async for data in self._stream:
                self._unread += data
                if b"\n" in data:
                    return msgspec.json.decode(self._unread.partition(b"\n")[0], type=Handover)
        raise UpgradeError("the old daemon ended before it had handed over")

    def say(self, line: Handover) -> None:
        self._outbox.deliver(line)

    async def say_in_turn(self, line: Handover) -> None:
        """For long lines, which should not pile up."""
        while self._outbox.depth > 4 and not self.ended.is_set():
            await trio.sleep(_ROOM_POLL_SECS)
        self.say(line)

    async def hang_up(self) -> None:
        """Once all that was said has been sent."""
        self._outbox.deliver(None)
        await self.ended.wait()

    async def run(
        self, selector: Address[SelectorInbox], hear: Callable[[Handover], Awaitable[None]]
    ) -> None:
        """Returns when either daemon has gone."""
        selector.deliver(ShareBindings(self._outbox, ("response", "session")))
        try:
            async with self._stream, trio.open_nursery() as nursery:
                nursery.start_soon(self._write, nursery.cancel_scope)
                async for line in self._lines():
                    if line.bindings:
                        selector.deliver(TakeBindings(line.bindings.bound, self._outbox))
                    await hear(line)
                    if line.step:
                        self.stepped.set()
                nursery.cancel_scope.cancel()
        finally:
            selector.deliver(ShareBindings(self._outbox, ()))
            self.ended.set()

    async def _lines(self) -> AsyncIterator[Handover]:
        with suppress(trio.BrokenResourceError):
            while True:
                *lines, self._unread = self._unread.split(b"\n")
                for line in lines:
                    yield msgspec.json.decode(line, type=Handover)
                if not (data := await self._stream.receive_some()):
                    return
                self._unread += data

    async def _write(self, link: trio.CancelScope) -> None:
        with suppress(trio.BrokenResourceError):
            while (item := await self._outbox.receive()) is not None:
                line = item if isinstance(item, Handover) else Handover(bindings=item)
                await self._stream.send_all(msgspec.json.encode(line) + b"\n")
            link.cancel()
