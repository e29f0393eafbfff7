"""Learns how soon a model's prompts come back, extended by a further turn."""

import math
from collections import deque

import numpy as np

_SAMPLES = 2048
_SAMPLED_HORIZONS = 8  # the samples span at least this, however many requests there are
_FEWEST_RETURNS = 16
_HORIZON_GAPS = 6  # "soon" is this many times the median pause
_STEPS = 64  # of the table of chances, to a horizon
_HORIZONS = 16  # that the table covers


class Context:
    """A finished request's prompt, as the start of a possible next one."""

    __slots__ = (
        *("evicted_at", "finished", "gap", "idle_since", "is_awaited", "is_dead", "key", "left_on"),
        *("sampled_at", "tenant", "tokens", "was_evicted"),
    )

    def __init__(self, now: float, key: int = 0, tenant: int = 0, tokens: float = 0.0) -> None:
        self.key = key  # near its end; a further turn will have it too
        self.tenant = tenant
        self.tokens = tokens  # of the prompt
        self.left_on = (0, 0, 0)  # worker id, incarnation, rank
        self.was_evicted = False  # in part, at least
        self.evicted_at = 0.0  # how many tokens its cache had evicted by then
        self.finished = self.idle_since = now
        self.sampled_at = -math.inf  # when a turn of its conversation last was
        self.gap = math.inf  # until it came back
        self.is_awaited = False  # its next turn is in the main queue
        self.is_dead = False  # what is still cached of it will not be used again


class Returns:
    def __init__(self) -> None:
        self.horizon = math.inf
        self.samples = deque[Context](maxlen=_SAMPLES)
        self._fitted_at = -math.inf
        self._soon: list[float] = []
        self._ever: list[float] = []

    def sample(self, context: Context, previous: Context | None) -> None:
        context.sampled_at = previous.sampled_at if previous else -math.inf
        if context.finished - context.sampled_at < self.horizon / _HORIZON_GAPS / 2 < math.inf:
            return  # or one conversation in a tight loop would set the horizon for all
        context.sampled_at = context.finished
        span = context.finished - self.samples[0].finished if self.samples else 0.0
        if len(self.samples) < _SAMPLES or not span < _SAMPLED_HORIZONS * self.horizon < math.inf:
            self.samples.append(context)

    def are_known(self, now: float) -> bool:
        """Whether enough prompts have come back to say when others will."""
        if now >= self._fitted_at + (self.horizon / 4 if self._soon else 1.0):
            self._fit(now)
        return bool(self._soon)

    def soon(self, context: Context, now: float) -> float:
        """The chance that it is used again within the horizon."""
        return self._look_up(self._soon, context, now)

    def ever(self, context: Context, now: float) -> float:
        return self._look_up(self._ever, context, now)

    def _look_up(self, chances: list[float], context: Context, now: float) -> float:
        if context.is_dead:
            return 0.0
        if context.is_awaited:
            return 1.0
        step = max(0, int((now - context.idle_since) / self.horizon * _STEPS))
        return chances[step] if step < len(chances) else 0.0

    def _fit(self, now: float) -> None:
        """Kaplan and Meier's estimate, in which a prompt that has not come back yet counts too."""
        self._fitted_at, self._soon, self._ever = now, [], []
        gaps = np.array([context.gap for context in self.samples])
        returned = gaps < math.inf
        if returned.sum() < _FEWEST_RETURNS:
            self.horizon = math.inf
            return
        self.horizon = max(_HORIZON_GAPS * float(np.median(gaps[returned])), 0.1)
        watched = np.minimum(gaps, [now - context.finished for context in self.samples])
        order = watched.argsort()
        at_risk = np.arange(len(order), 0, -1) + 2  # the last few alone prove nothing
        absent = np.append(1.0, np.cumprod(1 - returned[order] / at_risk))
        times = np.arange((_HORIZONS + 1) * _STEPS) * (self.horizon / _STEPS)
        still = absent[watched[order].searchsorted(times)]
        self._soon = (1 - still[_STEPS:] / still[:-_STEPS]).tolist()
        self._ever = (1 - absent[-1] / still[:-_STEPS]).tolist()
