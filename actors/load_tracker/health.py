"""Whether a worker may be used, going by its probes."""

from actors.probe import Asleep, NotReady, ProbeFailed
from messages.config import Config
from messages.load import Health


class Probes:
    def __init__(self) -> None:
        self.health: Health = "pending"
        self.failures = 0  # in a row
        self.abandons_requests = False  # the requests that wait there will get no answer
        self._unanswered = 0  # in a row
        self._successes = 0

    def succeeded(self, config: Config) -> None:
        self.failures, self._unanswered, self.abandons_requests = 0, 0, False
        self._successes += 1
        if self.health != "unhealthy" or self._successes >= config.health_success_threshold:
            self.health = "ready"

    def failed(self, failure: ProbeFailed, config: Config, excused: bool = False) -> None:
        """An `excused` failure counts, but does not itself eject the worker."""
        self._successes = 0
        self.failures += 1
        self._unanswered = 0 if isinstance(failure, NotReady) else self._unanswered + 1
        if isinstance(failure, Asleep):
            self.health, self.abandons_requests = "asleep", True
        elif self.health != "pending" and not excused:
            if self.failures >= config.health_failure_threshold:
                self.health = "unhealthy"
            self.abandons_requests |= self._unanswered >= config.health_failure_threshold
