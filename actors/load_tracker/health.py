"""Whether a worker may be used: what its probes say, and what its requests say."""

import math

from messages.config import Config
from messages.load import BreakerState, Health

_LONGEST_EJECTION = 12  # times the first


class Probes:
    def __init__(self) -> None:
        self.health: Health = "pending"
        self.failures = 0  # in a row
        self._successes = 0

    def succeeded(self, config: Config) -> None:
        self.failures = 0
        self._successes += 1
        if self.health == "pending" or self._successes >= config.health_success_threshold:
            self.health = "ready"

    def failed(self, config: Config) -> None:
        self._successes = 0
        self.failures += 1
        if self.health == "ready" and self.failures >= config.health_failure_threshold:
            self.health = "unhealthy"


class Breaker:
    def __init__(self) -> None:
        self.state: BreakerState = "closed"
        self.reopens_at = math.inf
        self._failures = 0
        self._successes = 0
        self._ejections = 0

    def succeeded(self, config: Config) -> None:
        self._failures = 0
        if self.state == "half_open":
            self._successes += 1
            if self._successes >= config.cb_success_threshold:
                self.state, self._ejections = "closed", 0

    def failed(self, config: Config, now: float) -> None:
        if self.state == "open":
            return
        self._failures += 1
        if self.state == "half_open" or self._failures >= config.cb_failure_threshold:
            self.open(config, now)

    def open(self, config: Config, now: float) -> None:
        self.state, self._failures, self._successes = "open", 0, 0
        self._ejections = min(self._ejections + 1, _LONGEST_EJECTION)
        self.reopens_at = now + config.cb_timeout_duration_secs * self._ejections

    def let_through(self) -> None:
        if self.state == "open":
            self.state, self.reopens_at = "half_open", math.inf
