"""A worker's response as it arrives, over any transport: held, or copied on to a client."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import trio
from msgspec import Struct

from actors.runtime.deadlines import Waiter
from messages.fleet import Worker
from messages.requests import MoveCause
from messages.routing import Usage
from router.http.exchange import Exchange
from router.http.wire import Headers

_READ_AHEAD_BYTES = 65536


class HttpError(Exception):
    """A request got no complete response. The message says why, and quotes no secret."""


class HttpTimeout(HttpError):
    """The peer was too slow."""


class HttpRefused(HttpError):
    """Nothing listens on the peer's port."""


class OutOfResources(HttpError):
    """This process lacks descriptors, ports or memory. It is no fault of the peer's."""


class GivenUp(HttpError):
    """The router stopped waiting, since the worker is failing."""


class Errand(Struct):
    """Whom a request went to. Until its answer is accepted, also the plan that it may retry."""

    worker: Worker
    plan: Any = None
    move: Callable[[MoveCause], None] | None = None  # afterwards, asks its stream to go elsewhere


class WorkerResponse(Waiter, ABC):
    """Every wait ends at `deadline`. Waits that fail raise `HttpError`."""

    errand: Errand | None = None

    def __init__(self) -> None:
        self.status = 0  # until its head has come
        self.headers: Headers = {}
        self.complete = False
        self._parts: list[bytes] = []
        self._buffered = self._wanted = 0
        self._idle_timeout: float | None = None
        self._copying: tuple[Exchange, Callable[[bytes], bytes]] | None = None
        self._blocked = False  # the client has not taken all that was copied
        self._called_away = False

    @abstractmethod
    def pause(self) -> None:
        """Make the worker wait."""

    @abstractmethod
    def resume(self) -> None: ...

    @abstractmethod
    def release(self) -> None:
        """Let go of it, once. That cancels the request if the response is not complete."""

    @abstractmethod
    def fail(self, error: HttpError) -> None:
        """End the waits for it with this error."""

    @abstractmethod
    def heard_at(self) -> float | None:
        """When its body last grew; None unless that is under way."""

    @abstractmethod
    def _failure(self) -> HttpError | None:
        """Why no more of it will come."""

    def usage(self) -> Usage | None:
        """The tokens so far, if the transport counts them itself."""
        return None

    async def begun(self) -> None:
        while not self.status:
            await self._await_more()

    async def fill(self, size: int) -> None:
        """Wait until the body is complete, or `size` bytes of it are there to `peek` or `take`."""
        self._wanted = size
        while not self.complete and self._buffered < size:
            self.resume()
            await self._await_more()

    def peek(self) -> bytes:
        return b"".join(self._parts)

    def take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        self._buffered = 0
        return data

    def expect_bytes_every(self, seconds: float) -> None:
        """From now on, each arrival moves the deadline on."""
        self._idle_timeout = seconds
        self.deadline = trio.current_time() + seconds

    async def copy_to(self, exchange: Exchange, inspect: Callable[[bytes], bytes]) -> None:
        """Pass the rest of the body through `inspect` to the client. The caller must `end` it.

        The task that reads from the worker does the copying. This one wakes only when the client
        cannot take more at once, and the worker is not read again until it has.
        """
        self._copying, self._called_away = (exchange, inspect), False
        try:
            self._copy_again()
            while self._blocked or not (self.complete or self._called_away):
                if self._blocked:
                    left = self.deadline - trio.current_time()
                    await exchange.flush()  # which is not the worker's delay
                    self.deadline = max(self.deadline, trio.current_time() + left)
                    self._copy_again()
                else:
                    await self._await_more()
        finally:
            self._copying = None

    def call_away(self) -> None:
        """Have a `copy_to` that is under way return, although the body is not complete."""
        if self._copying:
            self._called_away = True
            self.wake()

    def _copy_again(self) -> None:
        self._blocked = False
        self.resume()
        self._pass_on()

    def _pass_on(self) -> None:
        """Call it after adding to `_parts`."""
        if self._copying and not self._blocked:
            exchange, inspect = self._copying
            if not exchange.write(inspect(self.take()), more=self.complete):
                self._blocked = True
                self.pause()
                self.wake()
        elif not self._copying and self._buffered >= self._wanted:
            self.wake()
            if self._buffered > _READ_AHEAD_BYTES:
                self.pause()

    async def _await_more(self) -> None:
        if failure := self._failure():
            raise failure
        if not await self.wait() and not self.complete:
            raise HttpTimeout("timed out waiting for the response")
