"""Learns how fast a worker is. Slowness is its time for some work over the reference engine's."""

import math

import numpy as np

from actors.load_tracker.queueing import Queueing, Timed
from messages.load import Prefill, Speed
from messages.routing import Column

_ANSWER_MEMORY = 0.95  # an observation's weight after each later one
_TELLING_ANSWER_SECS = 0.25  # a much shorter answer is mostly overhead
_MOST_SURPRISE = 4.0  # one stall, or one cache entry that was lost or unknown, is no trend
_MOST_SURPRISE_AT_FIRST = 64.0  # the prior may be far off
_MOST_LEVERAGE = 0.5  # of one observation, against that of all the earlier ones
_SLOWNESS_RANGE = (0.01, 1000.0)
_MOST_RESUMED = 10.0  # evidence; the engine may have changed since

_MEMORY = 0.97
_TELLING_SECS = 0.05  # a much shorter prefill says little about speed
_FIRST_OBSERVATIONS, _RESUMED_OBSERVATIONS = 3, 30
_QUICK_GAIN, _MOSTLY = 0.1, 0.7
_SKIPPED_SHORT_ONES = 7  # in a row, to spare the CPU
# The four costs: overhead in seconds, a new token over the reference's, attention, and decoding.
_PRIOR = np.log([0.02, 1.0, 1.0, 1.0])
_LEAST = np.log([0.001, _SLOWNESS_RANGE[0], 0.02, 0.1])
_MOST = np.log([10.0, _SLOWNESS_RANGE[1], 50.0, 10.0])
_DOUBT = np.array([1.0, 1.5, 1.2, 0.7]) ** 2  # variances of those logarithms at first,
_DRIFT = np.array([0.02, 0.01, 0.02, 0.01]) ** 2  # and what each observation adds to them
_NOISE, _JITTER_SECS = 0.2, 0.015  # of one time to first token: relative, and absolute
_MOST_ERROR = 0.5  # as a logarithm; any more counts as this much


class PrefillSpeed:
    """Fits `time to first token = overhead + scale * (tokens + a * attention + d * decoding)`.

    The three terms are the reference engine's times. A Kalman filter follows the logarithms of the
    four unknowns, so none turns negative, and what the traffic never shows stays at its prior.
    """

    def __init__(self) -> None:
        self.evidence = 0.0
        self._logs, self._covariance = _PRIOR, np.diag(_DOUBT)
        self._costs: list[float] = np.exp(_PRIOR).tolist()
        self._tokens, self._attention = 1e-9, 0.0  # the reference's seconds, over recent prefills
        self._bias = 0.0  # the mean of recent errors
        self._quick_share = 0.0  # of recent estimated prompts
        self._observations = self._skipped = 0
        self._queueing = Queueing()
        self._last: dict[int, Timed] = {}  # by rank

    def speed(self, answers: "AnswerSpeed") -> Speed:
        overhead, scale, attention, decoding = self._costs
        share = self._attention / (self._tokens + self._attention)
        return Speed(
            slowness=scale * (1 - share + attention * share),
            evidence=self.evidence,
            queues=self._queueing.queues,
            answer_slowness=answers.slowness,
            answer_evidence=answers.evidence,
            attention=attention,
            attention_evidence=max(0.0, _DOUBT.item(2) / self._covariance.item(2, 2) - 1),
            decoding=decoding,
            decoding_evidence=max(0.0, _DOUBT.item(3) / self._covariance.item(3, 3) - 1),
            attention_share=share,
            overhead_secs=overhead,
        )

    def resume(self, speed: Speed) -> None:
        if not _is_better(speed.slowness, speed.evidence, self.evidence):
            return
        share = speed.attention_share if 0 <= speed.attention_share < 1 else 0.0
        evidence = [speed.evidence, speed.evidence]
        evidence += speed.attention_evidence, speed.decoding_evidence
        with np.errstate(all="ignore"):
            logs = np.log([speed.overhead_secs, speed.slowness, speed.attention, speed.decoding])
        is_credible = (logs > _LEAST - 0.01) & (logs < _MOST + 0.01) & (np.array(evidence) >= 0)
        logs = np.where(is_credible, logs, _PRIOR)
        logs[1] -= math.log(1 - share + math.exp(logs[2]) * share)
        doubt = _DOUBT / (1 + np.where(is_credible, np.minimum(evidence, _MOST_RESUMED), 0))
        self.evidence = min(speed.evidence, _MOST_RESUMED)
        doubt[1] = min(_DOUBT[1], _NOISE**2 / self.evidence)
        self._set(logs, np.diag(doubt))
        self._tokens, self._attention = 1 - share, share
        self._queueing, self._observations = Queueing(speed.queues), _RESUMED_OBSERVATIONS

    def learn(self, prefill: Prefill) -> None:
        booking, at = prefill.booked, prefill.at
        overhead, scale, attention, decoding = self._costs
        attending = scale * attention * prefill.attention_secs
        beside = scale * decoding * prefill.decoding_secs
        own = scale * prefill.token_secs + attending
        last, this = self._last.get(booking.rank), Timed(booking.at, at, own)
        self._last[booking.rank] = this
        if booking.guessed or booking.hinted_tokens or prefill.behind_unstreamed:
            return
        took, alone = at - booking.at, overhead + own + beside
        if not booking.counted and alone > _TELLING_SECS and self._seems_padded(took / alone):
            return
        if last and last.ended > booking.at:
            self._queueing.overlapped(last, this, alone, prefill.overtook)
            if self._queueing.queues:
                if last.sent > booking.at:  # so it is not known when this one started
                    return
                took = at - last.ended + overhead
        work = prefill.token_secs + prefill.attention_secs
        telling = min(1.0, min(work + prefill.decoding_secs, own + beside) / _TELLING_SECS) ** 2
        self.evidence = self.evidence * _MEMORY + telling
        if max(took, alone, work) < _TELLING_SECS and self._skipped < _SKIPPED_SHORT_ONES:
            self._skipped += 1
            return
        self._skipped = 0
        self._observations += 1
        most = _MOST_LEVERAGE * (self._tokens + self._attention) + _TELLING_SECS
        weight = most / max(most, work)
        self._tokens = self._tokens * _MEMORY + weight * prefill.token_secs
        self._attention = self._attention * _MEMORY + weight * prefill.attention_secs
        self._fit([overhead, own + beside, attending, beside], alone, took)

    def _seems_padded(self, share_of_expected: float) -> bool:
        """Far too quick, unless most are: an engine may ignore text that the estimate counted."""
        is_quick = share_of_expected < 1 / _MOST_SURPRISE
        self._quick_share += _QUICK_GAIN * (is_quick - self._quick_share)
        return is_quick and self._quick_share < _MOSTLY and self._observations > _FIRST_OBSERVATIONS

    def _fit(self, parts: list[float], expected: float, took: float) -> None:
        """`parts` are the seconds of `expected` that each of the four costs scales."""
        is_new = self._observations <= _FIRST_OBSERVATIONS
        most = math.log(_MOST_SURPRISE_AT_FIRST) if is_new else _MOST_ERROR
        whole_error = math.log(max(took, 1e-6) / expected)
        error = min(max(whole_error, -most), most)
        drift = _DRIFT + _DOUBT / (self._observations + 1) ** 2  # the first guesses are crude
        drift[1] += (self._bias / 2) ** 4  # errors that keep one sign mean that it has changed
        self._bias += 0.2 * (min(max(error, -_MOST_ERROR), _MOST_ERROR) - self._bias)
        covariance = self._covariance + np.diag(drift * (self._covariance.diagonal() < _DOUBT))
        slopes = np.array(parts) / expected
        along = covariance @ slopes
        variance = along @ slopes + _NOISE**2 + (_JITTER_SECS / expected) ** 2
        trust = most / max(most, abs(whole_error))  # an outlier removes less doubt
        gain = along / variance
        self._set(self._logs + gain * error, covariance - trust * gain[:, None] * along)

    def _set(self, logs: Column, covariance: Column) -> None:
        self._logs, self._covariance = np.minimum(np.maximum(logs, _LEAST), _MOST), covariance
        self._costs = np.exp(self._logs).tolist()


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
