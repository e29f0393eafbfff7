"""The reasons why a request waits in the router. A new one is a function, listed in `REASONS`."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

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


class Hold(NamedTuple):
    reason: HoldReason
    until: float  # when to look again, unless something happens sooner
    line: Hashable = None  # if it waits apart from the queue


class Case(NamedTuple):
    """A request, and where it would go now or why it cannot."""

    entry: Waiting
    proposal: Proposal | Refusal
    placement: Placement
    lines: Lines
    now: float


def overload(case: Case) -> Hold | Refusal | None:
    """No target has room. At its deadline the request is refused."""
    entry, proposal, _, _, now = case
    if isinstance(proposal, Proposal) or proposal.code != "workers_overloaded":
        return None
    return Hold("overload", entry.deadline) if now < entry.deadline else _timed_out(entry, now)


def cache_pressure(case: Case) -> Hold | Refusal | None:
    """A cold prompt would evict contexts that are about to return, wherever it went."""
    entry, proposal, _, lines, now = case
    request, leg = entry.route.request, entry.route.leg
    if isinstance(proposal, Refusal) or now >= entry.cache_deadline or not entry.turn.cuts:
        return None
    if not (proposal.chooser.policy.spares_caches and request.generates and leg.may_be_held):
        return None
    candidates = proposal.choice.candidates
    tokens = request.prompt.tokens * entry.turn.scale
    new_tokens = tokens - candidates.cached_with_disk.max() * entry.turn.scale
    previous = entry.turn.previous
    share = _COLD_IF_EVICTED if previous and previous.was_evicted else _COLD
    if new_tokens <= max(LONG_PROMPT_TOKENS, share * tokens):
        return None
    line = request.model, candidates._positions.tobytes()
    entry.harm = float(candidates.eviction_harm.min())
    if not lines.has_earlier(entry, line) and entry.harm < _HARMFUL:
        return None
    if now >= entry.gives_up_at:  # or a client could jump the line by being impatient
        return _timed_out(entry, now)
    until = min(now + _LOOK_EVERY_SECS, entry.cache_deadline, entry.gives_up_at)
    return Hold("cache_pressure", until, line)


def late_binding(case: Case) -> Hold | None:
    """Its best target is still prefilling, and another may free first. At its deadline it goes."""
    entry, proposal, placement, _, now = case
    deadline = min(entry.deadline, entry.cache_deadline) if entry.was_held else entry.deadline
    if isinstance(proposal, Refusal) or now >= deadline:
        return None
    if secs := placement.secs_until_nearly_free(entry.route, proposal, now):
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
