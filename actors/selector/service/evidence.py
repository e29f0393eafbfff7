"""Whether a symptom is present, going by the latest requests."""

from collections import deque

from msgspec import Struct

_SPAN_SECS = 5.0
_LATELY_SECS, _LONGEST_SECS = 60.0, 600.0
_ENOUGH, _FEWEST_BAD = 20, 4  # requests


class Span(Struct, gc=False):
    at: float
    requests: int = 0
    bad: int = 0  # of those
    whole: float = 0.0
    part: float = 0.0  # of that, which went badly
    size: float = 0.0  # summed over the bad ones, to tell how bad


class Evidence:
    """That of the last minute, or of up to ten if there were few requests."""

    def __init__(self, raised_at: float, cleared_at: float) -> None:
        """Both are shares. Between them, the symptom stays as it is, and so does not flicker."""
        self._limits = raised_at, cleared_at
        self._spans = deque[Span](maxlen=int(_LONGEST_SECS / _SPAN_SECS))
        self._is_raised = False

    def note(self, now: float, part: float, size: float = 0.0, whole: float = 1.0) -> None:
        if not self._spans or now >= self._spans[-1].at + _SPAN_SECS:
            self._spans.append(Span(now))
        span = self._spans[-1]
        span.requests += 1
        span.whole += whole
        if part:
            span.bad += 1
            span.part += part
            span.size += size

    def judge(self, now: float) -> Span | None:
        """The sums, if they show the symptom."""
        sums = Span(now)
        for span in reversed(self._spans):
            if now - span.at > (_LATELY_SECS if sums.requests >= _ENOUGH else _LONGEST_SECS):
                break
            sums.requests += span.requests
            sums.bad += span.bad
            sums.whole += span.whole
            sums.part += span.part
            sums.size += span.size
        fewest = 1 if self._is_raised else _FEWEST_BAD
        limit = self._limits[self._is_raised]
        self._is_raised = sums.bad >= fewest and sums.part >= limit * sums.whole
        return sums if self._is_raised else None
