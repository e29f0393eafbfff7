"""SMG's policy: the best holder of the prefix, unless it is too busy; else the least loaded."""

from typing import Annotated

import numpy as np
from msgspec import Meta

from actors.selector.policy import (
    Candidates,
    Column,
    Input,
    Picker,
    Policy,
    PolicyType,
    Request,
    Settings,
    about,
    least_loaded,
    sample,
)
from messages.config import Fraction, NonNegative, Positive


class CacheAwareSettings(Settings, frozen=True, kw_only=True):
    cache_threshold: Annotated[
        Fraction, about("Share of a prompt that an approximate match must pass.")
    ] = 0.3
    balance_abs_threshold: Annotated[
        NonNegative, about("Spill from a holder with this many sequences over the mean.")
    ] = 64
    balance_rel_threshold: Annotated[
        Annotated[float, Meta(ge=1, le=1e12)], about("It must also have this multiple of the mean.")
    ] = 1.5
    balance_token_usage_threshold: Annotated[
        Positive, about("Ignore caches while KV usage differs by more than this.")
    ] = 1.0
    overload_token_usage_threshold: Annotated[
        Positive, about("Ignore caches while any KV usage is above this.")
    ] = 1.0
    overlap_decay: Annotated[NonNegative, about("Discount for a holder's waiting tokens.")] = 0
    selection_temperature: Annotated[NonNegative, about("Randomness among holders.")] = 0


class BestHolder(Picker):
    inputs = Input.CACHE | Input.LOAD

    def __init__(self, settings: CacheAwareSettings) -> None:
        self._settings = settings

    def pick(self, request: Request, candidates: Candidates, cost: Column) -> int:
        settings = self._settings
        pressed = self._under_kv_pressure(candidates)
        if (score := None if pressed else self._score(request, candidates)) is None:
            self._applied_rule = "kv_pressure" if pressed else "miss"
            return self.on_miss(request, candidates)
        holders = np.flatnonzero(score)
        score, running = score[holders], candidates.running
        waiting = candidates.waiting_tokens[holders]
        if settings.overlap_decay and not np.isnan(waiting).all():
            excess = np.nan_to_num(waiting - np.nanmin(waiting)) / max(request.prompt.tokens, 1)
            score = score / (1 + settings.overlap_decay * excess)
        if settings.selection_temperature:
            self._applied_rule = "drawn_holder"
            winner = holders[sample(candidates, -score, settings.selection_temperature)]
        else:
            self._applied_rule = "best_holder"
            best = holders[score == score.max()]
            winner = best[sample(candidates, running[best], 0)]
        mean = running.mean()
        spills = running[winner] > max(
            settings.balance_rel_threshold * mean, mean + settings.balance_abs_threshold
        )
        if spills:
            self._applied_rule = "spill"
            return least_loaded(candidates)
        return int(winner)

    def on_miss(self, request: Request, candidates: Candidates) -> int:
        return least_loaded(candidates)

    def _under_kv_pressure(self, candidates: Candidates) -> bool:
        usage = candidates.kv_usage
        highest, lowest = np.fmax.reduce(usage), np.fmin.reduce(usage)
        return bool(
            highest > self._settings.overload_token_usage_threshold
            or highest - lowest > self._settings.balance_token_usage_threshold
        )

    def _score(self, request: Request, candidates: Candidates) -> Column | None:
        """Any announced block counts; a guess must be the longest, and pass the threshold."""
        cached, exact = candidates.cached, candidates.exact
        longest_guess = np.where(exact, 0.0, cached).max()
        believed = exact
        if longest_guess > self._settings.cache_threshold * request.prompt.tokens:
            believed = exact | (cached == longest_guess)
        score = np.where(believed, cached, 0.0)
        return score if score.any() else None


POLICY = PolicyType(CacheAwareSettings, lambda settings: Policy(picker=BestHolder(settings)))
