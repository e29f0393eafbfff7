"""Records a choice, cheaply enough to do so for every request."""

import struct
from typing import Any

import numpy as np
from msgspec.structs import replace

from actors.selector.placement.candidates import Listed, ListedLoads
from actors.selector.placement.choice import Choice
from actors.selector.waiting import Waiting
from messages.routing import Column, Decision, Exclusion, Rows

_LEADING = 8
_FACTS = ("cached_tokens", "running")
_FURTHER_FACTS = (
    *("cached_with_host", "cached_with_disk", "shared_beyond_device"),
    *("prefill_tokens", "active_tokens"),
)

# A `Decision`'s fields from `candidates` to `cached_tokens`.
_Figures = tuple[Rows, int, tuple[str, ...], tuple[str, ...], bytes, int, int]


def refused(entry: Waiting, code: str, now: float) -> Decision:
    return _decision(entry, now, code, *entry.ruled_out)


def decided(
    entry: Waiting, choice: Choice, chosen: int, excluded: tuple[Exclusion, ...], now: float
) -> Decision:
    books, targets = entry.route.leg.books, choice.candidates._model.pools.targets
    figures = (
        _of_lists(choice, *choice.listed, chosen)
        if choice.listed
        else _of_columns(choice, chosen, books)
    )
    decision = _decision(entry, now, choice.basis, targets, excluded + choice.filtered, *figures)
    return replace(decision, rule=choice.rule) if choice.rule else decision


def _of_lists(
    choice: Choice, loads: ListedLoads, terms: dict[str, Listed], chosen: int
) -> _Figures:
    positions, cached = choice.candidates._positions, loads.cached
    numbers = cached + loads.running
    for term in terms.values():
        numbers += term
    packed = struct.pack(f"{len(numbers)}d", *numbers)
    best, held = int(max(cached)), int(cached[chosen])
    return positions, positions.item(chosen), _FACTS, tuple(terms), packed, best, held


def _of_columns(choice: Choice, chosen: int, books: bool) -> _Figures:
    candidates, terms = choice.candidates, choice.terms
    positions, cached, running = candidates._positions, candidates.cached, candidates.running
    winner, further = positions.item(chosen), () if books else _FURTHER_FACTS
    best, held = int(cached.item(cached.argmax())), int(cached.item(chosen))
    columns = [cached, running, *(getattr(candidates, name) for name in further), *terms.values()]
    if books and len(positions) > 2 * _LEADING:
        ranking = choice.cost if terms and choice.cost is not None else running - cached
        leading = _leading(ranking, chosen)
        positions, columns = positions[leading], [column[leading] for column in columns]
    packed = np.array(columns, float).tobytes()
    return positions, winner, _FACTS + further, tuple(terms), packed, best, held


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
        index_fallback=route.index_fallback,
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
