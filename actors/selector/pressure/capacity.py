"""Learns how many tokens a target really keeps, over all the tiers of its cache.

The evidence is whether a context, at a known depth in the order of eviction, was still there.
Depths count the engine's tokens, from the most recently used.
"""

import math

from messages.fleet import Worker

_NOISE = 1.1  # a depth is only known to within this factor
_RISE, _FALL = 1.25, 0.8  # in one step, at most
_TIERED = 1.25
_BELOW_MISSES = 0.97
_MISSES_TO_FALL = 3  # a miss may have another cause, such as a changed template
_LEAST_SHARE, _LEAST_TOKENS = 0.25, 16_384  # of the nominal capacity; and without one
_HIT_MEMORY_SECS, _TRIAL_MEMORY_SECS = 60.0, 600.0


class Capacity:
    def __init__(self) -> None:
        self.learned: float | None = None  # None while the nominal figure stands
        self.nominal = math.inf  # what the engine said while that was learned
        self.feed_shows_tiers = False
        self._is_rising = False  # it keeps more than was thought, and has yet to lose anything
        self._misses: list[float] = []  # that no deeper hit has explained away
        self._hit = (0.0, -math.inf)  # the deepest of late, and when
        self._tried = (math.inf, -math.inf)  # the shallowest beyond the capacity, and when

    def tokens(self, worker: Worker) -> float:
        """Infinite if nothing is known."""
        nominal = worker.facts.kv_capacity_tokens or math.inf
        if (host := worker.spec.kv_host_capacity_tokens) is not None:
            # A host tier has a copy of what is on the device, so the two do not add up.
            return max(host, worker.facts.kv_capacity_tokens or 0) or math.inf
        if nominal != self.nominal:
            self.nominal, self.learned = nominal, None
        return self.learned or nominal

    def is_tiered(self, worker: Worker) -> bool:
        """Whether it keeps clearly more than its device holds."""
        return self.tokens(worker) > _TIERED * (worker.facts.kv_capacity_tokens or math.inf)

    def is_worth_trying(self, depth: float, worker: Worker, now: float) -> bool:
        """Whether to count on a context this far beyond the capacity, to see if it is there."""
        if worker.spec.kv_host_capacity_tokens is not None:
            return False
        return self.tokens(worker) * _NOISE < depth < self._shallowest_tried(now) / _NOISE

    def tried(self, depth: float, now: float) -> None:
        """It counts as lost, unless a hit is reported."""
        if depth < self._shallowest_tried(now):
            self._tried = depth, now

    def hit(self, depth: float, now: float) -> None:
        self._misses = [miss for miss in self._misses if miss * _NOISE > depth]
        if depth > self._deepest_hit(now):
            self._hit = depth, now
        if depth > self._tried[0]:
            self._tried = math.inf, now
        believed = self.learned or self.nominal
        self._is_rising |= depth > believed * _NOISE
        # A cache that is spared is never filled further than is believed, so believe more.
        if self._is_rising:
            self.learned = max(believed, depth * _RISE)
        elif self.learned:
            self.learned = max(believed, depth)

    def missed(self, depth: float, now: float) -> None:
        least = self.nominal * _LEAST_SHARE if self.nominal < math.inf else _LEAST_TOKENS
        proven = self._deepest_hit(now) / _NOISE
        if depth < least:  # not evicted, so whatever lost it may have lost the others too
            self._misses.clear()
        if depth < max(least, proven / _NOISE):
            return
        believed = self.learned or self.nominal
        if self._is_rising:  # that was only a hope, which one miss is enough to end
            self._is_rising = False
            self.learned = min(believed, max(depth, believed * _FALL))
        elif depth < (self.learned or self.nominal / _NOISE):
            self._misses.append(depth)
        if len(self._misses) >= _MISSES_TO_FALL:
            step = believed * _FALL if believed < math.inf else 0.0
            self.learned = max(min(self._misses) * _BELOW_MISSES, step, proven)
            self._misses.clear()

    def _deepest_hit(self, now: float) -> float:
        depth, at = self._hit
        return depth if now < at + _HIT_MEMORY_SECS else 0.0

    def _shallowest_tried(self, now: float) -> float:
        depth, at = self._tried
        return depth if now < at + _TRIAL_MEMORY_SECS else math.inf
