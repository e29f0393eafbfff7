"""`cache_aware`, but a miss goes to the long or the short pool, by its uncached length."""

import math
from typing import Annotated

import numpy as np
from msgspec.structs import asdict

from actors.selector.policies.cache_aware import BestHolder, CacheAwareSettings
from actors.selector.policy import (
    Candidates,
    Config,
    PerTarget,
    Policy,
    PolicyType,
    Request,
    about,
    least_loaded,
)
from messages.config import Count, Name, Positive


class LengthSettings(CacheAwareSettings, frozen=True, kw_only=True):
    chars_per_token: Annotated[Positive, about("To estimate the length of uncounted text.")] = 4
    long_prefill_threshold: Annotated[
        Count, about("Uncached tokens from which a request is long.")
    ] = 100_000
    long_pool_max_load: Annotated[Count, about("Sequences that fill a long-pool worker.")] = 4
    short_pool_max_load: Annotated[Count, about("Sequences that fill a short-pool worker.")] = 32
    long_prefill_indices: Annotated[
        Name | None,
        about("Long-pool workers, as in '3,4': positions from 0 among the prefill ones, else all."),
    ] = None


class _Resolved(LengthSettings, frozen=True, kw_only=True):
    long_urls: frozenset[str]


class ByLength(BestHolder):
    def __init__(self, settings: LengthSettings) -> None:
        super().__init__(settings)
        self._pools = settings
        urls = settings.long_urls if isinstance(settings, _Resolved) else frozenset()
        self._listed = PerTarget(lambda target: target.worker.url in urls, np.bool_)

    def on_miss(self, request: Request, candidates: Candidates) -> int:
        uncached = self._uncached(request, candidates)
        if uncached is None:
            return least_loaded(candidates)
        settings, running = self._pools, candidates.running
        long = candidates.labelled("pool=long") | self._listed(candidates)
        short = ~long
        long_free = long & (running < settings.long_pool_max_load)
        if uncached >= settings.long_prefill_threshold:
            idle = short & (running == 0)
            if not long_free.any() and idle.any():
                return int(idle.argmax())
            pools = [long, short]
        else:
            pools = [short & (running < settings.short_pool_max_load), long_free, short, long]
        return least_loaded(candidates, next(pool for pool in pools if pool.any()))

    def _uncached(self, request: Request, candidates: Candidates) -> float | None:
        prompt, settings = request.prompt, self._pools
        estimate = prompt.characters / settings.chars_per_token
        matched = float(candidates.cached.max())
        if 0 < matched <= settings.cache_threshold * prompt.tokens:
            if prompt.counted or not prompt.characters:
                return prompt.tokens - matched
            return math.ceil(estimate * (prompt.tokens - matched) / prompt.tokens)
        counted = prompt.tokens if prompt.counted else None
        return prompt.stated_tokens or counted or math.ceil(estimate) or None


def _resolve(settings: LengthSettings, config: Config) -> LengthSettings:
    if settings.long_prefill_indices is None:
        return settings
    prefill = [worker.url for worker in config.workers if worker.role == "prefill"]
    urls = prefill or [*(worker.url for worker in config.workers), *config.worker_urls]
    indices: set[int] = set()
    for word in map(str.strip, settings.long_prefill_indices.split(",")):
        if not (word.isascii() and word.isdigit()):
            raise ValueError("long_prefill_indices must be whole numbers from 0, as in '3,4'")
        if (index := int(word)) in indices:
            raise ValueError(f"long_prefill_indices lists {index} twice")
        if index >= len(urls):
            configured = f"{len(urls)} configured {'prefill ' if prefill else ''}workers"
            raise ValueError(f"long_prefill_indices: {index} is out of range for {configured}")
        indices.add(index)
    return _Resolved(**asdict(settings), long_urls=frozenset(urls[index] for index in indices))


POLICY = PolicyType(LengthSettings, lambda settings: Policy(picker=ByLength(settings)), _resolve)
