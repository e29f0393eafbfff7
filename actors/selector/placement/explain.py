"""Records a choice, cheaply enough to do so for every request."""

from typing import Any

import numpy as np

from actors.selector.placement.choice import Choice
from actors.selector.waiting import Waiting
from messages.routing import Column, Decision, Exclusion, Rows

_LEADING = 8
_FURTHER_FACTS = (
    *("cached_with_host", "cached_with_disk", "shared_beyond_device"),
    *("prefill_tokens", "active_tokens"),
)


def refused(entry: Waiting, code: str, now: float) -> Decision:
    targets, excluded = entry.ruled_out
    return _decision(entry, now, basis=code, targets=targets, excluded=excluded)


def decided(
    entry: Waiting, choice: Choice, chosen: int, excluded: tuple[Exclusion, ...], now: float
) -> Decision:
    route, candidates, terms = entry.route, choice.candidates, choice.terms
    positions, cached, running = candidates._positions, candidates.cached, candidates.running
    best_cached, winner = cached[cached.argmax()], int(positions[chosen])
    held = int(cached[chosen])
    if route.leg.books and len(positions) > 2 * _LEADING:
        ranking = choice.cost if terms and choice.cost is not None else running - cached
        leading = _leading(ranking, chosen)
        positions, cached, running = positions[leading], cached[leading], running[leading]
        terms = {name: term[leading] for name, term in terms.items()}
    facts = {"cached_tokens": cached, "running": running.copy()}
    if not route.leg.books:
        for name in _FURTHER_FACTS:
            facts[name] = np.array(getattr(candidates, name))
    return _decision(
        entry,
        now,
        basis=choice.basis,
        targets=candidates._model.pools.targets,
        excluded=excluded + choice.filtered,
        candidates=positions,
        chosen=winner,
        facts=facts,
        terms=terms,
        best_cached_tokens=int(best_cached),
        cached_tokens=held,
    )


def _decision(entry: Waiting, now: float, **outcome: Any) -> Decision:
    route = entry.route
    return Decision(
        request_id=route.request.id,
        attempt=route.attempt,
        at=now,
        model=route.request.model,
        role=route.leg.role,
        prompt_tokens=route.request.prompt.tokens,
        queued_secs=now - entry.arrived,
        session=agent.session if (agent := route.request.agent) else None,
        held_for="cache_pressure" if entry.was_held else entry.held_for,
        **outcome,
    )


def _leading(ranking: Column, chosen: int) -> Rows:
    # On thousands of ties, `argpartition` takes ten times as long.
    rest, leading = ranking.copy(), [chosen]
    for _ in range(_LEADING - 1):
        rest[leading[-1]] = np.inf
        leading.append(int(rest.argmin()))
    return np.array(leading)
