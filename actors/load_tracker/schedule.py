"""When a worker is next probed and polled. In a large fleet, intervals stretch to save CPU."""

import math

from actors.load_tracker.state import WorkerState
from messages.config import Config

PROBES_PER_DISCOVERY = 6

_PROBES_A_SECOND = 60  # for the whole fleet
_FIRST_PROBES_A_SECOND = 500
_RECHECK_SECS = 0.25  # after a failure; it doubles up to the usual interval
_ROUND_SECS = 0.25  # a large fleet's probes go in groups, since waking costs as much as a probe
_IDLE_POLL_SECS = 30.0


class Schedule:
    def __init__(self, state: WorkerState) -> None:
        self.probed_at = self.polled_at = -math.inf
        self._state = state

    def first_pause(self, fleet_size: int) -> float:
        return self._state.worker.id % fleet_size / _FIRST_PROBES_A_SECOND

    def spread(self, fleet_size: int) -> None:
        """Move this worker's rounds of probes, so that the fleet's are spread evenly."""
        self.probed_at -= self._state.worker.id % fleet_size / _PROBES_A_SECOND

    def probe_due(self, config: Config, fleet_size: int) -> float:
        probes, least = self._state.probes, fleet_size / _PROBES_A_SECOND
        interval = config.health_check_interval_secs
        if self._state.suspect or probes.failures or probes.health != "ready":
            interval = min(interval, _RECHECK_SECS * 2 ** min(probes.failures // 3, 8))
            least /= 10
        elif least > interval and math.isfinite(self.probed_at):
            return round((self.probed_at + least) / _ROUND_SECS) * _ROUND_SECS
        return self.probed_at + max(interval, least)

    def poll_due(self, config: Config, fleet_size: int) -> float:
        state, round_secs = self._state, fleet_size / _PROBES_A_SECOND
        if state.probes.health != "ready":
            return math.inf
        if not (state.progress.is_awaited or any(r.running or r.waiting for r in state.report)):
            # Only traffic that bypasses this router could have changed its load.
            return self.polled_at + max(_IDLE_POLL_SECS, PROBES_PER_DISCOVERY * round_secs)
        least = 0.0 if _is_stretched(config, fleet_size) else round_secs
        return self.polled_at + max(config.load_monitor_interval, least)

    def next_due(self, config: Config, fleet_size: int, now: float) -> float:
        due = min(self.probe_due(config, fleet_size), self._state.breaker.reopens_at)
        if not _is_stretched(config, fleet_size):
            due = min(due, self.poll_due(config, fleet_size))
        silent_from = self._state.feed_checks.silent_from
        return min(due, silent_from) if silent_from is not None and silent_from > now else due


def _is_stretched(config: Config, fleet_size: int) -> bool:
    """Then polls go with probes, or the start of traffic would bring thousands at once."""
    return fleet_size / _PROBES_A_SECOND > config.health_check_interval_secs
