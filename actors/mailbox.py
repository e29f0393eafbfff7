"""The three ways that actors talk: mailboxes, replies and published snapshots."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Generic, TypeVar

import trio

from actors.waiter import Waiter
from messages.address import Address, Reply
from messages.fleet import Changed

T = TypeVar("T")
M = TypeVar("M")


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


class Published(Generic[T]):
    """The latest immutable snapshot from one owner. Anyone may read `value`."""

    def __init__(self, value: T) -> None:
        self.value = value
        self._watchers: list[Address[Changed]] = []

    def watch(self, watcher: Address[Changed]) -> None:
        """Send it `Changed` after each publication."""
        self._watchers.append(watcher)

    def unwatch(self, watcher: Address[Changed]) -> None:
        self._watchers.remove(watcher)

    def publish(self, value: T) -> None:
        self.value = value
        for watcher in self._watchers:
            watcher.deliver(Changed())

    @contextmanager
    def changes(self) -> Iterator[Mailbox[Changed]]:
        """A mailbox in which one `Changed` stands for any number."""
        self.watch(flag := Mailbox[Changed](1))
        try:
            yield flag
        finally:
            self.unwatch(flag)


class Answers(Waiter, Generic[T]):
    """The channel for the answers to one question. A trio channel costs ten times as much."""

    def __init__(self) -> None:
        self.unread: list[T] = []
        self._closed = False

    def send_nowait(self, value: T) -> None:
        if self._closed:
            raise trio.BrokenResourceError
        self.unread.append(value)
        self.wake()

    def close(self) -> None:
        """Either side may hang up."""
        self._closed = True
        self.wake()

    async def arrive(self, seconds: float) -> bool:
        """Whether there is an answer in `unread`, after waiting this long at most."""
        if not self.unread and not self._closed:
            self.deadline = trio.current_time() + seconds
            await self.wait()
        return bool(self.unread)


class NoAnswer(Exception):
    """The actor was too busy, too late, or crashed on the question."""


def answer(reply: Reply[T], value: T) -> bool:
    """Reply without waiting. False means that the caller has left, which is normal."""
    try:
        reply.send_nowait(value)
    except (trio.BrokenResourceError, trio.ClosedResourceError):
        return False
    return True


async def ask(address: Address[M], question: Callable[[Reply[T]], M], timeout: float = 5.0) -> T:
    answers = Answers[T]()
    message = question(answers)
    try:
        if address.offer(message) and await answers.arrive(timeout):
            return answers.unread[0]
    finally:
        answers.close()
    raise NoAnswer(f"no answer to {type(message).__name__}")
