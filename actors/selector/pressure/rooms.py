"""How much of one model's caches each client key takes."""

import math
from collections import defaultdict
from functools import partial

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.contexts import Contexts

_MOST_SURVEYED = 32  # targets; they stand for the others
_FRESH_SECS = 1.0


def caching_targets(model: ModelRows) -> list[TargetState]:
    return [t for t in model.targets if t.usable and t.worker.role in ("regular", "prefill")]


def measure_rooms(model: ModelRows, contexts: Contexts, now: float) -> dict[int, float]:
    """By tenant: the tokens that are running, or are cached and expected back."""
    targets, rooms = caching_targets(model), defaultdict[int, float](float)
    surveyed = targets[:: math.ceil(len(targets) / _MOST_SURVEYED) or 1]
    known = contexts.returns.are_known(now)
    weight = partial(contexts.returns.ever, now=now) if known else lambda context: 0.0
    for target in surveyed:
        for tenant, tokens in target.cache.weighed(weight):
            rooms[tenant] += tokens * len(targets) / len(surveyed)
    return rooms


def room_of(tenant: int, model: ModelRows, contexts: Contexts, now: float) -> float:
    if now >= contexts.rooms_at + _FRESH_SECS:
        contexts.rooms, contexts.rooms_at = measure_rooms(model, contexts, now), now
    return contexts.rooms.get(tenant, 0.0)
