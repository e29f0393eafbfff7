"""Plays the bookings to each target's `CacheModel`, and tells the approximate index the result."""

import math
from collections import defaultdict
from itertools import chain

from actors.blockkeys import pack_keys
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.contexts import LongPrompt, size_scale
from messages.config import Config
from messages.routing import BookedWork, CacheChange, Finished, Prompt, Routed

_SHARE_OF_INDEX_MEMORY = 0.5  # that all the models together may take
_EXPIRY_STEP_SECS = 1.0  # blocks may outlive their time by this much, so that sweeps are rare
_RUNS_PER_SWEEP = 2048


class CacheFollower:
    """An eviction that the index does not hear of is a stale guess, which costs at most a miss."""

    def __init__(self, table: Table, config: Config) -> None:
        self._table = table
        self._config = config
        self.due_at = math.inf  # when `expire` next has something to do

    def configure(self, config: Config) -> None:
        if config.cache_ttl_secs < self._config.cache_ttl_secs:
            self.due_at -= self._config.cache_ttl_secs - config.cache_ttl_secs
        self._config = config

    def started(
        self,
        booked: BookedWork,
        target: TargetState,
        prompt: Prompt,
        long: LongPrompt | None,
        now: float,
    ) -> None:
        pools = self._table.fleet.models.get(booked.model)
        has_effect = prompt.rough or target.worker.facts.kv_capacity_tokens
        if not (has_effect and pools and pools.indexer):
            return
        if long and long.previous:
            long.previous.is_dead = True  # what this prompt uses of it now counts as its own
        packed, scale = pack_keys(prompt.rough), size_scale(prompt)
        block_tokens = prompt.tokens_per_rough_block * scale
        tail_tokens = max(0.0, prompt.tokens * scale - len(prompt.rough) * block_tokens)
        target.cache.start(booked.attempt, packed, block_tokens, tail_tokens, now)
        evicted = self._evict(target, self._table.contexts[booked.model].token_scale, now)
        worker = target.worker
        for model in worker.facts.models:  # they share its cache
            stored = packed if model == booked.model else b""
            if stored or evicted:
                change = CacheChange(worker.id, worker.incarnation, target.rank, stored, evicted)
                self._tell(model, [change])

    def ended(
        self, booked: BookedWork, target: TargetState, long: LongPrompt | None, end: Finished
    ) -> None:
        contexts, context = self._table.contexts.get(booked.model), None
        if not target.worker.facts.kv_capacity_tokens:
            self.due_at = min(self.due_at, end.at + self._config.cache_ttl_secs)
        elif long and contexts:
            context = contexts.ended(long, booked, end)
        answer_tokens = max(0, (end.usage and end.usage.output_tokens) or 0)
        target.cache.end(booked.attempt, answer_tokens, context, end.at)

    def expire(self, now: float) -> None:
        """Where the capacity is unknown, blocks go `cache_ttl_secs` after their last use."""
        changes, runs, oldest_use = defaultdict[str, list[CacheChange]](list), 0, math.inf
        ttl_secs = self._config.cache_ttl_secs
        for target in chain.from_iterable(self._table.targets.values()):
            if (worker := target.worker).facts.kv_capacity_tokens:
                continue
            is_due = target.cache.oldest_use <= now - ttl_secs and runs < _RUNS_PER_SWEEP
            if is_due and (evicted := self._evict(target, 1.0, now)):
                runs += len(evicted)
                change = CacheChange(worker.id, worker.incarnation, target.rank, b"", evicted)
                for model in worker.facts.models:
                    changes[model].append(change)
            oldest_use = min(oldest_use, target.cache.oldest_use)
        for model, of_model in changes.items():
            self._tell(model, of_model)
        self.due_at = max(oldest_use + ttl_secs, now + _EXPIRY_STEP_SECS)

    def _evict(
        self, target: TargetState, token_scale: float, now: float
    ) -> list[tuple[bytes, int]]:
        memory = self._config.index_memory_mb * 2**20 * _SHARE_OF_INDEX_MEMORY
        most_bytes = memory / len(self._table.columns[0])  # an equal share for each target
        if capacity := target.worker.facts.kv_capacity_tokens:
            return target.cache.evict(capacity / token_scale, most_bytes, -math.inf, now)
        return target.cache.evict(math.inf, most_bytes, now - self._config.cache_ttl_secs, now)

    def _tell(self, model: str, changes: list[CacheChange]) -> None:
        if (pools := self._table.fleet.models.get(model)) and pools.indexer:
            pools.indexer.queries.offer(Routed(changes))
