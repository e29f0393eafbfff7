"""What the gateway needs of a protocol to reach workers. Failures raise `HttpError`."""

from collections.abc import Callable
from typing import Protocol

from messages.routing import Booking, Usage
from router.gateway.plan.edits import Changes
from router.gateway.plan.plan import Plan
from router.http.exchange import Exchange
from router.http.wire import Headers


class WorkerResponse(Protocol):
    """A response as it arrives, in the form of the client's API."""

    status: int
    headers: Headers
    complete: bool

    @property
    def usage(self) -> Usage | None:
        """The tokens so far, if the transport counts them itself."""

    async def fill(self, size: int) -> None:
        """Wait until the body is complete, or `size` bytes of it are there to `peek` or `take`."""

    def peek(self) -> bytes: ...

    def take(self) -> bytes: ...

    def expect_bytes_every(self, seconds: float) -> None:
        """From now on, each arrival moves the deadline on."""

    async def copy_to(self, exchange: Exchange, inspect: Callable[[bytes], bytes]) -> None:
        """Pass the rest of the body through `inspect` to the client. The caller must `end` it."""

    def release(self) -> None:
        """Let go of it, once. That cancels the request if the response is not complete."""


class Transport(Protocol):
    def silent_secs(self, worker: str) -> float | None:
        """As in `actors.gateway.Connections`."""

    async def send(
        self, plan: Plan, booking: Booking, retries: int, changes: Changes, deadline: float
    ) -> WorkerResponse:
        """Send one leg, with its `changes`, and wait for the head of the response."""
