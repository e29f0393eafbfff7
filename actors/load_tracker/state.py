"""All that is known of one worker's load and condition. No I/O."""

import math
from typing import assert_never

from actors.load_tracker.breaker import Breaker
from actors.load_tracker.diagnosis import Diagnosis
from actors.load_tracker.health import Probes
from actors.load_tracker.speed import SpeedLearner
from actors.probe import NotAsked, ProbeFailed
from messages.config import Config
from messages.fleet import Worker
from messages.load import Booked, FeedStatus, Ledger, Load, RankLoad
from messages.routing import Blamed, Finished, FirstToken, Usage

_NO_USAGE = Usage()
_USUAL_BLOCK_SIZE = 64
_STALLED_SECS = 15.0


class WorkerState:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.bookings: dict[int, Booked] = {}
        self.probes = Probes()
        self.breaker = Breaker()
        self.diagnosis = Diagnosis()
        self.report: tuple[RankLoad, ...] = ()
        self.reported_at: float | None = None
        self.last_error: str | None = None
        self.suspect = False  # a request failed since the last probe
        self.changed = False  # `load` may differ from the last one published
        self._speed = SpeedLearner()
        self._prefilling: dict[int, Booked] = {}  # streamed, oldest first
        self._answered_at = -math.inf

    def apply(
        self, message: Booked | FirstToken | Finished | Blamed | FeedStatus | Ledger, config: Config
    ) -> None:
        match message:
            case Booked():
                self.bookings[message.attempt] = message
                self._speed.booked(message)
                if message.streamed:
                    self._prefilling[message.attempt] = message
            case Finished():
                self._finished(message, config)
            case FirstToken():
                self._first_token(message, config)
            case Blamed():
                self._failed(config, message.at, True, 1.0 if message.proven else 0.5)
            case FeedStatus():
                self.diagnosis.feed_reported(message)
                self.changed = True
            case Ledger():
                self._adopt(message)
            case _:
                assert_never(message)

    def probed(self, failure: ProbeFailed | None, took: float, config: Config, now: float) -> None:
        was = self.probes.health
        self.suspect, self.changed = False, True
        if failure is None:
            self.probes.succeeded(config)
            if was != self.probes.health:
                self.breaker.let_through()
            if self.probes.health == "ready" and self.breaker.state == "closed":
                self.last_error = None
        elif not isinstance(failure, NotAsked):
            busy = took >= 0.9 * config.health_check_timeout_secs and self._working(config, now)
            self.probes.failed(failure, config, excused=busy)
            if not busy:
                self.last_error = str(failure)[:300]

    def stalled(self, now: float) -> bool:
        """Requests have long been open, and none has begun or ended its answer."""
        oldest = next(iter(self.bookings.values()), None)
        return oldest is not None and now - max(oldest.at, self._answered_at) > _STALLED_SECS

    def resume(self, last: Load, config: Config, now: float) -> None:
        """Carry on from what was published before a crash."""
        self.last_error = self.last_error or last.last_error
        if last.breaker == "open":
            self.breaker.open(config, now, last.responsive)

    def expire(self, booked_before: float) -> None:
        """Drop bookings older than any request can be, whose release was lost in a crash."""
        for attempt in [a for a, b in self.bookings.items() if b.at < booked_before]:
            del self.bookings[attempt]
            self._prefilling.pop(attempt, None)

    def ledger(self, published: Load | None) -> Ledger:
        bookings = tuple(self.bookings.values())
        return Ledger(self.worker.id, bookings, frozenset(self._prefilling), published)

    def load(self, now: float) -> Load:
        diagnosis = self.diagnosis
        feed = diagnosis.feed if self.worker.subscriber else None
        degraded = diagnosis.verdict(self.worker, now)
        return Load(
            worker_id=self.worker.id,
            health=self.probes.health,
            breaker=self.breaker.state,
            responsive=self.breaker.responsive,
            last_error=self.last_error,
            speed=self._speed.speed,
            report=self.report,
            reported_at=self.reported_at,
            feed=feed,
            feed_trusted=feed is not None and feed.state == "live" and degraded is None,
            doubted_shapes=diagnosis.doubted_shapes,
            degraded=degraded,
            predicted_cached_tokens=diagnosis.predicted_tokens,
            reported_cached_tokens=diagnosis.reported_tokens,
            prediction_accuracy=diagnosis.predictions.pass_rate,
        )

    def _working(self, config: Config, now: float) -> bool:
        """A busy engine may be slow to answer a probe while its tokens still flow."""
        patience = 2 * config.health_check_timeout_secs
        if now - self._answered_at < patience:
            return True
        oldest = next((b for b in self._prefilling.values() if not b.remote), None)
        own = (b for b in self.bookings.values() if not b.remote)
        streaming = any(b.streamed and b.attempt not in self._prefilling for b in own)
        return streaming and (oldest is None or now - oldest.at < patience)

    def _first_token(self, message: FirstToken, config: Config) -> None:
        if booking := self._prefilling.pop(message.attempt, None):
            if not booking.remote:  # another replica may reach a worker that this one cannot
                self._answered_at = message.at
                if self.breaker.state == "half_open":  # a trial may stream for minutes
                    self.breaker.succeeded(config)
            oldest = next((b for b in self._prefilling.values() if b.rank == booking.rank), booking)
            self._speed.first_token(booking, message.at, overtook=oldest.at < booking.at)
            self.changed = True

    def _finished(self, message: Finished, config: Config) -> None:
        booking = self.bookings.pop(message.attempt, None)
        self._prefilling.pop(message.attempt, None)
        if booking is None:
            return
        if message.outcome == "ok":
            self._answered_at = message.at
            usage = message.usage or _NO_USAGE
            self.changed |= self.breaker.state != "closed" or usage.cached_tokens is not None
            self.changed |= self.worker.subscriber is not None
            self.breaker.succeeded(config)
            block_size = self.worker.facts.block_size or _USUAL_BLOCK_SIZE
            self.diagnosis.replied(booking, usage, block_size, message.at)
        elif message.outcome == "failed":
            self._failed(config, message.at, responsive=False)

    def _failed(self, config: Config, at: float, responsive: bool, weight: float = 1.0) -> None:
        self.breaker.failed(config, at, responsive, weight)
        if self.breaker.state == "open":
            self.last_error = self.last_error or "Requests to it keep failing."
        self.suspect = self.changed = True

    def _adopt(self, ledger: Ledger) -> None:
        self.bookings = {booking.attempt: booking for booking in ledger.bookings}
        self._prefilling = {
            attempt: booking
            for attempt, booking in self.bookings.items()
            if booking.streamed and attempt in ledger.prefilling
        }
        if last := ledger.load:
            if self.probes.health == "pending":
                self.probes.health = last.health
            if last.feed and self.diagnosis.feed is None:
                self.diagnosis.feed_reported(last.feed)
            self.changed = True
