"""Sums up a model's cache pressure, for the dashboard and for an autoscaler."""

import math

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.contexts import Contexts
from actors.selector.pressure.rooms import caching_targets, measure_rooms
from messages.load import CachePressure


def kept_tokens(target: TargetState) -> int | None:
    tokens = target.cache.capacity.tokens(target.worker)
    return round(tokens) if tokens < math.inf else None


def pressure_on(
    model: ModelRows, contexts: Contexts, held_tokens: list[int], now: float
) -> CachePressure:
    """`held_tokens` has the length of each prompt that is held."""
    targets = caching_targets(model)
    capacity = sum(kept_tokens(target) or 0 for target in targets)
    live = sum(measure_rooms(model, contexts, now).values()) * contexts.token_scale
    held = sum(held_tokens) * contexts.token_scale
    # These workers keep `live` tokens warm, so each further one would keep as many as they do.
    workers = len({target.worker.id for target in targets})
    return CachePressure(
        capacity_tokens=capacity,
        working_set_tokens=round(live + held),
        held_requests=len(held_tokens),
        workers_needed=math.ceil(workers * held / max(live, capacity / 2, 1)),
    )
