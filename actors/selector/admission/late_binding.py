"""How long a request that binds late still has to wait for a target."""

import math

from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.placement.choice import Proposal
from actors.selector.placement.placement import Placement
from actors.selector.replicas.contention import head_start
from messages.routing import Route

_NEARLY_FREE_SECS = 0.02
_SHORT_SECS, _SHORT_ONES_SECS = 0.05, 0.1  # of prefill: one request's, and all that may go early


def secs_until_nearly_free(
    placement: Placement, route: Route, proposal: Proposal, now: float
) -> float:
    """How long until its worker is nearly free; 0 if the request should go now."""
    if not (proposal.target.streamed_work and proposal.chooser.policy.binds_late):
        return 0.0
    if not (route.request.generates and route.leg.prefills and route.leg.books):
        return 0.0
    table, target, work = placement.table, proposal.target, proposal.work
    if _rides_along(table, target, work):
        return 0.0
    return max(0.0, busy_secs(table, target, now) - _nearly_free_secs(placement, work))


def _rides_along(table: Table, target: TargetState, work: float) -> bool:
    """A short prompt fits into the last step of a long prefill, if it is there in time.

    It never follows a short one so, or a stream of them would keep the target from being free.
    """
    slowness, behind = table.slowness(target), table.cells[Col.WORK_BEHIND][target.row]
    fits = work * slowness < _SHORT_SECS and (behind + work) * slowness < _SHORT_ONES_SECS
    return fits and (target.work - behind) * slowness > _SHORT_SECS


def secs_until_any_is_free(placement: Placement, model: str, now: float) -> float:
    """Until then, no request that has been held to bind late need be asked again."""
    table, soonest, nearly_free = placement.table, math.inf, _nearly_free_secs(placement, 0.0)
    for target in table.models[model].targets if model in table.models else ():
        if target.usable:
            soonest = min(soonest, busy_secs(table, target, now))
            if soonest <= nearly_free:
                return 0.0
    return soonest - nearly_free if soonest < math.inf else 0.0


def _nearly_free_secs(placement: Placement, work: float) -> float:
    has_company = placement.replicas and placement.replicas.contention.has_company
    return head_start(work) if has_company else _NEARLY_FREE_SECS


def busy_secs(table: Table, target: TargetState, now: float) -> float:
    """The prefill there that a new request would wait behind, and whose end will be seen."""
    streamed = target.streamed_work * table.slowness(target) * target.load.speed.queues
    return min(table.backlog(target, now), streamed)
