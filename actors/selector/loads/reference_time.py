"""How long the reference engine would take, so that a worker's own times can be compared."""

import math
from typing import TypeVar

from msgspec import Struct

from messages.routing import BookedWork, Column

T = TypeVar("T", float, Column)

STEP_SECS = 8e-3  # to decode one token on the reference engine,
STEP_SECS_PER_TOKEN = 50e-9  # and more for each token of context that is active there

# Engines differ most in what context costs them. Guess low: then a busy one looks slow, which
# corrects itself, and never fast, which would draw still more to it.
_CONTEXT_SHARE = 0.5
_MOST_SURPRISE = 4.0
_TOKEN_SECS, _ATTENTION_SECS = 32e-6, 0.525e-9
_TOKENS_PER_STEP = 8192


class CostShape(Struct, frozen=True, gc=False):
    """An engine's costs over the reference engine's, once its slowness is taken out."""

    tokens: float = 1.0  # new ones
    attention: float = 1.0  # to the context
    decoding: float = 1.0  # of other requests, beside a prefill


REFERENCE = CostShape()


def prefill_secs(prompt_tokens: int, cached: T, shape: CostShape = REFERENCE) -> T:
    """Time to prefill at a slowness of 1: linear, plus attention over the context."""
    attention = _ATTENTION_SECS * shape.attention
    per_token = _TOKEN_SECS * shape.tokens + attention * prompt_tokens
    return (prompt_tokens - cached) * (per_token + attention * cached)


def prefill_parts(booked: BookedWork, others: float) -> tuple[float, float, float]:
    """The reference engine's seconds for each part of a `CostShape`, beside `others` tokens."""
    new = booked.uncached_tokens
    attention = new * (2 * booked.prompt_tokens - new) * _ATTENTION_SECS
    return new * _TOKEN_SECS, attention, _steps(booked) * others * STEP_SECS_PER_TOKEN


def steps_secs(booked: BookedWork, active_tokens: float) -> float:
    """Each step of its prefill also decodes."""
    return _steps(booked) * (STEP_SECS + active_tokens * STEP_SECS_PER_TOKEN)


def _steps(booked: BookedWork) -> float:
    """A prefill waits for the step under way, and then takes its own."""
    return 0.5 + math.ceil(booked.uncached_tokens / _TOKENS_PER_STEP)


def share_of_step(booked: BookedWork, running: float, active_tokens: float) -> tuple[float, float]:
    """How long a decoding step takes with that load, and the booking's share of it."""
    step = STEP_SECS + active_tokens * STEP_SECS_PER_TOKEN
    own = STEP_SECS * booked.sequences / running
    return step, (own + booked.prompt_tokens * booked.copies * STEP_SECS_PER_TOKEN) / step


class ReferenceClock:
    """Follows a target's bookings, to time each answer on the reference engine under that load."""

    __slots__ = ("_active", "_at", "_marks", "_prefilled", "_token_secs")

    def __init__(self) -> None:
        self._active, self._at = 0, 0.0
        self._token_secs = self._prefilled = 0.0  # running totals
        self._marks: dict[int, tuple[float, float]] = {}  # those totals at each open booking

    def booked(self, booking: BookedWork) -> None:
        self._change_active(booking.prompt_tokens, booking.at)
        self._marks[booking.attempt] = self._token_secs, self._prefilled

    def prefilled(self, booking: BookedWork, now: float, slowness: float) -> None:
        # Work that ended far too soon was never there, as when its prompt was cached after all.
        plausible = _MOST_SURPRISE * max(0.0, now - booking.at) / slowness
        self._prefilled += 0.0 if booking.guessed else min(booking.work, plausible)

    def released(self, booking: BookedWork, now: float, output_tokens: int | None) -> float | None:
        """The reference engine's seconds, for a complete answer whose `output_tokens` are known."""
        self._change_active(-booking.prompt_tokens, now)
        token_secs, prefilled = self._marks.pop(booking.attempt)
        took = now - booking.at
        if not output_tokens or took <= 0 or booking.guessed or booking.hinted_tokens:
            return None
        active = max(0.0, self._token_secs - token_secs) / took
        step = STEP_SECS + active * STEP_SECS_PER_TOKEN * _CONTEXT_SHARE
        return self._prefilled - prefilled + output_tokens * step

    def _change_active(self, tokens: int, now: float) -> None:
        if now > self._at:
            self._token_secs += self._active * (now - self._at)
            self._at = now
        self._active += tokens
