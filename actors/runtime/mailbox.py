"""An actor's inbox."""

from collections.abc import Iterator
from itertools import chain
from typing import Generic, TypeVar

import trio

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A bounded trio channel that outlives its actor, so a restart loses no queued message.

    When `capacity` is reached, `offer` refuses and `deliver` uses the reserve. Size the reserve
    by what can be outstanding, such as open requests. `send` waits once both are used up.
    """

    def __init__(self, capacity: int, reserve: int = 0) -> None:
        self.capacity = capacity
        self.accepted = 0
        self.dropped = 0
        self._taken = 0
        self._sender, self._receiver = trio.open_memory_channel[T](capacity + reserve)

    @property
    def depth(self) -> int:
        return self._receiver.statistics().current_buffer_used

    def offer(self, message: T) -> bool:
        if self.accepted - self._taken >= self.capacity:
            self.dropped += 1
            return False
        return self._put(message)

    def deliver(self, message: T) -> None:
        self._put(message)

    async def send(self, message: T) -> None:
        await self._sender.send(message)
        self.accepted += 1

    async def receive(self) -> T:
        message = await self._receiver.receive()
        self._taken += 1
        return message

    async def batch(self) -> Iterator[T]:
        """Wait for one message, and go on to those behind it."""
        return chain((await self.receive(),), self.pending())

    def pending(self, limit: int = 256) -> Iterator[T]:
        """Take what is already queued, one at a time, so that a crash loses only one."""
        for _ in range(limit):
            if self._taken == self.accepted:  # cheaper than the exception
                return
            try:
                message = self._receiver.receive_nowait()
            except trio.WouldBlock:
                return
            self._taken += 1
            yield message

    def _put(self, message: T) -> bool:
        try:
            self._sender.send_nowait(message)
        except trio.WouldBlock:
            self.dropped += 1
            return False
        self.accepted += 1
        return True
