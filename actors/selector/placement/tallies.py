"""Counts how attempts fare, by canary side and by worker, where the configuration asks for it.

Attempts and not requests, since a retry elsewhere would hide a worker's failure.
"""

from bisect import bisect_left
from collections.abc import Iterator
from heapq import nsmallest

import numpy as np

from actors.selector.loads.bookings import ActiveAttempt
from actors.selector.loads.table import Table
from actors.selector.placement.canaries import members
from messages.config import Config
from messages.routing import UNSENT, Finished
from messages.tallies import (
    FINE_BOUNDS,
    LEAST_TELLING_WAIT_SECS,
    MOST_WORKERS_TALLIED,
    REST,
    Latencies,
    Side,
    Tally,
)


class Tallies:
    def __init__(self, table: Table, config: Config) -> None:
        self._table = table
        self._by_side: dict[tuple[str, str], Tally] = {}  # by model and side
        self._by_worker: dict[int, Tally] = {}
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.shares = {name: each.shares for name, each in config.models.items() if each.shares}
        sides = ((name, side) for name, shares in self.shares.items() for side in (REST, *shares))
        self._by_side = {key: self._by_side.get(key) or Tally() for key in sides}
        self._most_workers = MOST_WORKERS_TALLIED if config.metrics_by_worker else 0
        self.is_on = bool(self.shares or self._most_workers)
        self.follow_fleet()

    def follow_fleet(self) -> None:
        """The oldest workers are tallied, so that none loses its series to a newcomer."""
        oldest = (
            nsmallest(self._most_workers, self._table.fleet.workers) if self._most_workers else ()
        )
        self._by_worker = {each: self._by_worker.get(each) or Tally() for each in oldest}

    def first_token(self, booking: ActiveAttempt | None, at: float) -> None:
        if booking and booking.awaits_token:
            for tally in self._of(booking):
                _observe(tally.first_token, at - booking.waited_from)

    def ended(self, booking: ActiveAttempt | None, finished: Finished) -> None:
        """Before the bookings hear of it."""
        if not booking or finished.reply == UNSENT:
            return
        secs = finished.at - booking.waited_from
        for tally in self._of(booking):
            tally.attempts[finished.outcome] += 1
            if finished.outcome == "ok":
                _observe(tally.duration, finished.at - booking.booked.at)
            elif booking.awaits_token and secs >= LEAST_TELLING_WAIT_SECS:
                _observe(tally.first_token, secs)

    def workers(self) -> dict[int, Tally]:
        return {worker_id: _copied(tally) for worker_id, tally in self._by_worker.items()}

    def sides(self, now: float) -> list[Side]:
        found = []
        for (name, side), tally in self._by_side.items():
            shares, targets = self.shares[name], []
            if model := self._table.models.get(name):
                targets = [model.targets[at] for at in np.flatnonzero(members(model, shares, side))]
            found.append(
                Side(
                    model=name,
                    name=side,
                    share=shares.get(side, max(0.0, round(1 - sum(shares.values()), 9))),
                    available_workers=len({each.worker.id for each in targets if each.usable}),
                    tally=_copied(tally),
                    unanswered_secs=[
                        now - booked.at
                        for target in targets
                        for booked in target.prefilling.values()
                        if booked.streamed and now - booked.at >= LEAST_TELLING_WAIT_SECS
                    ],
                )
            )
        return found

    def _of(self, booking: ActiveAttempt) -> Iterator[Tally]:
        if (booked := booking.booked).remote:
            return
        if tally := self._by_worker.get(booked.worker_id):
            yield tally
        shares, model = self.shares.get(booked.model), self._table.models.get(booked.model)
        if shares and model and (position := model.positions.get(booking.target)) is not None:
            side = next((label for label in shares if model.labelled(label)[position]), REST)
            yield self._by_side[booked.model, side]


def _observe(latencies: Latencies, secs: float) -> None:
    latencies.counts[bisect_left(FINE_BOUNDS, secs)] += 1
    latencies.total_secs += secs


def _copied(tally: Tally) -> Tally:
    latencies = (
        Latencies(x.counts.copy(), x.total_secs) for x in (tally.first_token, tally.duration)
    )
    return Tally(tally.attempts.copy(), *latencies)
