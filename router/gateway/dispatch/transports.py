"""The protocols that reach workers. A new one is a `Transport`, listed under its URL scheme."""

from typing import Protocol

from actors.runtime.snapshots import Published
from messages.fleet import Fleet
from messages.routing import Booking
from router.gateway.dispatch.awaited import Awaited
from router.gateway.dispatch.http_transport import HttpTransport
from router.gateway.plan.edits import Changes
from router.gateway.plan.plan import Plan
from router.http.client import HttpClient
from router.http.response import WorkerResponse


class Transport(Protocol):
    def silent_secs(self, worker: str) -> float | None:
        """As in `actors.gateway.WorkerConnections`."""

    async def send(
        self, plan: Plan, booking: Booking, retries: int, changes: Changes, deadline: float
    ) -> WorkerResponse:
        """Send one leg, with its `changes`, and wait for the head of the response."""


class Transports:
    """Implements `actors.gateway.WorkerConnections`."""

    def __init__(self, client: HttpClient, fleet: Published[Fleet]) -> None:
        http = HttpTransport(client)
        self.awaited = Awaited(fleet)
        self._client = client
        self._by_scheme: dict[str, Transport] = {"http": http, "https": http}

    def to(self, worker_url: str) -> Transport:
        if (scheme := worker_url.partition(":")[0].lower()) not in self._by_scheme:
            from router.grpc.transport.transport import GrpcTransport  # it needs an extra

            self._by_scheme["grpc"] = self._by_scheme["grpcs"] = GrpcTransport(self._client)
        return self._by_scheme[scheme]

    def abandon(self, worker: str, reason: str) -> None:
        self.awaited.abandon(worker, reason)

    def silent_secs(self, worker: str) -> float | None:
        used = self._by_scheme.get(worker.partition(":")[0].lower())
        return used.silent_secs(worker) if used else None
