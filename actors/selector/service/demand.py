"""How many workers one pool needs for its compute: those of one model and one role."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from actors.selector.loads.reference_time import STEP_SECS, STEP_SECS_PER_TOKEN
from actors.selector.loads.table import Table
from actors.selector.loads.targets import Col, TargetState

_MEAN_SECS = 60.0  # no worker is called spare before that has passed, as after a restart
_SHORTEST_SAMPLE_SECS = 0.5
_SERVING_SECS = 5.0
_QUEUEING = ((2.0, 0.25), (1.0, 0.1))  # seconds, and share of requests: to raise, and to clear
_IDLE, _UNEVEN = 0.25, 0.25  # of the mean number of requests; of the targets
_SHEDDING, _FEWEST_SHED = 0.05, 4  # of the requests that are served; requests
_CATCH_UP_SECS = 120.0  # in which further workers should end a backlog
_USE_WHEN_ADDING, _USE_WHEN_REMOVING = 0.8, 0.6  # the gap keeps an autoscaler from swinging


class _Sample(NamedTuple):
    waiting: float  # requests
    open: float
    served: float  # requests a second
    shed: float  # likewise
    busy: float  # targets, by the share of their time
    idle_share: float  # of the targets, beside others that have far more to do


class Demand:
    def __init__(self, now: float) -> None:
        self._since = self._at = now
        self._totals: dict[TargetState, tuple[int, float]] = {}
        self._means = _Sample(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
        self._samples = deque[tuple[float, ...]]()  # start, length, targets, then a `_Sample`
        self._fewest_targets = 0  # among the samples
        self.turned_away = 0  # requests, since the last sample
        self._most_running = 1.0  # that one target has been seen to run at once
        self.queueing_secs: float | None = None  # the mean wait, if it is long

    def sample(self, table: Table, targets: Sequence[TargetState], queued: int, now: float) -> None:
        """`queued` requests wait for these targets in the router."""
        if (secs := now - self._at) < _SHORTEST_SAMPLE_SECS:
            return
        waiting = running = served = busy = 0.0
        is_moving, before, self._totals = False, self._totals, {}
        for target in targets:
            totals = self._totals[target] = target.served, target.served_work
            earlier = before.get(target, totals)
            served += (totals[0] - earlier[0]) / secs
            busy += _busy_share(table, target, (totals[1] - earlier[1]) / secs)
            running += (requests := table.cells[Col.REQUESTS][target.row])
            # More workers would not help the requests of one that has stopped.
            if requests and (target.is_queueing or now < target.served_at + _SERVING_SECS):
                is_moving = True
                waiting += (behind := min(target.waiting(), requests))
                at_once = report.running if (report := target.report) else requests
                self._most_running = max(self._most_running, min(at_once, requests - behind))
        queued *= is_moving
        few = _IDLE * (running // len(targets))
        idle = sum(table.cells[Col.REQUESTS][each.row] < few for each in targets) / len(targets)
        shed, self.turned_away = is_moving * self.turned_away / secs, 0
        sample = _Sample(waiting + queued, running + queued, served, shed, busy, idle)
        self._samples.append((self._at, secs, len(targets), *sample))
        while len(self._samples) > 1 and self._samples[1][0] <= now - _MEAN_SECS:
            self._samples.popleft()
        samples = np.array(self._samples)
        self._means = _Sample(*np.average(samples[:, 3:], axis=0, weights=samples[:, 1]).tolist())
        self._fewest_targets = int(samples[:, 2].min())
        self._at = now
        self._judge_queueing(now)

    @property
    def is_uneven(self) -> bool:
        has_grown = self._fewest_targets < len(self._totals)  # new workers start idle
        return self._means.idle_share >= _UNEVEN and not has_grown

    def workers_needed(self, targets: Sequence[TargetState], is_late: bool, now: float) -> float:
        """Negative if some can go. `is_late`: its clients' first tokens are."""
        workers = len({target.worker.id for target in targets})
        waiting, running, served, shed, busy, _ = self._means
        is_shedding = shed >= max(_SHEDDING * served, _FEWEST_SHED / _MEAN_SECS)
        if self.queueing_secs or is_shedding or (is_late and waiting >= len(targets) / 2):
            if self.is_uneven:  # further workers would be idle too
                return 0.0
            excess = min(1.0, (shed + waiting / _CATCH_UP_SECS) / (served + 1e-9))
            measured_on = min(1.0, self._fewest_targets / len(targets))
            return workers * max(0.0, measured_on * (1 + excess) / _USE_WHEN_ADDING - 1)
        if is_late or now < self._since + _MEAN_SECS:
            return 0.0
        # An engine's limit on requests is not known, so count only on what one has shown.
        needed = max(busy / _USE_WHEN_REMOVING, running / self._most_running) / len(targets)
        return min(0.0, max(1.0, needed * workers) - workers)

    def _judge_queueing(self, now: float) -> None:
        waiting, running, served, *_ = self._means
        secs = min(waiting / (served or 1e-9), now - self._since)  # Little's law
        least_secs, least_share = _QUEUEING[self.queueing_secs is not None]
        is_long = secs >= least_secs and waiting >= max(least_share * running, least_secs / 2)
        self.queueing_secs = secs if is_long and served else None


def _busy_share(table: Table, target: TargetState, work_a_second: float) -> float:
    """Of its time, without the fixed cost of each step: more requests do not add to that."""
    speed = target.load.speed
    prefilling = work_a_second * table.slowness(target)
    context = table.cells[Col.ACTIVE_TOKENS][target.row] * STEP_SECS_PER_TOKEN * speed.decoding
    return prefilling + max(0.0, 1 - prefilling) * context / (STEP_SECS + context)
