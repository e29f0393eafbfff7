"""Records a choice, cheaply enough to do so for every request."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from actors.selector.columns import highest
from actors.selector.pending import PendingRequest
from actors.selector.placement.choice import Proposal
from messages.routing import Column, Decision, Rows

_LEADING = 8
_FACTS = ("cached_tokens", "running")
_FURTHER_FACTS = (
    *("cached_with_host", "cached_with_disk", "shared_beyond_device"),
    *("prefill_tokens", "active_tokens"),
)


def refused(entry: PendingRequest, code: str, now: float) -> Decision:
    return _decision(entry, now, code, *entry.ruled_out)


def decided(entry: PendingRequest, proposal: Proposal, now: float) -> Decision:
    candidates, terms, books = proposal.candidates, proposal.terms, entry.route.leg.books
    positions, cached, running = candidates._positions, candidates.cached, candidates.running
    further = () if books else _FURTHER_FACTS
    columns = [cached, running, *map(candidates.__getattribute__, further), *terms.values()]
    if books and len(positions) > 2 * _LEADING:
        ranking = proposal.cost if terms and proposal.cost is not None else running - cached
        leading = _leading(ranking, proposal.chosen)
        positions, columns = positions[leading], [column[leading] for column in columns]
    decision = _decision(
        entry,
        now,
        proposal.basis,
        candidates._model.pools.targets,
        candidates._excluded,
        positions,
        proposal.position,
        _FACTS + further,
        tuple(terms),
        np.concatenate(columns, dtype=float).tobytes(),
        int(highest(cached)),
        int(cached.item(proposal.chosen)),
    )
    return replace(decision, rule=proposal.rule) if proposal.rule else decision


def _decision(entry: PendingRequest, now: float, basis: str, *outcome: Any) -> Decision:
    """`outcome` is its fields from `targets` on. Passing so many by name takes twice as long."""
    route = entry.route
    request = route.request
    return Decision(  # type: ignore[misc]
        request.id,
        route.attempt,
        now,
        request.model,
        route.leg.role,
        request.prompt.tokens,
        now - entry.arrived,
        basis,
        *outcome,
        index_fallback=route.index_fallback,
        session=request.agent.session if request.agent else None,
        held_for="cache_pressure" if entry.was_held else entry.held_for,
        moved=request.moved,
        began=request.began,
        streamed=request.streamed,
    )


def _leading(ranking: Column, chosen: int) -> Rows:
    # On thousands of ties, `argpartition` takes ten times as long.
    rest, leading = ranking.copy(), [chosen]
    for _ in range(_LEADING - 1):
        rest[leading[-1]] = np.inf
        leading.append(int(rest.argmin()))
    return np.array(leading)
