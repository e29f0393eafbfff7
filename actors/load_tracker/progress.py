"""Whether an engine still computes. Its health check may pass while its core is frozen.

Clients that give up raise the question, but never answer it: the router asks the engine itself.
"""

import math

from actors.findings import Cause
from actors.probe import Pulse
from messages.findings import Finding
from messages.load import Activity, RankLoad

_STALLED_SECS = 15.0
_BLIND_SECS = 120.0  # for an engine that might be at work without showing it


class EngineProgress:
    def __init__(self) -> None:
        self.model: str | None = None  # the latest that was asked of it
        self._busy_since: float | None = None  # the oldest open booking
        self._given_up_since: float | None = None  # the oldest that was left without an answer
        self._moved_at = self._found_still_at = -math.inf
        self._gauges: list[tuple[int, float, float]] = []

    @property
    def frozen(self) -> bool:
        return self._found_still_at > self._moved_at + _STALLED_SECS

    @property
    def is_awaited(self) -> bool:
        return self._busy_since is not None or self._given_up_since is not None

    def observed(self, activity: Activity) -> None:
        self._busy_since = activity.busy_since
        for prefill in activity.prefills:
            self.moved(prefill.at)
        for ended in activity.ended:
            booked = ended.booked
            if booked.prompt_tokens <= 1:
                continue  # a route such as /tokenize, which needs no core
            self.model = booked.model
            if ended.outcome == "ok" and ended.usage:
                self.moved(ended.at)
            elif ended.outcome == "cancelled" and booked.at > self._moved_at:
                self._given_up_since = min(self._given_up_since or math.inf, booked.at)

    def reported(self, report: tuple[RankLoad, ...], now: float) -> None:
        """Its queue is no sign, since a front end may count that."""
        if gauges := [(rank.running, rank.kv_usage, rank.tokens_per_second) for rank in report]:
            if self._gauges and gauges != self._gauges:
                self.moved(now)
            self._gauges = gauges

    def moved(self, at: float) -> None:
        self._moved_at = max(self._moved_at, at)
        if self._given_up_since is not None and self._given_up_since <= at:
            self._given_up_since = None

    def felt(self, pulse: Pulse, now: float) -> None:
        if pulse == "alive":
            self.moved(now)
        elif self.still_secs(now) > (_STALLED_SECS if pulse == "stopped" else _BLIND_SECS):
            self._found_still_at = now

    def still_secs(self, now: float) -> float:
        """How long it has had work, and shown no progress."""
        since = (at for at in (self._busy_since, self._given_up_since) if at is not None)
        return now - max(min(since, default=now), self._moved_at)

    def stalled(self, now: float) -> bool:
        return self.frozen or self.still_secs(now) > _STALLED_SECS

    def finding(self) -> Finding | None:
        detail = "It passes health checks, but answers nothing and shows no progress."
        return Cause.frozen(detail) if self.frozen else None
