"""Questions to an actor, and the way back for its answers."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Generic, TypeVar

import trio

from actors.runtime.deadlines import Waiter
from messages.address import Address, Reply

T = TypeVar("T")
M = TypeVar("M")
K = TypeVar("K")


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


async def ask_each(
    addresses: Mapping[K, Address[M]], question: Callable[[Reply[T]], M], timeout: float
) -> dict[K, T]:
    """Ask them all at once. Those that do not answer are left out."""
    answers: dict[K, T] = {}

    async def ask_one(key: K, address: Address[M]) -> None:
        with suppress(NoAnswer):
            answers[key] = await ask(address, question, timeout)

    async with trio.open_nursery() as nursery:
        for key, address in addresses.items():
            nursery.start_soon(ask_one, key, address)
    return answers
