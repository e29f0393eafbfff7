"""Records a choice, cheaply enough to do so for every request."""

import struct
from itertools import chain
from typing import Any

import numpy as np

from actors.selector.placement.candidates import FEW
from actors.selector.placement.choice import Choice
from actors.selector.waiting import Waiting
from messages.routing import Column, Decision, Exclusion, Rows

_LEADING = 8
_FACTS = ("cached_tokens", "running")
_FURTHER_FACTS = (
    *("cached_with_host", "cached_with_disk", "shared_beyond_device"),
    *("prefill_tokens", "active_tokens"),
)


def refused(entry: Waiting, code: str, now: float) -> Decision:
    return _decision(entry, now, code, *entry.ruled_out)


def decided(
    entry: Waiting, choice: Choice, chosen: int, excluded: tuple[Exclusion, ...], now: float
) -> Decision:
    candidates, books, terms = choice.candidates, entry.route.leg.books, choice.terms
    positions, cached = candidates._positions, candidates.cached
    winner = positions.item(chosen)
    best_cached, held = int(cached.item(cached.argmax())), int(cached.item(chosen))
    columns = [cached, candidates.running]
    if not books:
        columns += [getattr(candidates, name) for name in _FURTHER_FACTS]
    columns += terms.values()
    if books and len(positions) > FEW:
        ranking = choice.cost if terms and choice.cost is not None else candidates.running - cached
        leading = _leading(ranking, chosen)
        positions, columns = positions[leading], [column[leading] for column in columns]
    figures = b"".join([column.astype(float, copy=False).tobytes() for column in columns])
    if listed := choice.listed_terms:
        figures += struct.pack(f"{len(listed) * len(positions)}d", *chain(*listed.values()))
    return _decision(
        entry,
        now,
        choice.basis,
        candidates._model.pools.targets,
        excluded + choice.filtered,
        positions,
        winner,
        _FACTS if books else _FACTS + _FURTHER_FACTS,
        tuple(listed or terms),
        figures,
        best_cached,
        held,
    )


def _decision(entry: Waiting, now: float, basis: str, *outcome: Any) -> Decision:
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
        session=request.agent.session if request.agent else None,
        held_for="cache_pressure" if entry.was_held else entry.held_for,
    )


def _leading(ranking: Column, chosen: int) -> Rows:
    # On thousands of ties, `argpartition` takes ten times as long.
    rest, leading = ranking.copy(), [chosen]
    for _ in range(_LEADING - 1):
        rest[leading[-1]] = np.inf
        leading.append(int(rest.argmin()))
    return np.array(leading)
