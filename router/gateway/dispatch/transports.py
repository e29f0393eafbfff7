"""The protocols that reach workers. A new one is a `Transport`, made in `Transports.to`."""

from typing import Protocol

from actors.runtime.snapshots import Published
from messages.config import TransportName
from messages.fleet import Fleet, Worker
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
        self.awaited = Awaited(fleet)
        self._client = client
        self._in_use: dict[TransportName, Transport] = {"http": HttpTransport(client)}

    def to(self, worker: Worker) -> Transport:
        if worker.transport == "grpc" and "grpc" not in self._in_use:
            from router.grpc.transport.transport import GrpcTransport  # it needs an extra

            self._in_use["grpc"] = GrpcTransport(self._client)
        return self._in_use[worker.transport]

    def abandon(self, worker: str, reason: str) -> None:
        self.awaited.abandon(worker, reason)

    def silent_secs(self, worker: str) -> float | None:
        silences = (transport.silent_secs(worker) for transport in self._in_use.values())
        return next((secs for secs in silences if secs is not None), None)
