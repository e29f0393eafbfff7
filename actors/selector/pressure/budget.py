"""Bounds the share of a fleet's time that goes to forcing cold prompts into full caches.

A deadline cannot do that: with enough prompts waiting, a fleet would do nothing else.
"""

import math

LONGEST_WAIT_SECS = 1200.0
OVERDUE_SECS = 900.0

_CLIENTS_PATIENCE_SECS = 270.0  # coding agents give up, and ask again, after 300
_SHARE, _SHARE_IF_OVERDUE = 0.075, 0.15
_SHARE_IF_IDLE = 0.5  # an idle target has time to compute again what it evicts
_SAVED_SECS, _OVERDRAFT_SECS = 1.0, 15.0  # at most, for each target
_MOST_OWED_SECS = 60.0  # beyond the overdraft


class ForcingBudget:
    """Seconds of prefill, earned as time passes. All replicas spend from each one's budget."""

    def __init__(self) -> None:
        self._secs = math.inf
        self._targets, self._rate, self._at = 1, _SHARE, 0.0

    def follow(self, targets: int, idle: int, any_overdue: bool, now: float) -> None:
        share = _SHARE_IF_OVERDUE if any_overdue else _SHARE
        self._targets, self._rate = targets, (targets - idle) * share + idle * _SHARE_IF_IDLE
        self._earn(now)

    def allows(self, waited_secs: float, is_last_chance: bool) -> bool:
        """A prompt may overdraw it rather than be given up, and further rather than be refused."""
        overdrafts = 2 if is_last_chance else int(waited_secs >= _CLIENTS_PATIENCE_SECS)
        return self._secs > -overdrafts * _OVERDRAFT_SECS * self._targets

    def spend(self, secs: float, now: float) -> None:
        self._earn(now)
        self._secs = max(self._secs - secs, -_MOST_OWED_SECS - 2 * _OVERDRAFT_SECS * self._targets)

    def _earn(self, now: float) -> None:
        earned, self._at = self._rate * max(0.0, now - self._at), now
        self._secs = min(self._secs + earned, _SAVED_SECS * self._targets)
