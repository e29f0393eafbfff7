"""Sets a model's working set against its caches, for the dashboard and for an autoscaler."""

import math
from itertools import islice
from typing import NamedTuple

from actors.selector.loads.model_rows import ModelRows
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState
from actors.selector.pressure.contexts import Contexts
from actors.selector.pressure.rooms import caching_targets, measure_rooms

_CONTEXTS_SURVEYED = 512  # they stand for the others
_FILL_WHEN_ADDING, _FILL_WHEN_REMOVING = 0.9, 0.7


class CacheUse(NamedTuple):
    workers: int
    capacity: int  # in tokens, like the rest
    live: float  # running, or cached and expected back
    held: float
    uncached: float  # expected back, but evicted or not followed

    @property
    def working_set(self) -> float:
        return self.live + self.held + self.uncached

    def workers_needed(self, is_thrashing: bool) -> float:
        """Negative if the working set would fit in fewer."""
        if self.held:  # each further worker would keep as many tokens warm as these do
            return self.workers * self.held / max(self.live, self.capacity / 2, 1)
        fill = self.working_set / (self.capacity or math.inf)
        if is_thrashing:
            return self.workers * (fill / _FILL_WHEN_ADDING - 1)
        return min(0.0, self.workers * (fill / _FILL_WHEN_REMOVING - 1))


def kept_tokens(target: TargetState) -> int | None:
    tokens = target.cache.capacity.tokens(target.worker)
    return round(tokens) if tokens < math.inf else None


def cache_use(table: Table, model: ModelRows, held_tokens: list[int], now: float) -> CacheUse:
    """`held_tokens` has the length of each prompt that is held."""
    targets, contexts = caching_targets(model), table.contexts[model.pools.name]
    if is_followed := model.pools.indexer is not None:
        live = sum(measure_rooms(model, contexts, now).values())
    else:
        live = sum(table.cells[Col.ACTIVE_TOKENS][target.row] for target in targets)
    sizes = live, sum(held_tokens), _uncached(contexts, is_followed, now)
    return CacheUse(
        len({target.worker.id for target in targets}),
        sum(kept_tokens(target) or 0 for target in targets),
        *(size * contexts.token_scale for size in sizes),
    )


def _uncached(contexts: Contexts, is_followed: bool, now: float) -> float:
    if not contexts.returns.are_known(now):
        return 0.0
    step = len(contexts.by_key) // _CONTEXTS_SURVEYED + 1
    surveyed = map(contexts.by_key.__getitem__, islice(contexts.by_key, 0, None, step))
    return step * sum(
        context.tokens * contexts.returns.ever(context, now)
        for context in surveyed
        if context.gap == math.inf or context.is_awaited
        if context.was_evicted or not is_followed
    )
