"""Whether a worker may be used, going by its requests."""

import math

from messages.config import Config
from messages.load import BreakerState

_LONGEST_EJECTION = 12  # times the first


class Breaker:
    def __init__(self) -> None:
        self.state: BreakerState = "closed"
        self.reopens_at = math.inf
        self.responsive = True  # the failure that opened it was an error response, not silence
        self._failures = 0.0
        self._passed: set[int] = set()  # trials
        self._ejections = 0

    def succeeded(self, config: Config, attempt: int) -> None:
        self._failures = 0
        if self.state == "half_open":
            self._passed.add(attempt)
            if len(self._passed) >= config.cb_success_threshold:
                self.state, self._ejections = "closed", 0

    def failed(self, config: Config, now: float, responsive: bool, weight: float = 1.0) -> None:
        if self.state == "open":
            self.responsive &= responsive
            return
        self._failures += weight
        if self._failures >= (1 if self.state == "half_open" else config.cb_failure_threshold):
            self.open(config, now, responsive)

    def open(self, config: Config, now: float, responsive: bool) -> None:
        self.state, self._failures, self._passed = "open", 0, set()
        self.responsive = responsive
        self._ejections = min(self._ejections + 1, _LONGEST_EJECTION)
        self.reopens_at = now + config.cb_timeout_duration_secs * self._ejections

    def let_through(self) -> None:
        if self.state == "open":
            self.state, self.reopens_at = "half_open", math.inf
