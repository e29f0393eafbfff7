"""The reasons why a request waits in the router. A new one is a function, listed in `REASONS`."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct

from actors.selector.admission.cold_queues import ColdQueues, waited_as_if_large
from actors.selector.admission.fullness import Fullness
from actors.selector.admission.late_binding import secs_until_nearly_free
from actors.selector.columns import lowest
from actors.selector.loads.targets import Col
from actors.selector.pending import ColdQueueName, PendingRequest
from actors.selector.placement.choice import Proposal
from actors.selector.placement.harm import HARMFUL
from actors.selector.placement.placement import Placement
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS
from messages.routing import HoldReason, Leg, Refusal

SOONEST_SECS = 0.005
# At those behind the first in line, whose prefix may have been loaded: less often as they wait.
_LOOK_EVERY_SECS, _LOOK_EVERY_SHARE = 2.0, 0.1
_FORCED_AFTER_SECS = 60.0  # at the soonest, for a large prompt: room often comes by itself
_OTHERS_TRIED = 16  # targets
_AS_GOOD_SECS = 0.1  # of cost


class Hold(Struct):
    reason: HoldReason
    until: float  # when to look again, unless something happens sooner
    cold_queue: ColdQueueName | None = None  # if it waits apart from the main queue
    is_for_all: bool = False  # any request with the same candidates would be held too


class Contenders:
    """What the reasons go by: the fleet, and those who wait for it already."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.cold = ColdQueues(placement.table)
        self.fullness = Fullness(placement.table)


# To wait, to be refused, to go elsewhere than was proposed, or no objection.
Verdict = Hold | Refusal | Proposal | None


def overload(
    entry: PendingRequest, proposal: Proposal | Refusal, contenders: Contenders, now: float
) -> Verdict:
    """No target has room. At its deadline the request is refused."""
    if isinstance(proposal, Proposal) or proposal.code != "workers_overloaded":
        return None
    if now >= entry.deadline:
        return _timed_out(entry, now)
    return Hold("overload", entry.deadline, is_for_all=True)


def cache_pressure(
    entry: PendingRequest, proposal: Proposal | Refusal, contenders: Contenders, now: float
) -> Verdict:
    """A cold prompt would evict contexts that are about to return, wherever it went."""
    if not entry.long_prompt or isinstance(proposal, Refusal):
        return None
    entry.is_forced, candidates = False, proposal.candidates
    if not entry.cold_tokens:
        return None
    ahead = contenders.cold.ahead_of(entry, now)
    free = np.ones(len(candidates._model.targets), np.bool_)
    for other in ahead:  # room that comes is theirs
        if other.cold_queue:
            theirs = np.frombuffer(other.cold_queue.positions, np.intp)
            free[theirs[theirs < len(free)]] = False  # the fleet may have shrunk since
    free = free[candidates._positions]
    entry.harm = lowest(candidates.eviction_harm)
    if (harmless := free & (candidates.eviction_harm < HARMFUL)).any():
        others = (index for index in proposal.by_cost() if harmless[index])
        return None if free[proposal.chosen] else proposal.moved_to(next(others))
    if now >= entry.cache_deadline or _may_be_forced(entry, ahead, contenders, now):
        entry.is_forced = True
        return None
    if now >= entry.gives_up_at:  # or a client could jump the line by being impatient
        return _timed_out(entry, now)
    rest_secs = _LOOK_EVERY_SECS + _LOOK_EVERY_SHARE * (now - entry.arrived)
    until = min(now + rest_secs, entry.cache_deadline, entry.gives_up_at)
    name = ColdQueueName(entry.route.request.model, entry.tenant, candidates._positions.tobytes())
    return Hold("cache_pressure", until, name)


def late_binding(
    entry: PendingRequest, proposal: Proposal | Refusal, contenders: Contenders, now: float
) -> Verdict:
    """Its best target is still prefilling, and another may free first. At its deadline it goes."""
    deadline = min(entry.deadline, entry.cache_deadline) if entry.was_held else entry.deadline
    if isinstance(proposal, Refusal) or now >= deadline:
        return None
    placement = contenders.placement
    if secs := secs_until_nearly_free(placement, entry.route, proposal, now):
        return Hold("late_binding", min(now + max(secs, SOONEST_SECS), deadline))
    return None


def workers_full(
    entry: PendingRequest, proposal: Proposal | Refusal, contenders: Contenders, now: float
) -> Verdict:
    """It would only queue inside its engine, where it has no turn and its context is not spared."""
    table, request = contenders.placement.table, entry.route.request
    if not (table.shares.is_on or entry.long_prompt) or isinstance(proposal, Refusal):
        return None
    if not (proposal.chooser.policy.binds_late and entry.route.leg.may_be_held):
        return None
    fullness = contenders.fullness
    if fullness.lets_pass(entry, proposal, now) or not fullness.secs_full(
        entry, proposal.target, now
    ):
        return None
    others = [proposal.moved_to(index) for index in _would_do(entry, proposal, now)]
    entry.awaits = [proposal.target, *(each.target for each in others)]
    if other := next((o for o in others if not fullness.secs_full(entry, o.target, now)), None):
        return other
    if now >= (deadline := min(entry.gives_up_at, entry.last_chance_at)):
        has_company = table.shares.has_company(request.model, entry.tenant, now)
        return _timed_out(entry, now) if has_company else None
    secs = min(max(fullness.claim(entry, now), SOONEST_SECS), _LOOK_EVERY_SECS)
    targets = map(proposal.candidates._model.targets.__getitem__, proposal.candidates._positions)
    is_for_all = not request.session and fullness.are_claimed(targets)
    return Hold("workers_full", min(now + secs, deadline), None, is_for_all)


def _would_do(entry: PendingRequest, proposal: Proposal, now: float) -> list[int]:
    """Other candidates. The longer it waits, the more it pays, but not to join a crowd uncached."""
    candidates, chosen = proposal.candidates, proposal.chosen
    cached, running = candidates.cached_with_disk, candidates.running
    uncached = entry.route.request.prompt.tokens - cached
    suits = (uncached <= uncached[chosen] + LONG_PROMPT_TOKENS) | (2 * running <= running[chosen])
    affordable = proposal.by_cost(now - entry.arrived + _AS_GOOD_SECS)
    return [index for index in affordable if index != chosen and suits[index]][:_OTHERS_TRIED]


def _may_be_forced(
    entry: PendingRequest, ahead: list[PendingRequest], contenders: Contenders, now: float
) -> bool:
    table, name = contenders.placement.table, entry.route.request.model
    contexts = table.contexts[name]
    ripe_secs = min(contexts.returns.horizon, _FORCED_AFTER_SECS)

    def is_ripe(each: PendingRequest) -> bool:
        has_set_wait = each.cache_deadline < math.inf
        return not has_set_wait and waited_as_if_large(each, now) >= ripe_secs

    # A prompt that was sent again is not refused any sooner, but all of its wait counts here.
    is_due = now >= entry.last_chance_at - (entry.arrived - entry.waiting_since)
    is_last_chance = is_due and entry.cache_deadline == math.inf
    is_next = not any(is_ripe(each) or (entry.is_new and not each.is_new) for each in ahead)
    if not (is_last_chance or (is_next and is_ripe(entry))):
        return False
    positions, _ = table.models[name].available(Leg(role=entry.route.leg.role), None)
    running = table.readonly[Col.RUNNING][table.models[name].rows[positions]]
    idle = len(running) - int(np.count_nonzero(running))
    contexts.budget.follow(len(running), idle, contenders.cold.has_overdue(name, now), now)
    return contexts.budget.allows(waited_as_if_large(entry, now), is_last_chance)


def _timed_out(entry: PendingRequest, now: float) -> Refusal:
    return Refusal("queue_timeout", f"No worker had room within {now - entry.arrived:.4g} s.")


Reason = Callable[[PendingRequest, Proposal | Refusal, Contenders, float], Verdict]

# In order: the first that holds or refuses a request decides.
REASONS: tuple[Reason, ...] = (overload, cache_pressure, late_binding, workers_full)
