"""Puts one piece back, beside whatever the selector has learned since it started."""

from actors.blockkeys import KEY_BYTES
from actors.selector.loads.cache_follower import CacheFollower
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.cache_model import CachedRun
from actors.selector.pressure.contexts import Contexts
from actors.selector.pressure.returns import Context
from messages.fleet import WorkerFacts
from messages.load import ResumeSpeed
from messages.memory import ModelMemory, RememberedContext, TargetMemory

# An engine that does not tell its process is taken for the same one after a gap this short.
_UNTOLD_SECS = 120.0
# Clients wait this long for a router to return, so their prompts are not idle meanwhile.
_PATIENCE_SECS = 120.0
_NOWHERE = Context(0.0).left_on


def restore_model(memory: ModelMemory, contexts: Contexts, now: float) -> None:
    contexts.token_scale = memory.token_scale
    samples = []
    for secs, gap, key in memory.samples:
        # No prompt could come back while the router was away, so that time is in no gap.
        samples.append(context := Context(now - secs, key))
        context.gap = gap
        if key:
            contexts.by_key.setdefault(key, context)
    samples += contexts.returns.samples
    contexts.returns.samples.clear()
    contexts.returns.samples.extend(samples)
    then = now - memory.age_secs
    for key, since, until in memory.places:
        contexts.newcomers.places.setdefault(key, (then - since, then - until))


def is_of_same_engine(memory: TargetMemory, facts: WorkerFacts) -> bool:
    if (memory.process, memory.models) != (facts.process, facts.models):
        return False
    return facts.process is not None or memory.age_secs <= _UNTOLD_SECS


def restore_target(
    memory: TargetMemory, target: TargetState, table: Table, caches: CacheFollower, now: float
) -> None:
    if learned := memory.learned:
        capacity = target.cache.capacity
        capacity.learned, capacity.nominal = learned.capacity, learned.nominal_capacity
        capacity.feed_shows_tiers |= learned.feed_shows_tiers
        if target.rank == 0:
            target.worker.tracker.deliver(ResumeSpeed(learned.speed))

    def context_of(remembered: RememberedContext) -> Context:
        context = _filed(remembered, table.contexts.get(remembered.model) or Contexts(), now)
        context.idle_since = now - remembered.idle_secs - max(0, memory.age_secs - _PATIENCE_SECS)
        context.left_on = target.worker.id, target.worker.incarnation, target.rank
        if remembered.evicted_since is not None:
            context.was_evicted = True
            context.evicted_at = target.cache.evicted_tokens - remembered.evicted_since
        return context

    runs = []
    for each in memory.runs:
        if len(each.packed) % KEY_BYTES:  # no router wrote that
            break
        used_at = now - memory.age_secs - each.idle_secs
        run = CachedRun(b"", each.block_tokens, each.tail_tokens, used_at, each.packed, each.tenant)
        run.context = context_of(each.context) if each.context else None
        runs.append(run)
    for remembered in memory.evicted:
        context_of(remembered)
    caches.adopt(target, runs, now)


def _filed(remembered: RememberedContext, contexts: Contexts, now: float) -> Context:
    """A sample of returns may be this very context, and has yet to be told where that is."""
    context = filed = contexts.by_key.get(remembered.key)
    if not context or context.left_on != _NOWHERE:
        context = Context(now - remembered.idle_secs, remembered.key)
        if not filed or filed.finished <= context.finished:
            contexts.by_key[context.key] = context
    context.tenant, context.tokens = remembered.tenant, remembered.tokens
    return context
