"""The reasons why a request waits in the router. A new one is a function, listed in `REASONS`."""

from collections.abc import Callable, Hashable

from msgspec import Struct

from actors.selector.admission.lines import Lines
from actors.selector.placement.placement import Placement, Proposal
from actors.selector.pressure.occupancy import LONG_PROMPT_TOKENS
from actors.selector.waiting import Waiting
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
    line: Hashable = None  # if it waits apart from the queue


class Case(Struct):
    """A request, and where it would go now or why it cannot."""

    entry: Waiting
    proposal: Proposal | Refusal
    placement: Placement
    lines: Lines
    now: float


def overload(case: Case) -> Hold | Refusal | None:
    """No target has room. At its deadline the request is refused."""
    entry, proposal, now = case.entry, case.proposal, case.now
    if isinstance(proposal, Proposal) or proposal.code != "workers_overloaded":
        return None
    return Hold("overload", entry.deadline) if now < entry.deadline else _timed_out(entry, now)


def cache_pressure(case: Case) -> Hold | Refusal | None:
    """A cold prompt would evict contexts that are about to return, wherever it went."""
    entry, proposal, now = case.entry, case.proposal, case.now
    if not entry.turn.cuts or isinstance(proposal, Refusal) or now >= entry.cache_deadline:
        return None
    request, leg = entry.route.request, entry.route.leg
    if not (proposal.chooser.policy.spares_caches and request.generates and leg.may_be_held):
        return None
    candidates = proposal.choice.candidates
    tokens = request.prompt.tokens * entry.turn.scale
    cached = candidates.cached_with_disk
    new_tokens = tokens - cached.item(cached.argmax()) * entry.turn.scale
    previous = entry.turn.previous
    share = _COLD_IF_EVICTED if previous and previous.was_evicted else _COLD
    if new_tokens <= max(LONG_PROMPT_TOKENS, share * tokens):
        return None
    line = request.model, candidates._positions.tobytes()
    entry.harm = candidates.eviction_harm.item(candidates.eviction_harm.argmin())
    if not case.lines.has_earlier(entry, line) and entry.harm < _HARMFUL:
        return None
    if now >= entry.gives_up_at:  # or a client could jump the line by being impatient
        return _timed_out(entry, now)
    until = min(now + _LOOK_EVERY_SECS, entry.cache_deadline, entry.gives_up_at)
    return Hold("cache_pressure", until, line)


def late_binding(case: Case) -> Hold | None:
    """Its best target is still prefilling, and another may free first. At its deadline it goes."""
    entry, proposal, now = case.entry, case.proposal, case.now
    deadline = min(entry.deadline, entry.cache_deadline) if entry.was_held else entry.deadline
    if isinstance(proposal, Refusal) or now >= deadline:
        return None
    if secs := case.placement.secs_until_nearly_free(entry.route, proposal, now):
        return Hold("late_binding", min(now + max(secs, SOONEST_SECS), deadline))
    return None


def _timed_out(entry: Waiting, now: float) -> Refusal:
    return Refusal("queue_timeout", f"No worker had room within {now - entry.arrived:.3g} s.")


# In order: the first that holds or refuses a request decides.
REASONS: tuple[Callable[[Case], Hold | Refusal | None], ...] = (
    overload,
    cache_pressure,
    late_binding,
)
