"""Whether another worker could take a request that awaits a failing one."""

from msgspec.structs import replace

from messages.fleet import Fleet, Worker
from messages.routing import Constraints
from router.gateway.plan.plan import Plan


def has_stand_in(fleet: Fleet, plan: Plan, worker: Worker) -> bool:
    request, asked = plan.routing, plan.routing.constraints or Constraints()
    pools = fleet.models.get(request.model)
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
