"""The shortest expected wait, by the engines' own reports: among all, or among a random two."""

from typing import Annotated

import numpy as np

from actors.selector.policies.sequences import surplus_sequences
from actors.selector.policy import (
    Candidates,
    Column,
    Filter,
    Input,
    Mask,
    Picker,
    Policy,
    PolicyType,
    Request,
    Sampled,
    Scorer,
    Settings,
    about,
    sample,
)
from messages.config import Count, CountOrZero, NonNegative, Positive

_EVERYONE = slice(None)


class LeastLoadSettings(Settings, frozen=True, kw_only=True):
    least_load_kv_pressure_weight: Annotated[
        NonNegative, about("Seconds that a half-full KV cache costs.")
    ] = 0.15
    least_load_mean_prefill_tokens: Annotated[
        Count, about("Tokens assumed for a request of unknown size.")
    ] = 1024
    least_load_default_throughput: Annotated[
        Positive, about("Tokens a second assumed for a worker that reports no rate.")
    ] = 2000
    least_load_max_waiting_requests: Annotated[
        CountOrZero, about("Skip a worker with this many requests waiting; 0 skips none.")
    ] = 0


class ExpectedWait(Scorer):
    inputs = Input.LOAD

    def __init__(self, settings: LeastLoadSettings) -> None:
        self._settings = settings

    def score(
        self, request: Request, candidates: Candidates, among: slice | list[int] = _EVERYONE
    ) -> dict[str, Column]:
        settings = self._settings
        running, waiting = candidates.running[among], candidates.waiting[among]
        silent = np.isnan(waiting)
        if silent.all():
            return {"running": running}
        typical = settings.least_load_mean_prefill_tokens
        default_rate = settings.least_load_default_throughput
        queued, rate = candidates.waiting_tokens[among], candidates.tokens_per_second[among]
        owed = np.where(queued > 0, queued, waiting * typical)
        owed += candidates.tokens_since_report[among]
        if (surplus := surplus_sequences(candidates)) is not None:
            owed += surplus[among] * typical  # a report shows none of them once they run
        measured = rate > 0
        peers_rate = rate[measured].mean() if measured.any() else default_rate
        wait = owed / np.where(measured, rate, default_rate)
        usage = np.where(silent, 0.0, candidates.kv_usage[among]).clip(0, 0.999)
        return {
            "wait": np.where(silent, running * typical / peers_rate, wait),
            "kv_pressure": settings.least_load_kv_pressure_weight * usage / (1 - usage),
        }


class ShortQueue(Filter):
    inputs = Input.LOAD

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def keep(self, request: Request, candidates: Candidates) -> Mask:
        # Those that have ended wait no more, and an idle worker is rarely asked for a report.
        waiting = candidates.waiting + np.minimum(
            candidates.requests_since_report, candidates.running
        )
        keep: Mask = np.isnan(waiting) | (waiting < self._limit)
        return keep


class BetterOfTwo(Picker):
    inputs = Input.LOAD
    _wait = ExpectedWait(LeastLoadSettings())

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        pair = candidates.random.sample(range(len(candidates)), min(2, len(candidates)))
        terms = self._wait.score(request, candidates, pair)
        return pair[sample(candidates, np.sum(list(terms.values()), axis=0), 0)]


def _build(settings: LeastLoadSettings) -> Policy:
    limit = settings.least_load_max_waiting_requests
    filters = (ShortQueue(limit),) if limit else ()
    return Policy(filters=filters, scorers=(ExpectedWait(settings),), picker=Sampled())


POLICY = PolicyType(LeastLoadSettings, _build)
POWER_OF_TWO = PolicyType(Settings, lambda settings: Policy(picker=BetterOfTwo()))
