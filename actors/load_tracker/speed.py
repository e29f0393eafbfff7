"""Learns how fast a worker is. Slowness is its time for some work over the reference engine's."""

import math

from messages.load import Prefill, Speed

_MEMORY = 0.97  # an observation's weight after each later one
_ANSWER_MEMORY = 0.95
_TELLING_WORK = 0.05  # seconds; a much shorter prefill says little about speed
_TELLING_ANSWER_SECS = 0.25  # a much shorter answer is mostly overhead
_PRIOR_OVERHEAD = 0.02
_PRIOR_OVERHEAD_WEIGHT = 0.1
_SLOWNESS_RANGE = (0.01, 1000.0)
# One stall, or one cache entry that was lost or unknown, is no trend.
_MOST_SURPRISE = 4.0
_MOST_SURPRISE_AT_FIRST = 64.0  # the prior may be far off
_MOST_LEVERAGE = 0.5  # of one observation, against that of all the earlier ones
_FIRST_OBSERVATIONS = 3
_FIRST_REACH = 0.15  # seconds; the first observation weighs as a prefill of this length at most
_MOST_RESUMED = 10.0  # evidence; the engine may have changed since


class PrefillSpeed:
    """Fits `time to first token = overhead + slowness * work`, starting from a prior."""

    def __init__(self) -> None:
        self.slowness = 1.0
        self.evidence = 0.0
        self._overhead = _PRIOR_OVERHEAD
        self._n = self._x = self._y = self._xx = self._xy = 0.0
        self._observations = 0
        self._queueing = 0.3
        self._last_first_token: dict[int, tuple[float, float]] = {}  # by rank: time and work

    @property
    def queues(self) -> bool:
        return self._queueing > 0.5

    def resume(self, speed: Speed) -> None:
        if not _is_better(speed.slowness, speed.evidence, self.evidence):
            return
        self.slowness, self.evidence = speed.slowness, min(speed.evidence, _MOST_RESUMED)
        self._queueing, self._observations = 0.7 if speed.queues else 0.3, _FIRST_OBSERVATIONS
        # As if half of its prefills had been empty, and half of them long.
        self._n, self._x = self.evidence, self.evidence * _FIRST_REACH
        self._xx = 2 * _FIRST_REACH * self._x
        self._y = self._overhead * self._n + self.slowness * self._x
        self._xy = self._overhead * self._x + self.slowness * self._xx

    def learn(self, prefill: Prefill) -> None:
        booking, at = prefill.booked, prefill.at
        work = booking.work + prefill.decoding_secs
        last_at, last_work = self._last_first_token.get(booking.rank, (-math.inf, 0.0))
        self._last_first_token[booking.rank] = at, work
        if booking.guessed or booking.hinted_tokens or prefill.behind_unstreamed:
            return
        waited, took = last_at - booking.at, at - booking.at
        alone = self._overhead + self.slowness * work
        # Prefills that share a step end together, so `waited` may include this one's own work.
        ahead = min(waited, self.slowness * last_work)
        if ahead > max(_TELLING_WORK, alone / 4):  # any less is lost in the error of `alone`
            queued = not prefill.overtook and took > alone + ahead / 2
            self._queueing += 0.3 * (queued - self._queueing)
        if waited > 0 and self.queues:
            took = took - waited + self._overhead
        self._observations += 1
        is_new = self._observations <= _FIRST_OBSERVATIONS
        surprise = _MOST_SURPRISE_AT_FIRST if is_new else _MOST_SURPRISE
        self._fit(work, min(max(took, alone / surprise), alone * surprise + 0.25))

    def _weight(self, work: float) -> float:
        """Less than 1 for a prompt so unlike the others that it alone would set the slope."""
        mean = self._x / (self._n + _PRIOR_OVERHEAD_WEIGHT)
        spread = self._xx - mean * self._x + _TELLING_WORK**2
        most = _MOST_LEVERAGE * spread + (_TELLING_WORK if self._n else _FIRST_REACH) ** 2
        return most / max(most, (work - mean) ** 2)

    def _fit(self, work: float, took: float) -> None:
        weight = self._weight(work)
        self._n = self._n * _MEMORY + weight
        self._x = self._x * _MEMORY + weight * work
        self._y = self._y * _MEMORY + weight * took
        self._xx = self._xx * _MEMORY + weight * work * work
        self._xy = self._xy * _MEMORY + weight * work * took
        n = self._n + _PRIOR_OVERHEAD_WEIGHT
        y = self._y + _PRIOR_OVERHEAD_WEIGHT * _PRIOR_OVERHEAD
        # The reference's speed, unless whole times, overhead and all, show that this one is faster.
        prior = self._y / self._x if self._y < self._x else 1.0
        xx, xy = self._xx + _TELLING_WORK**2, self._xy + prior * _TELLING_WORK**2
        slowness = (n * xy - self._x * y) / (n * xx - self._x**2)
        self._overhead = (y - slowness * self._x) / n
        if self._overhead < 0:
            self._overhead, slowness = 0.0, xy / xx
        self.slowness = min(max(slowness, _SLOWNESS_RANGE[0]), _SLOWNESS_RANGE[1])
        self.evidence = self.evidence * _MEMORY + min(1.0, (work / _TELLING_WORK) ** 2)


class AnswerSpeed:
    """Speed as whole answers show it: all there is to go by when nothing is streamed."""

    def __init__(self) -> None:
        self.slowness = 1.0
        self.evidence = 0.0
        self._took = self._reference = 0.0

    def resume(self, speed: Speed) -> None:
        if _is_better(speed.answer_slowness, speed.answer_evidence, self.evidence):
            self.slowness = speed.answer_slowness
            self.evidence = min(speed.answer_evidence, _MOST_RESUMED)
            self._reference = self.evidence * _TELLING_ANSWER_SECS
            self._took = self._reference * self.slowness

    def learn(self, took: float, reference_secs: float | None) -> None:
        if not reference_secs:
            return
        usual = reference_secs * self.slowness
        most = usual * (_MOST_SURPRISE if self.evidence > 2 else _MOST_SURPRISE_AT_FIRST)
        least = usual / (_MOST_SURPRISE if self._reference else _MOST_SURPRISE_AT_FIRST)
        heaviest = _MOST_LEVERAGE * self._reference + _TELLING_ANSWER_SECS
        weight = min(1.0, heaviest / reference_secs)
        self._took = self._took * _ANSWER_MEMORY + weight * min(max(took, least), most)
        self._reference = self._reference * _ANSWER_MEMORY + weight * reference_secs
        self.slowness = self._took / self._reference
        telling = min(1.0, reference_secs / _TELLING_ANSWER_SECS)
        self.evidence = self.evidence * _ANSWER_MEMORY + telling


def _is_better(slowness: float, evidence: float, own_evidence: float) -> bool:
    """Whether a speed from elsewhere is credible, and better founded. NaN is neither."""
    is_credible = _SLOWNESS_RANGE[0] <= slowness <= _SLOWNESS_RANGE[1]
    return is_credible and own_evidence < evidence and own_evidence < _MOST_RESUMED
