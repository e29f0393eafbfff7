"""A request that the gateway has not finished with."""

import math
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import trio

from actors.attempt import Attempt
from actors.runtime.deadlines import Timer
from messages.limits import Leave
from messages.requests import FinishedRequest
from messages.routing import Booking, Queued, Usage
from router.apis import api_for
from router.gateway.plan.headers import request_id
from router.gateway.relay import keep_alive
from router.gateway.relay.keep_alive import KeepAlive
from router.gateway.relay.meter import Meter
from router.gateway.report.trace import Outline
from router.http.exchange import Exchange
from router.http.wire import RefusalError, WorkerError

if TYPE_CHECKING:
    from router.gateway.relay.relay import Relay
    from router.gateway.report.spans import Spans


class OpenRequest(Timer):
    """How to stop it, and what has become known of it."""

    streamed = stores = False
    refusal_status = attempts = 0
    queued_secs = 0.0
    predicted_cached_tokens: int | None = None
    meter: Meter | None = None
    outline: Outline | None = None  # if the traffic is being recorded
    spans: "Spans | None" = None  # if tracing is on
    keep_alive_in_queue = False
    keep_alive: KeepAlive | None = None  # set once the response has begun without a worker
    _waiting_since = _held_since = _keep_alive_at = math.inf

    def __init__(self, exchange: Exchange, timeout: float) -> None:
        self.exchange = exchange
        self.id = request_id(exchange.headers)
        self.began = trio.current_time()
        self.deadline = self._times_out_at = self.began + timeout
        self.interrupted = False
        self.counted = True  # in the metrics, which are of relayed requests
        self.route = "other"
        self.model = ""
        self.key_name: str | None = None
        self.ticket: Leave | None = None
        self.worker: str | None = None
        self.attempt: Attempt | None = None
        self.relay: Relay | None = None
        self.refusal: str | None = None  # the code of our own error
        self.cause: str | None = None  # its message, if the fault is not the client's

    def interrupt(self) -> None:
        self.interrupted = True
        self.exchange.interrupt()

    def note_refusal(self, refusal: RefusalError) -> None:
        ours = not isinstance(refusal, WorkerError)
        self.refusal = refusal.code if ours else "worker_error"
        self.cause = str(refusal) if ours and refusal.status >= 500 else None
        self.refusal_status = refusal.status
        refusal.headers["x-request-id"] = self.id
        self.use_envelope()

    async def refuse(self, refusal: RefusalError) -> None:
        """With a status if it is not too late for one, else with an error event."""
        self.note_refusal(refusal)
        if not self.keep_alive:
            await self.exchange.refuse(refusal)
            return
        refusal.__traceback__ = refusal.__context__ = None  # its frames hold the request
        await self.keep_alive.finish()
        await self.exchange.end(api_for(self.exchange.path).error_events(refusal, b"", b""))

    def use_envelope(self) -> None:
        self.exchange.error_body = api_for(self.exchange.path).error_body

    def note_send(self, booking: Booking, cached_tokens: int) -> None:
        self.attempts += 1
        self.worker = booking.worker.url
        self.predicted_cached_tokens = cached_tokens
        if self.meter:
            self.meter.sent_to(booking.worker)

    def note_wait(self, queued: Queued | None) -> None:
        """Learn that it waits in the selector's queue, or, with None, that it no longer does."""
        now = trio.current_time()
        if queued is None:
            self.queued_secs += max(now - self._waiting_since, 0)
            self._times_out_at += max(now - self._held_since, 0)
            self._waiting_since = self._held_since = self._keep_alive_at = math.inf
        else:
            self._waiting_since = min(self._waiting_since, now)
            if queued.for_cache:
                self._held_since = min(self._held_since, now)
            wanted = queued.for_cache or self.keep_alive_in_queue
            if wanted and self.streamed and not self.keep_alive:
                self._keep_alive_at = self._waiting_since + keep_alive.AFTER_SECS
        self._set_deadline()

    def _set_deadline(self) -> None:
        # A hold has its own limit, and ends with the request being sent.
        times_out_at = self._times_out_at if self._held_since == math.inf else math.inf
        self.deadline = min(times_out_at, self._keep_alive_at)

    def expire(self) -> None:
        if self._keep_alive_at <= self.deadline and not self.interrupted:
            self._keep_alive_at = math.inf
            self._set_deadline()
            event = api_for(self.exchange.path).keep_alive(self.exchange.headers)
            self.keep_alive = KeepAlive(self.exchange, self.id, event)
            return
        if self.attempt and not self.relay and (booking := self.attempt.booking):
            # The worker never answered, but the client may have asked for that long an answer.
            self.attempt.finish("declined")
            self.attempt.blame(booking.worker, proven=False)
        self.interrupt()

    def finished(self, status: int, seconds: float) -> FinishedRequest:
        relay, meter, error = self.relay, self.meter, self.refusal
        if relay:
            error = relay.failure_code or error
        if not (error or (relay.delivered if relay else self.exchange.status)):
            error = "internal_error" if status == 500 else "client_left"
        # Without an answer, an engine worked on it unless the attempts failed.
        worked = relay.status < 400 if relay else error in ("client_left", "request_timeout")
        used, estimated = Usage(), False
        if meter and self.attempts and worked:
            used, estimated = meter.used(self.predicted_cached_tokens or 0)
        first_token = relay.first_token_secs if relay else None
        return FinishedRequest(
            time=datetime.now(UTC) - timedelta(seconds=seconds),
            id=self.id,
            key=self.key_name,
            method=self.exchange.method,
            route=self.route,
            model=self.model or None,
            streamed=self.streamed,
            status=status,
            error=error,
            worker=self.worker,
            attempts=self.attempts,
            queue_secs=round(self.queued_secs, 6),
            first_token_secs=first_token and round(first_token, 6),
            duration_secs=round(seconds, 6),
            predicted_prompt_tokens=meter.predicted_prompt_tokens if meter else None,
            predicted_cached_tokens=self.predicted_cached_tokens,
            prompt_tokens=used.prompt_tokens,
            cached_tokens=used.cached_tokens,
            completion_tokens=used.output_tokens,
            estimated=estimated,
        )

    def close(self) -> None:
        self.stop()
        if self.attempt:
            self.attempt.on_wait = None  # or the two would wait for a collection
        if self.keep_alive:
            self.keep_alive.cancel()
