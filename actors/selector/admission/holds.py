"""The reasons why a request waits in the router. A new one is a function, listed in `REASONS`."""

from collections.abc import Callable
from typing import NamedTuple

from actors.selector.admission.queue import Waiting
from actors.selector.placement.placement import Placement, Proposal
from messages.routing import Refusal

_SOONEST_SECS = 0.005


class Hold(NamedTuple):
    reason: str
    until: float  # when to look again, unless something happens sooner


# Given where a request would go now, or why it cannot: hold it, refuse it, or say nothing.
Reason = Callable[[Placement, Waiting, Proposal | Refusal, float], Hold | Refusal | None]


def overload(
    placement: Placement, entry: Waiting, proposal: Proposal | Refusal, now: float
) -> Hold | Refusal | None:
    """No target has room. At its deadline the request is refused."""
    if isinstance(proposal, Proposal) or proposal.code != "workers_overloaded":
        return None
    if now < entry.deadline:
        return Hold("overload", entry.deadline)
    return Refusal("queue_timeout", f"No worker had room within {now - entry.arrived:.3g} s.")


def late_binding(
    placement: Placement, entry: Waiting, proposal: Proposal | Refusal, now: float
) -> Hold | None:
    """Its best target is still prefilling, and another may free first. At its deadline it goes."""
    if isinstance(proposal, Refusal) or now >= entry.deadline:
        return None
    if secs := placement.secs_until_nearly_free(entry.route, proposal, now):
        return Hold("late_binding", min(now + max(secs, _SOONEST_SECS), entry.deadline))
    return None


REASONS: tuple[Reason, ...] = (overload, late_binding)
