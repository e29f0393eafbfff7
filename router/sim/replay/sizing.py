"""Searches for the fewest workers whose first tokens come soon enough."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from router.sim.replay.results import Result

MOST_WORKERS = 4096
_WORTH_DOUBLING = 0.95  # with less gain than this, requests are not waiting for each other


class LatencyTarget(NamedTuple):
    secs: float
    percentile: float

    @property
    def name(self) -> str:
        return f"p{self.percentile:g} TTFT"

    def reached(self, results: list[Result]) -> float:
        """A request that failed never had its first token."""
        times = [math.inf if result.error else result.first_token_secs for result in results]
        known = [secs for secs in times if not math.isnan(secs)] or [math.nan]
        return float(np.percentile(known, self.percentile, method="inverted_cdf"))

    def is_met(self, results: list[Result]) -> bool:
        return self.reached(results) <= self.secs


def search(
    replay: Callable[[int], list[Result]], target: LatencyTarget, start: int
) -> tuple[int | None, dict[int, list[Result]]]:
    """The fewest workers, unless no number is enough; and each run that was made, by workers."""
    runs: dict[int, list[Result]] = {}

    def is_enough(workers: int) -> bool:
        if workers not in runs:
            runs[workers] = replay(workers)
        return target.is_met(runs[workers])

    too_few, enough = 0, start
    while not is_enough(enough):
        if enough == MOST_WORKERS or (too_few and not _gained(runs[too_few], runs[enough], target)):
            return None, runs
        too_few, enough = enough, min(2 * enough, MOST_WORKERS)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    if max(runs) == enough < MOST_WORKERS:  # show what a margin would buy
        is_enough(min(math.ceil(1.25 * enough), MOST_WORKERS))
    return enough, dict(sorted(runs.items()))


def _gained(before: list[Result], after: list[Result], target: LatencyTarget) -> bool:
    """A router's time limit hides gains from the percentile, but not from failures or the mean."""

    def measures(results: list[Result]) -> list[float]:
        failed = sum(result.error is not None for result in results)
        return [target.reached(results), failed, sum(r.first_token_secs for r in results)]

    pairs = zip(measures(before), measures(after), strict=True)
    return any(now < _WORTH_DOUBLING * was for was, now in pairs)
