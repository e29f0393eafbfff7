"""Bounds the share of a fleet's time that goes to forcing cold prompts into full caches.

A deadline cannot do that: with enough prompts waiting, a fleet would do nothing else.
"""

import math

LONGEST_WAIT_SECS = 1200.0
OVERDUE_SECS = 900.0

_SHARE, _SHARE_IF_OVERDUE = 0.07, 0.2
_SHARE_IF_IDLE = 0.5  # an idle target has time to compute again what it evicts
_SAVED_SECS, _OWED_SECS = 1.0, 10.0  # at most, for each target


class ForcingBudget:
    """Seconds of prefill, earned as time passes. All replicas spend from each one's budget."""

    def __init__(self) -> None:
        self._secs = math.inf
        self._targets, self._rate, self._at = 1, _SHARE, 0.0

    def allows(self, targets: int, idle: int, waited_secs: float, now: float) -> bool:
        """Whether a prompt that has waited so long may be forced in now."""
        share = _SHARE_IF_OVERDUE if waited_secs > OVERDUE_SECS else _SHARE
        self._targets, self._rate = targets, (targets - idle) * share + idle * _SHARE_IF_IDLE
        self._earn(now)
        return self._secs > 0

    def spend(self, secs: float, now: float) -> None:
        self._earn(now)
        self._secs = max(self._secs - secs, -_OWED_SECS * max(self._targets, 8))

    def _earn(self, now: float) -> None:
        earned, self._at = self._rate * max(0.0, now - self._at), now
        self._secs = min(self._secs + earned, _SAVED_SECS * self._targets)
