"""Sums up a model's cache pressure, for the dashboard and for an autoscaler."""

import math
from functools import partial

from actors.selector.loads.model_rows import ModelRows
from actors.selector.pressure.contexts import Contexts
from messages.load import CachePressure

_MOST_SURVEYED = 32  # targets; they stand for the others


def pressure_on(
    model: ModelRows, contexts: Contexts, held_tokens: list[int], now: float
) -> CachePressure:
    """`held_tokens` has the length of each prompt that is held."""
    targets = [t for t in model.targets if t.usable and t.worker.role in ("regular", "prefill")]
    capacity = sum(target.worker.facts.kv_capacity_tokens or 0 for target in targets)
    surveyed = targets[:: math.ceil(len(targets) / _MOST_SURVEYED) or 1]
    known = contexts.returns.are_known(now)
    weight = partial(contexts.returns.ever, now=now) if known else lambda context: 0.0
    live = sum(target.cache.weighed(weight) for target in surveyed)
    live *= contexts.token_scale * len(targets) / (len(surveyed) or 1)
    held = sum(held_tokens) * contexts.token_scale
    # These workers keep `live` tokens warm, so each further one would keep as many as they do.
    workers = len({target.worker.id for target in targets})
    return CachePressure(
        capacity_tokens=capacity,
        working_set_tokens=round(live + held),
        held_requests=len(held_tokens),
        workers_needed=math.ceil(workers * held / max(live, capacity / 2, 1)),
    )
