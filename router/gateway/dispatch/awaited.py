"""The requests that await a worker's response, which may be taken from a failing worker."""

import trio
from msgspec import Struct
from msgspec.structs import replace

from actors.runtime.snapshots import Published
from messages.fleet import Fleet, Worker
from messages.routing import Constraints
from router.gateway.plan.plan import Plan


class Wait(Struct, eq=False):
    plan: Plan
    worker: Worker
    scope: trio.CancelScope
    reason: str = ""  # why it was abandoned


class Awaited:
    def __init__(self, fleet: Published[Fleet]) -> None:
        self.waits: set[Wait] = set()
        self._fleet = fleet

    def abandon(self, worker_url: str, reason: str) -> None:
        """One that no other worker can take is better off waiting: this one may only be slow."""
        for wait in self.waits:
            if wait.worker.url == worker_url and self._has_stand_in(wait.plan, wait.worker):
                wait.reason = reason
                wait.scope.cancel()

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
