"""The reasons why a request waits in the router. A new one is a function, listed in `REASONS`."""

from collections.abc import Callable, Hashable

from msgspec import Struct

from actors.selector.admission.cold_queues import ColdQueues
from actors.selector.admission.late_binding import secs_until_nearly_free
from actors.selector.columns import highest, lowest
from actors.selector.pending import PendingRequest
from actors.selector.placement.choice import Proposal
from actors.selector.placement.placement import Placement
from actors.selector.pressure.contexts import LONG_PROMPT_TOKENS, size_scale
from messages.routing import HoldReason, Refusal

SOONEST_SECS = 0.005
_HARMFUL = 0.4
# The share of a prompt that must be new for it to be cold. One that lost a part to eviction would
# otherwise pass that loss on to the next context, and so on round the cache.
_COLD, _COLD_IF_EVICTED = 0.5, 0.1
_LOOK_EVERY_SECS = 2.0  # at those behind the first in line, whose prefix may have been loaded


class Hold(Struct):
    reason: HoldReason
    until: float  # when to look again, unless something happens sooner
    cold_queue: Hashable = None  # if it waits apart from the main queue


def overload(
    entry: PendingRequest,
    proposal: Proposal | Refusal,
    placement: Placement,
    cold: ColdQueues,
    now: float,
) -> Hold | Refusal | None:
    """No target has room. At its deadline the request is refused."""
    if isinstance(proposal, Proposal) or proposal.code != "workers_overloaded":
        return None
    return Hold("overload", entry.deadline) if now < entry.deadline else _timed_out(entry, now)


def cache_pressure(
    entry: PendingRequest,
    proposal: Proposal | Refusal,
    placement: Placement,
    cold: ColdQueues,
    now: float,
) -> Hold | Refusal | None:
    """A cold prompt would evict contexts that are about to return, wherever it went."""
    if not entry.long_prompt or isinstance(proposal, Refusal) or now >= entry.cache_deadline:
        return None
    request, leg = entry.route.request, entry.route.leg
    if not (proposal.chooser.policy.spares_caches and request.generates and leg.may_be_held):
        return None
    candidates, scale = proposal.candidates, size_scale(request.prompt)
    tokens = request.prompt.tokens * scale
    new_tokens = tokens - highest(candidates.cached_with_disk) * scale
    previous = entry.long_prompt.previous
    share = _COLD_IF_EVICTED if previous and previous.was_evicted else _COLD
    if new_tokens <= max(LONG_PROMPT_TOKENS, share * tokens):
        return None
    cold_queue = request.model, candidates._positions.tobytes()
    entry.harm = lowest(candidates.eviction_harm)
    if not cold.has_earlier(entry, cold_queue) and entry.harm < _HARMFUL:
        return None
    if now >= entry.gives_up_at:  # or a client could jump the line by being impatient
        return _timed_out(entry, now)
    until = min(now + _LOOK_EVERY_SECS, entry.cache_deadline, entry.gives_up_at)
    return Hold("cache_pressure", until, cold_queue)


def late_binding(
    entry: PendingRequest,
    proposal: Proposal | Refusal,
    placement: Placement,
    cold: ColdQueues,
    now: float,
) -> Hold | None:
    """Its best target is still prefilling, and another may free first. At its deadline it goes."""
    deadline = min(entry.deadline, entry.cache_deadline) if entry.was_held else entry.deadline
    if isinstance(proposal, Refusal) or now >= deadline:
        return None
    if secs := secs_until_nearly_free(placement, entry.route, proposal, now):
        return Hold("late_binding", min(now + max(secs, SOONEST_SECS), deadline))
    return None


def _timed_out(entry: PendingRequest, now: float) -> Refusal:
    return Refusal("queue_timeout", f"No worker had room within {now - entry.arrived:.3g} s.")


Reason = Callable[
    [PendingRequest, Proposal | Refusal, Placement, ColdQueues, float], Hold | Refusal | None
]

# In order: the first that holds or refuses a request decides.
REASONS: tuple[Reason, ...] = (overload, cache_pressure, late_binding)
