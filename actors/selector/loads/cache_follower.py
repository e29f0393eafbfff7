"""Plays the bookings to each target's `CacheModel`, and tells the approximate index the result."""

import math
from collections import defaultdict
from itertools import chain

from actors.blockkeys import KEY_BYTES, pack_keys
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.cache_model import CachedRun
from actors.selector.pressure.last_turn import learn_from_usage, note_return
from actors.selector.pressure.long_prompts import LongPrompt, size_scale
from messages.config import Config
from messages.routing import (
    MODELS_SHARE,
    BookedWork,
    CacheChange,
    Finished,
    PresumedState,
    Prompt,
    Routed,
)

_EXPIRY_STEP_SECS = 1.0  # blocks may outlive their time by this much, so that sweeps are rare
_PADDED = 0.25  # of the estimate; the engine must have ignored most of the text
_RUNS_PER_SWEEP = 2048
_ANNOUNCED_SECS = 2.0  # by then, callers and replicas have told a new selector what is running
_NO_ATTEMPT = 2**64  # nor is any higher number one


class CacheFollower:
    def __init__(self, table: Table, config: Config) -> None:
        self._table = table
        self._config = config
        self.due_at = math.inf  # when `expire` next has something to do
        self._in_step: set[str] = set()  # the models whose indexes have missed no change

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
    ) -> PresumedState | None:
        """Gives the checkpoints that it will leave, on a hybrid model."""
        pools = self._table.fleet.models.get(booked.model)
        has_effect = prompt.rough or target.worker.facts.kv_capacity_tokens
        if not (has_effect and pools and pools.indexer):
            return None
        contexts = self._table.contexts[booked.model]
        if long:
            note_return(long, target, contexts.token_scale, now)
            contexts.started(long, booked, now)
        if booked.forced:
            contexts.budget.spend(booked.work * self._table.slowness(target), now)
        packed, scale = pack_keys(prompt.rough), size_scale(prompt)
        block_tokens = prompt.tokens_per_rough_block * scale
        tail_tokens = max(0.0, prompt.tokens * scale - len(prompt.rough) * block_tokens)
        run = CachedRun(b"", block_tokens, tail_tokens, now, packed, booked.tenant)
        presumed, facts = None, target.worker.facts
        if facts.checkpoints and packed:
            held, size = target.cache.leading_blocks(prompt.rough), facts.block_size or 1
            presumed = target.checkpoints.started(booked.attempt, prompt, packed, held, size)
        target.cache.start(booked.attempt, run)
        if not packed and now < target.cache.adopting_until:
            target.cache.discount_keyless()
        evicted = self._evict(target, contexts.token_scale, now)
        # An equal share for each model's index, and within that for each target.
        shares = len(self._table.fleet.models) * len(pools.targets)
        most_bytes, shed_blocks = self._config.index_memory_mb * 2**20 * MODELS_SHARE / shares, 0
        if target.cache.estimated_bytes > most_bytes:
            shed = target.cache.evict(math.inf, most_bytes, -math.inf, now)
            shed_blocks = sum(len(keys) // KEY_BYTES for keys, _ in shed)
            evicted += shed
        for model in target.worker.facts.models:  # they share its cache
            if model == booked.model and (packed or evicted):
                self._tell(model, [_change(target, packed, evicted, presumed)], shed_blocks)
            elif evicted:
                self._tell(model, [_change(target, b"", evicted)])
        return presumed

    def ended(
        self,
        booked: BookedWork,
        target: TargetState,
        long: LongPrompt | None,
        end: Finished,
        had_token: bool,
    ) -> None:
        contexts, context = self._table.contexts.get(booked.model), None
        worker = target.worker
        if not worker.facts.kv_capacity_tokens:
            self.due_at = min(self.due_at, end.at + self._config.cache_ttl_secs)
        if correction := target.checkpoints.ended(booked, end.usage, worker.facts.block_size or 1):
            self._tell(booked.model, [_change(target, correction[0], [], correction[1])])
        if long and end.outcome != "ok" and booked.work and not had_token:
            self._abandon(booked, target, long, end.at)
        elif long and contexts and worker.facts.caches_prompts:
            counted = end.usage.prompt_tokens if end.usage and booked.sequences == 1 else None
            if counted and 0 < counted < _PADDED * long.tokens:
                target.cache.shrink(booked.attempt, counted / long.tokens)
            expected = (booked.prompt_tokens - booked.uncached_tokens) * long.scale
            # A miss for want of a checkpoint says nothing of how much the cache keeps.
            if not worker.facts.checkpoints or expected >= long.shared_tokens:
                learn_from_usage(long, target, end, contexts.token_scale)
            if context := contexts.ended(long, booked, end):
                context.left_on = worker.id, worker.incarnation, target.rank
        answer_tokens = max(0, (end.usage and end.usage.output_tokens) or 0)
        target.cache.end(booked.attempt, answer_tokens, context, end.at)

    def _abandon(
        self, booked: BookedWork, target: TargetState, long: LongPrompt, now: float
    ) -> None:
        """What was never computed must not seem to lie above the contexts that the engine has."""
        done = (now - booked.at) / (booked.work * self._table.slowness(target))
        unwritten = booked.uncached_tokens * long.scale * (1 - done)
        if unwritten > 0 and (gone := target.cache.abandon(booked.attempt, unwritten, now)):
            for model in target.worker.facts.models:
                self._tell(model, [_change(target, b"", gone)])

    def adopt(self, target: TargetState, runs: list[CachedRun], now: float) -> None:
        """Another selector's, newest first, each with what it held as its `prompt`."""
        models = target.worker.facts.models
        if not any(self._table.fleet.models[model].indexer for model in models):
            return
        if runs:
            target.cache.discount_keyless()
            target.cache.adopting_until = now + _ANNOUNCED_SECS
        # A run may begin in mid-prompt. It is only found once the newer one before it is there.
        stored = [run.prompt for run in runs if run.prompt]
        attempts = list(enumerate(runs, _NO_ATTEMPT))
        for attempt, run in attempts:
            target.cache.start(attempt, run)
        for attempt, run in reversed(attempts):
            target.cache.end(attempt, 0, run.context, run.used_at)
        evicted = self._evict(target, self._table.contexts[models[0]].token_scale, now)
        changes = [_change(target, keys, [], _at_its_end(target, keys)) for keys in stored]
        changes.append(_change(target, b"", evicted))
        for model in models:
            self._tell(model, changes)
        self.due_at = min(self.due_at, now + _EXPIRY_STEP_SECS)

    def expire(self, now: float) -> None:
        """Where the capacity is unknown, blocks go `cache_ttl_secs` after their last use."""
        changes, runs, oldest_use = defaultdict[str, list[CacheChange]](list), 0, math.inf
        ttl_secs = self._config.cache_ttl_secs
        for target in chain.from_iterable(self._table.targets.values()):
            if target.cache.capacity.tokens(worker := target.worker) < math.inf:
                continue
            is_due = target.cache.oldest_use <= now - ttl_secs and runs < _RUNS_PER_SWEEP
            if is_due and (evicted := self._evict(target, 1.0, now)):
                runs += len(evicted)
                for model in worker.facts.models:
                    changes[model].append(_change(target, b"", evicted))
            oldest_use = min(oldest_use, target.cache.oldest_use)
        for model, of_model in changes.items():
            self._tell(model, of_model)
        self.due_at = max(oldest_use + ttl_secs, now + _EXPIRY_STEP_SECS)

    def _evict(
        self, target: TargetState, token_scale: float, now: float
    ) -> list[tuple[bytes, int]]:
        if (capacity := target.cache.capacity.tokens(target.worker)) < math.inf:
            return target.cache.evict(capacity / token_scale, math.inf, -math.inf, now)
        return target.cache.evict(math.inf, math.inf, now - self._config.cache_ttl_secs, now)

    def _tell(self, model: str, changes: list[CacheChange], shed_blocks: int = 0) -> None:
        """An index that missed a change, or followed another selector, has to start afresh."""
        if (pools := self._table.fleet.models.get(model)) and pools.indexer:
            afresh = model not in self._in_step
            if not pools.indexer.queries.offer(Routed(changes, afresh, shed_blocks)):
                self._in_step.discard(model)
            elif afresh:
                self._in_step = {model, *filter(self._table.models.get, self._in_step)}


def _at_its_end(target: TargetState, packed: bytes) -> PresumedState:
    """A run ends where a prompt did. Its feed may yet show that the model is a hybrid."""
    is_dense = not target.worker.facts.checkpoints
    return PresumedState((len(packed) // KEY_BYTES,), resumes_anywhere=is_dense)


def _change(
    target: TargetState,
    stored: bytes,
    evicted: list[tuple[bytes, int]],
    presumed: PresumedState | None = None,
) -> CacheChange:
    worker, size = target.worker, target.cache.estimated_bytes
    return CacheChange(worker.id, worker.incarnation, target.rank, stored, evicted, size, presumed)
