"""Fits the simulated engine to a recorded trace.

Each request is run again on the worker that served it, with the hit that it had there, so routing
plays no part. The costs are adjusted until the simulated times are nearest to the recorded ones.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from actors.blockkeys import TOKEN_BYTES
from messages.recording import LONGEST_TOKENS, TOKENS_PER_ID, RecordedRequest
from messages.routing import Column
from router.sim.cache import PrefixCache
from router.sim.replay.recorded import with_shown_tokens
from router.sim.scheduler import Job, KnownHit, Scheduler
from router.sim.settings import EngineSettings, StepCosts

FEWEST_ROWS = 20
_TIMED_ROWS = 600  # each is simulated a few hundred times
_CACHED_IDS = 300_000
_CAPACITY_STEP = 1.15
_SHORTEST_SECS = 1e-3  # a recording is no finer
_CLEARLY_BETTER = 0.8

_PROBES = np.geomspace(0.2, 0.01, 14)  # the changes by which slopes are measured, round by round
_DAMPINGS = (0.001, 0.03, 1.0)
_LONGEST_STRIDE = 4.0
_NEGLIGIBLE = 0.05

_blank = lru_cache(_TIMED_ROWS)(bytes)  # the same prompts are made for every trial

_Served = list[list[RecordedRequest]]  # by worker, in the order in which they were sent


class BatchLimits(NamedTuple):
    """What makes a request wait in its engine, apart from the prefill of others."""

    requests: int | None = None
    tokens: int | None = None  # that the running requests hold in the cache


_UNLIMITED = BatchLimits()


class EngineFit(NamedTuple):
    """The errors are those of the median request, as shares of its recorded time."""

    costs: StepCosts
    limits: BatchLimits
    requests: int
    first_token_error: float  # NaN if nothing was streamed
    total_error: float


class TimedEngine:
    """A scheduler with no clock, that is told each job's hit, and notes when it begins and ends."""

    def __init__(self, costs: StepCosts, limits: BatchLimits = _UNLIMITED) -> None:
        # Without a limit on tokens, blocks are too large to fill, which spares the cache's work.
        block = TOKENS_PER_ID if limits.tokens else 4 * LONGEST_TOKENS
        settings = EngineSettings(
            costs=costs,
            max_running=limits.requests,
            block_size=block,
            kv_capacity_tokens=limits.tokens or block << 30,
        )
        self._scheduler = Scheduler(settings)
        self._overhead = costs.overhead_secs
        self._open: dict[Job, list[float]] = {}

    def submit(
        self, at: float, prompt: int, output: int, cached: int = 0, ids: Sequence[int] = ()
    ) -> list[float]:
        """The list gains the time of the first token, and then that of the last."""
        job = Job(_blank(prompt * TOKEN_BYTES), max(output, 1), known_hit=KnownHit(cached))
        job.keys = list(ids[: prompt // self._scheduler.settings.block_size])
        self._scheduler.submit(job, at)
        return self._open.setdefault(job, [])

    def endings(self, until: float = math.inf) -> Iterator[float]:
        """Runs the engine, and gives the time at which each job leaves it."""
        scheduler = self._scheduler
        while (now := scheduler.wake_at) <= until and now < math.inf:
            scheduler.advance(now)
            scheduler.batches.clear()
            progressed, scheduler.progressed = dict.fromkeys(scheduler.progressed), []
            for job in progressed:
                if not (times := self._open[job]):
                    times.append(now + self._overhead)
                if job.finished:
                    self._open.pop(job).append(now + self._overhead)
                    yield now


def fit_costs(rows: list[RecordedRequest]) -> EngineFit:
    """The rows must name their workers."""
    served = _busiest(rows, _TIMED_ROWS, lambda row: 1, _from_its_rush)
    sample = [row for each in served for row in each]
    queued = np.array([[row.queued] for row in sample])
    recorded = np.array([(row.first_token or math.nan, row.duration) for row in sample]) - queued
    recorded = np.maximum(recorded / 1000, _SHORTEST_SECS)

    def errors(costs: StepCosts, limits: BatchLimits) -> Column:
        ratios: Column = np.array([*_simulated(served, costs, limits)]) / recorded
        return np.log(ratios)

    def badness(costs: StepCosts, limits: BatchLimits) -> float:
        return _loss(errors(costs, limits)) * (1 if any(limits) else _CLEARLY_BETTER)

    def nearest(limits: BatchLimits) -> StepCosts:
        # A first token jumps with the step that it meets, which traps a search that starts far off.
        rough = nearest_costs(lambda costs: errors(costs, limits)[:, 1], guess)
        return nearest_costs(partial(errors, limits=limits), rough)

    guess = _first_guess(sample, recorded)
    tried = [(nearest(limits), limits) for limits in (_UNLIMITED, *_limits_reached(served))]
    tried += [(costs, _UNLIMITED) for costs, _ in tried[1:]]  # or a limit could win by luck
    costs, limits = min(tried, key=lambda each: badness(*each))
    first, total = np.abs(np.expm1(errors(costs, limits))).T
    first_error = math.nan if np.isnan(first).all() else np.nanmedian(first)
    return EngineFit(costs, limits, len(sample), float(first_error), float(np.median(total)))


def fit_capacity(rows: list[RecordedRequest]) -> tuple[int, bool]:
    """The tokens in a cache that gives the recorded hits, and whether any larger one does too."""
    served = _busiest(rows, _CACHED_IDS, lambda row: len(row.hash_ids))
    least = max(len(_blocks(row)) for row in rows)
    most = max(len({id_ for row in each for id_ in row.hash_ids}) for each in served)
    sizes = [least]
    while sizes[-1] < most:
        sizes.append(math.ceil(sizes[-1] * _CAPACITY_STEP))
    shown = [[*with_shown_tokens(each)] for each in served]
    wrong = np.array([sum(_mispredicted(each, size) for each in shown) for size in sizes])
    best = np.flatnonzero(wrong == wrong.min())
    if wrong.min() >= _CLEARLY_BETTER * wrong[-1]:
        return sizes[best[0]] * TOKENS_PER_ID, True
    return sizes[best[len(best) // 2]] * TOKENS_PER_ID, False


def peak_tokens(rows: list[RecordedRequest]) -> int:
    """The size of the cache, if it was ever full of running requests; otherwise it is larger."""
    return _peaks(_busiest(rows, _CACHED_IDS, lambda row: len(row.hash_ids)))[1]


def nearest_costs(
    errors: Callable[[StepCosts], Column], guess: StepCosts, fixed: tuple[str, ...] = ()
) -> StepCosts:
    """Levenberg and Marquardt's least squares. `errors` gives logarithms of ratios, or NaN."""
    free = {name: cost for name, cost in asdict(guess).items() if name not in fixed}

    def costs(at: Column) -> StepCosts:
        scaled = (np.array([*free.values()]) * at).tolist()
        return replace(guess, **dict(zip(free, scaled, strict=True)))

    def residuals(at: Column) -> Column:
        return np.nan_to_num(errors(costs(at))).ravel()

    at, unit = np.ones(len(free)), np.eye(len(free))  # as multiples of the guess
    now = residuals(at)
    for probe in _PROBES:
        scale = np.maximum(at, 1)  # a cost that has shrunk to nothing can still grow back
        slopes = np.array([residuals(at + probe * axis) - now for axis in unit * scale]) / probe
        weighted = slopes / (1 + (now / _typical(now)) ** 2) / len(now)
        curvature, gradient = weighted @ slopes.T, weighted @ now
        for damping in _DAMPINGS:
            damped = curvature + damping * np.diag(curvature.diagonal() + 1e-4)
            goal = at - scale * np.linalg.solve(damped, gradient)
            goal = np.clip(goal, at / _LONGEST_STRIDE, scale * _LONGEST_STRIDE)
            if _loss(then := residuals(goal)) < _loss(now):
                at, now = goal, then
                break
    return costs(at)


def _typical(errors: Column) -> float:
    return max(float(np.abs(errors).mean()), _NEGLIGIBLE)


def _loss(errors: Column) -> float:
    """Large errors count for little, since some request always meets what is not simulated."""
    return float(np.nansum(np.log1p((errors / _NEGLIGIBLE) ** 2)))


def _sent_at(row: RecordedRequest) -> float:
    return (row.timestamp + row.queued) / 1000


def _busiest(
    rows: list[RecordedRequest],
    budget: int,
    size: Callable[[RecordedRequest], int],
    stretch: Callable[[list[RecordedRequest]], list[RecordedRequest]] = list,
) -> _Served:
    """A request's time depends on its neighbours, so a sample takes whole stretches of a worker."""
    workers = defaultdict(list)
    for row in sorted(rows, key=_sent_at):
        workers[row.worker].append(row)
    served = []
    for each in sorted(workers.values(), key=len, reverse=True):
        taken = [row for row in stretch(each) if (budget := budget - size(row)) >= 0]
        served += [taken] if taken else []
    return served


def _from_its_rush(rows: list[RecordedRequest]) -> list[RecordedRequest]:
    """A quiet hour does not show what a batch costs, so the sample is where rows come thickest."""
    if len(rows) <= _TIMED_ROWS:
        return rows
    sent = np.array([*map(_sent_at, rows)])
    thickest = int(np.argmin(sent[_TIMED_ROWS:] - sent[:-_TIMED_ROWS]))
    # The simulated engine starts empty, so it starts where the real one had the least left to do.
    ends = np.sort([(row.timestamp + row.duration) / 1000 for row in rows])
    near = np.arange(thickest, max(thickest - _TIMED_ROWS // 2, 0) - 1, -1)
    unfinished = near - np.searchsorted(ends, sent[near])
    return rows[near[np.argmin(unfinished)] :]


def _prompt_tokens(row: RecordedRequest) -> int:
    return row.prompt_tokens or row.input_length


def _blocks(row: RecordedRequest) -> list[int]:
    """Of its prompt and its answer. Only the prompt's whole ones can be shared."""
    prompt = _prompt_tokens(row)
    whole = row.hash_ids[: min(prompt, row.input_length) // TOKENS_PER_ID]
    needed = -(-(prompt + max(row.output_length, 1)) // TOKENS_PER_ID)
    return whole + [hash((row.timestamp, row.duration, n)) for n in range(len(whole), needed)]


def _simulated(served: _Served, costs: StepCosts, limits: BatchLimits) -> Iterator[list[float]]:
    """Each request's seconds from being sent to its first token, and to its last."""
    for rows in served:
        engine, start, sent = TimedEngine(costs, limits), _sent_at(rows[0]), []
        for row in rows:
            list(engine.endings(at := _sent_at(row) - start))
            sizes = _prompt_tokens(row), row.output_length, row.cached_tokens
            sent.append((at, engine.submit(at, *sizes, _blocks(row))))
        list(engine.endings())
        yield from ([time - at for time in times] for at, times in sent)


def _first_guess(rows: list[RecordedRequest], recorded: Column) -> StepCosts:
    """From the quickest requests, since an engine that is guessed too slow drowns in its queue."""
    first, total = recorded.T
    new = np.array([max(1, _prompt_tokens(row) - row.cached_tokens) for row in rows])
    steps = np.array([max(1, row.output_length) for row in rows])
    usual = StepCosts()
    step = float(np.quantile(total / steps, 0.1)) / 2
    token = float(np.quantile(np.fmin(first, total / 4) / new, 0.1)) / 2
    return StepCosts(
        step_secs=step,
        prefill_token_secs=token,
        attention_pair_secs=token * usual.attention_pair_secs / usual.prefill_token_secs,
        decoder_secs=step / 100,
        context_token_secs=step * usual.context_token_secs / usual.step_secs / 2,
        overhead_secs=step,
    )


def _limits_reached(served: _Served) -> list[BatchLimits]:
    """The most that any worker was seen to decode at once may be all that it can."""
    requests, tokens = _peaks(served)
    return [BatchLimits(requests=requests), BatchLimits(tokens=tokens)] if requests else []


def _peaks(served: _Served) -> tuple[int, int]:
    """The most requests, and the most tokens, that streams show on one worker."""
    requests, blocks = 0, max(len(_blocks(row)) for rows in served for row in rows)
    for rows in served:
        decoding: list[tuple[float, list[int]]] = []  # a heap, by the time of their ends
        users = Counter[int]()
        streams = [(row.timestamp + row.first_token, row) for row in rows if row.first_token]
        for began, row in sorted(streams, key=lambda each: each[0]):
            while decoding and decoding[0][0] <= began:
                users -= Counter(heappop(decoding)[1])
            heappush(decoding, (row.timestamp + row.duration, held := _blocks(row)))
            users.update(held)
            requests, blocks = max(requests, len(decoding)), max(blocks, len(users))
    return requests, blocks * TOKENS_PER_ID


def _mispredicted(rows: list[tuple[RecordedRequest, int]], blocks: int) -> int:
    """Whole blocks of hits, that a cache of this size would have had in excess or lacked."""
    cache, wrong = PrefixCache(blocks), 0
    for row, shown in rows:
        hit = min(row.cached_tokens, shown)  # the rest was there before the recording began
        wrong += abs(len(cache.match(row.hash_ids)) - hit // TOKENS_PER_ID)
        cache.store(row.hash_ids)
    return wrong
