"""The protocols that reach workers. A new one is a `Transport`, made in `Transports.to`."""

from collections.abc import Sequence
from typing import Protocol

import trio

from actors.runtime.snapshots import Published
from messages.config import TransportName
from messages.fleet import Fleet, Worker
from messages.requests import MoveCause
from messages.routing import Booking
from router.gateway.dispatch.http_transport import HttpTransport
from router.gateway.dispatch.stand_ins import has_stand_in
from router.gateway.plan.edits import Changes
from router.gateway.plan.plan import Plan
from router.http.client import HttpClient
from router.http.response import Errand, GivenUp, WorkerResponse


class Transport(Protocol):
    def responses_from(self, worker_url: str) -> Sequence[WorkerResponse]: ...

    async def send(
        self,
        plan: Plan,
        booking: Booking,
        retries: int,
        changes: Changes,
        deadline: float,
        errand: Errand,
    ) -> WorkerResponse:
        """Send one leg, with its `changes`, and wait for the head of the response."""


class Transports:
    """Implements `actors.gateway.WorkerConnections`."""

    def __init__(self, client: HttpClient, fleet: Published[Fleet]) -> None:
        self._fleet = fleet
        self._client = client
        self._in_use: dict[TransportName, Transport] = {"http": HttpTransport(client)}

    def to(self, worker: Worker) -> Transport:
        if worker.transport == "grpc" and "grpc" not in self._in_use:
            from router.grpc.transport.transport import GrpcTransport  # it needs an extra

            self._in_use["grpc"] = GrpcTransport(self._client)
        return self._in_use[worker.transport]

    def abandon(self, worker: str, reason: str) -> None:
        """One that no other worker can take is better off waiting: this one may only be slow."""
        for response in self._responses_from(worker):
            errand = None if response.complete else response.errand
            if (
                errand
                and errand.plan
                and has_stand_in(self._fleet.value, errand.plan, errand.worker)
            ):
                response.fail(GivenUp(reason))
        self.move(worker, "worker_unhealthy")

    def move(self, worker: str, cause: MoveCause) -> None:
        """Ask its begun streams to go on elsewhere. Each stays until another has taken it."""
        for response in self._responses_from(worker):
            if response.errand and response.errand.move:
                response.errand.move(cause)

    def silent_secs(self, worker: str) -> float | None:
        heard = (response.heard_at() for response in self._responses_from(worker))
        return min((trio.current_time() - at for at in heard if at is not None), default=None)

    def _responses_from(self, worker: str) -> list[WorkerResponse]:
        return [each for used in self._in_use.values() for each in used.responses_from(worker)]
