"""A target's speed as whole answers show it: all there is to go by when nothing is streamed."""

import math

from messages.load import Booked

STEP_SECS = 8e-3  # to decode one token on the reference engine,
STEP_SECS_PER_TOKEN = 50e-9  # and more for each token of context that is active there

_MEMORY = 0.95  # an answer's weight after each later one
_TELLING_SECS = 0.25  # a much shorter answer is mostly overhead
# Engines differ most in what context costs them. Guess low: then a busy one looks slow, which
# corrects itself, and never fast, which would draw still more to it.
_CONTEXT_SHARE = 0.5
_MOST_SURPRISE = 4.0
_MOST_SURPRISE_AT_FIRST = 64.0  # the prior may be far off
_MOST_WEIGHT = 0.5  # of one answer, against that of all the earlier ones
_WORK_PER_STEP = 0.35  # a chunk of some 8,192 tokens


def stepped_secs(work: float, active_tokens: float) -> float:
    """A prefill waits for the step under way, and each of its own steps also decodes."""
    steps = 0.5 + math.ceil(work / _WORK_PER_STEP)
    return work + steps * (STEP_SECS + active_tokens * STEP_SECS_PER_TOKEN)


class Pace:
    """Compares each answer's time with what the reference engine would need under that load."""

    __slots__ = (
        "_active",
        "_at",
        "_expected",
        "_marks",
        "_prefilled",
        "_token_secs",
        "_took",
        "evidence",
    )

    def __init__(self) -> None:
        self.evidence = 0.0
        self._took = self._expected = 0.0
        self._active, self._at = 0, 0.0
        self._token_secs = self._prefilled = 0.0  # running totals
        self._marks: dict[int, tuple[float, float]] = {}  # those totals at each open booking

    @property
    def log_slowness(self) -> float:
        return math.log(self._took / self._expected) if self._expected else 0.0

    def booked(self, booking: Booked) -> None:
        self._change_active(booking.prompt_tokens, booking.at)
        self._marks[booking.attempt] = self._token_secs, self._prefilled

    def prefilled(self, booking: Booked, now: float) -> None:
        # Work that ended far too soon was never there, as when its prompt was cached after all.
        plausible = _MOST_SURPRISE * max(0.0, now - booking.at) / math.exp(self.log_slowness)
        self._prefilled += 0.0 if booking.guessed else min(booking.work, plausible)

    def released(self, booking: Booked, now: float, output_tokens: int | None) -> bool:
        """`output_tokens` is given only for a complete answer. True if it taught anything."""
        self._change_active(-booking.prompt_tokens, now)
        token_secs, prefilled = self._marks.pop(booking.attempt)
        took = now - booking.at
        if not output_tokens or took <= 0 or booking.guessed:
            return False
        active = max(0.0, self._token_secs - token_secs) / took
        step = STEP_SECS + active * STEP_SECS_PER_TOKEN * _CONTEXT_SHARE
        expected = self._prefilled - prefilled + output_tokens * step
        usual = expected * math.exp(self.log_slowness)
        most = _MOST_SURPRISE if self.evidence > 2 else _MOST_SURPRISE_AT_FIRST
        least = usual / (_MOST_SURPRISE if self._expected else _MOST_SURPRISE_AT_FIRST)
        took = min(max(took, least), usual * most)  # one surprise is no trend
        weight = min(1.0, (_MOST_WEIGHT * self._expected + _TELLING_SECS) / expected)
        self._took = self._took * _MEMORY + weight * took
        self._expected = self._expected * _MEMORY + weight * expected
        self.evidence = self.evidence * _MEMORY + min(1.0, expected / _TELLING_SECS)
        return True

    def _change_active(self, tokens: int, now: float) -> None:
        if now > self._at:
            self._token_secs += self._active * (now - self._at)
            self._at = now
        self._active += tokens
