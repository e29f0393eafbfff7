"""Turns what the selector has learned into pieces, a little at a time."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator
from itertools import chain, islice

from actors.blockkeys import unpack_keys
from actors.selector.loads.table import Table
from actors.selector.loads.targets import TargetState
from actors.selector.pressure.cache_model import CachedRun
from actors.selector.pressure.contexts import Contexts
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS, key_depth
from actors.selector.pressure.returns import Context
from messages.memory import (
    Learned,
    Memory,
    ModelMemory,
    RememberedContext,
    RememberedRun,
    TargetMemory,
)

# Each target keeps its newest runs, within an equal share. That bounds each step's time too.
_FLEET_BYTES, _TARGET_BYTES = 128 * 2**20, 2 * 2**20
_RUN_BYTES = 256  # what one counts as, apart from its keys
_CONTEXTS_AT_ONCE = 4096


class Recollection:
    """For one reader. The table may change between any two steps."""

    def __init__(self, table: Table, clock: Callable[[], float]) -> None:
        self._table = table
        self._clock = clock
        self._told: dict[TargetState, int] = {}  # the serial number of its newest run
        self._evicted = defaultdict[tuple[int, int, int], list[tuple[str, Context]]](list)

    def of_models(self) -> Iterator[list[Memory]]:
        for model, contexts in list(self._table.contexts.items()):
            yield [_of_model(model, contexts, self._clock())]
            keys = iter(list(contexts.by_key))
            while some := list(islice(keys, _CONTEXTS_AT_ONCE)):
                for context in map(contexts.by_key.get, some):
                    if context and context.was_evicted and not context.is_dead:
                        self._evicted[context.left_on].append((model, context))
                yield []

    def of_targets(self, except_urls: Container[str] = ()) -> Iterator[list[Memory]]:
        """When it is called again, only the runs that have been used meanwhile."""
        targets = list(chain.from_iterable(self._table.targets.values()))
        for target in targets:
            worker, cache = target.worker, target.cache
            is_known = worker.discovered and worker.facts.models and target.row >= 0
            is_told = self._told.get(target) == cache.last_serial
            if is_known and not is_told and worker.url not in except_urls:
                yield [self._of_target(target, min(_TARGET_BYTES, _FLEET_BYTES // len(targets)))]

    def _of_target(self, target: TargetState, room: int) -> TargetMemory:
        worker, cache, now = target.worker, target.cache, self._clock()
        left = self._evicted.pop((worker.id, worker.incarnation, target.rank), [])
        evicted = {context: model for model, context in left[-(room // _RUN_BYTES // 4 + 1) :]}
        runs = []
        for run in cache.used_after(self._told.get(target, 0)):
            if (room := room - _RUN_BYTES - len(run.packed)) < 0:
                break
            remembered = None
            if (context := run.context or _coming_context(run, now)) and not context.is_dead:
                model = evicted.pop(context, None) or self._model_of(context, worker.facts.models)
                remembered = _of_context(model, context, target, now)
            idle_secs = now - run.used_at if run.prompt is None else 0.0
            sizes = run.block_tokens, run.tail_tokens
            runs.append(RememberedRun(run.packed, *sizes, idle_secs, run.tenant, remembered))
        kept = cache.capacity
        learned = Learned(target.load.speed, kept.learned, kept.nominal, kept.feed_shows_tiers)
        is_news, self._told[target] = target in self._told, cache.last_serial
        return TargetMemory(
            url=worker.url,
            rank=target.rank,
            process=worker.facts.process,
            models=worker.facts.models,
            runs=runs,
            evicted=[_of_context(model, each, target, now) for each, model in evicted.items()],
            learned=None if is_news else learned,
        )

    def _model_of(self, context: Context, models: tuple[str, ...]) -> str:
        for model in models[1:]:
            contexts = self._table.contexts.get(model)
            if contexts and contexts.by_key.get(context.key) is context:
                return model
        return models[0]


def _of_model(model: str, contexts: Contexts, now: float) -> ModelMemory:
    samples = [
        (now - each.finished, each.gap, each.key if contexts.by_key.get(each.key) is each else 0)
        for each in contexts.returns.samples
    ]
    places = contexts.newcomers.places.items()
    held = [(key, now - since, now - until) for key, (since, until) in places if until > now]
    return ModelMemory(model, contexts.token_scale, samples, held)


def _of_context(model: str, context: Context, target: TargetState, now: float) -> RememberedContext:
    since = target.cache.evicted_since(context) if context.was_evicted else None
    idle_secs = now - context.idle_since
    return RememberedContext(model, context.key, context.tenant, context.tokens, idle_secs, since)


def _coming_context(run: CachedRun, now: float) -> Context | None:
    """What a running prompt will leave. Whoever takes it over will not hear of its end."""
    if not run.prompt:
        return None
    keys = unpack_keys(run.prompt)
    if (tokens := len(keys) * run.block_tokens) < LONG_PROMPT_TOKENS:
        return None
    return Context(now, keys[key_depth(len(keys)) - 1], run.tenant, tokens)
