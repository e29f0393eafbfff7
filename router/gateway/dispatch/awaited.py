"""The requests that await a worker's response, which may be taken from a failing worker."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio
from msgspec.structs import replace

from actors.runtime.snapshots import Published
from messages.fleet import Fleet, Worker
from messages.routing import Constraints
from router.gateway.plan.plan import Plan
from router.http.client import HttpError


class Awaited:
    def __init__(self, fleet: Published[Fleet]) -> None:
        self._fleet = fleet
        self._waits: dict[trio.CancelScope, tuple[Plan, Worker]] = {}
        self._reasons: dict[trio.CancelScope, str] = {}

    @contextmanager
    def wait(self, plan: Plan, worker: Worker) -> Iterator[None]:
        """Raises `HttpError` if the request is abandoned within the block."""
        with trio.CancelScope() as scope:
            self._waits[scope] = plan, worker
            try:
                yield
            finally:
                del self._waits[scope]
                reason = self._reasons.pop(scope, "")
        if scope.cancelled_caught:
            raise HttpError(reason)

    def abandon(self, worker_url: str, reason: str) -> None:
        """One that no other worker can take is better off waiting: this one may only be slow."""
        for scope, (plan, worker) in self._waits.items():
            if worker.url == worker_url and self._has_stand_in(plan, worker):
                self._reasons[scope] = reason
                scope.cancel()

    def _has_stand_in(self, plan: Plan, worker: Worker) -> bool:
        request, asked = plan.routing, plan.routing.constraints or Constraints()
        pools = self._fleet.value.models.get(request.model)
        if not pools or request.follows_response:
            return False
        if asked.pinned_worker != worker.id:  # this one only prepares for the pinned worker
            asked = replace(asked, pinned_worker=None)
        return any(
            other.can_stand_in_for(worker)
            and (plan.is_portable or other.facts.framework == worker.facts.framework)
            and (not request.adapter or request.adapter in other.facts.adapters)
            and asked.allow(other)
            for other in (target.worker for target in pools.targets)
        )
