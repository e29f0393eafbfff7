"""Tells which long prompts are cold, and remembers how long each of those has waited."""

import math
from typing import NamedTuple

from cachetools import FIFOCache

from actors.blockkeys import landmarks
from actors.selector.pressure.budget import LONGEST_WAIT_SECS
from actors.selector.pressure.long_prompts import LONG_PROMPT_TOKENS, LongPrompt

# The share of a prompt that must be new for it to be cold. One that lost a part to eviction would
# otherwise pass that loss on to the next context, and so on round the cache.
_COLD, _COLD_IF_EVICTED = 0.5, 0.1
_SETTLING_SECS = 120.0  # what a conversation adds still counts as new for about this long
_PLACE_KEPT_SECS = LONGEST_WAIT_SECS + 300  # from the start of a hold
_GROWTHS_KEPT, _PLACES_KEPT = 65536, 16384


class _Growth(NamedTuple):
    """A prompt that was sent: how much of it had settled, and how much was new."""

    settled: float
    new: float
    at: float


class Newcomers:
    def __init__(self) -> None:
        self._growths = FIFOCache[int, _Growth](_GROWTHS_KEPT)  # by a key in the settled part
        self.places = FIFOCache[int, tuple[float, float]](_PLACES_KEPT)  # since, and until

    def cold_tokens(self, long: LongPrompt, cached: float, now: float) -> float:
        """How much of it is new, if that makes it cold; else 0."""
        new = long.tokens - self._settled(long, cached, now)
        if new > max(LONG_PROMPT_TOKENS, _COLD * long.tokens):
            return new
        was_evicted = long.is_lost or (long.previous and long.previous.was_evicted)
        lost = long.tokens - cached if was_evicted else 0.0
        return lost if lost > max(LONG_PROMPT_TOKENS, _COLD_IF_EVICTED * long.tokens) else 0.0

    def sent(self, long: LongPrompt, cached: float, now: float) -> None:
        is_cold = self.cold_tokens(long, cached, now)  # so it has had its turn, all of it
        settled = long.tokens if is_cold else self._settled(long, cached, now)
        depths = landmarks(min(int(settled / long.block_tokens), long.key_depth))
        if depths:
            self._growths[long.rough[depths[-1] - 1]] = _Growth(settled, long.tokens - settled, now)

    def waiting_since(self, long: LongPrompt, now: float) -> float:
        """A client that gives up and sends the same prompt again keeps its place."""
        since, until = self.places.get(long.place, (now, now))
        return since if now < until else now

    def held(self, place: int, since: float, now: float) -> None:
        if place:
            self.places[place] = since, now + _PLACE_KEPT_SECS

    def served(self, long: LongPrompt) -> None:
        """Only now is its place used up: its client may give up while it is being prefilled."""
        self.places.pop(long.place, None)

    def _settled(self, long: LongPrompt, cached: float, now: float) -> float:
        """What is cached, less what came in just now: a prompt may not pass by growing in steps."""
        for depth in reversed(landmarks(len(long.rough))):
            if growth := self._growths.get(long.rough[depth - 1]):
                recent = growth.new * math.exp(min(0.0, growth.at - now) / _SETTLING_SECS)
                return min(cached, max(growth.settled, cached - recent))
        return cached
