"""Phase three: send the plan to workers until a response comes that cannot be retried."""

import random
from time import perf_counter

import structlog
import trio
from msgspec import Struct

from actors.attempt import Attempt
from actors.mailbox import Published
from messages.config import Config
from messages.routing import Booking, Leg, Refusal, Request
from router.gateway.events import error_status, is_event_stream
from router.gateway.plan import Plan
from router.gateway.refusals import RETRIED_STATUSES, outcome_of, rejection_for
from router.http.client import HttpClient, HttpError, HttpTimeout, Upstream
from router.http.wire import Rejection
from router.metrics import Metrics

# A plain response is held up to this size, so that it can be retried if it breaks.
_HELD_BYTES = 2**20
_FIRST_LEG = Leg()

_log = structlog.get_logger()


class Answer(Struct, frozen=True):
    """A worker's response, of which the client has nothing yet."""

    booking: Booking
    upstream: Upstream
    streamed: bool
    status: int  # that of the error, if a stream opens with one


class _Silence(Struct, frozen=True):
    """An attempt that got no response."""

    timed_out: bool
    message: str


class Dispatcher:
    def __init__(self, client: HttpClient, config: Published[Config], metrics: Metrics) -> None:
        self._client = client
        self._config = config
        self._metrics = metrics

    async def dispatch(self, plan: Plan, attempt: Attempt) -> Answer:
        """The caller finishes `attempt`, and releases the answer's connection."""
        booking = await self._select(plan.request, attempt, _FIRST_LEG)
        if isinstance(booking, Refusal):
            raise rejection_for(booking)
        frameworks = (booking.worker.facts.framework,)
        tried: frozenset[int] = frozenset()
        retries = 0
        while True:
            result = await self._send(plan, booking, retries)
            if isinstance(result, Answer) and result.status not in RETRIED_STATUSES:
                return result
            attempt.finish(outcome_of(result.status) if isinstance(result, Answer) else "failed")
            tried |= {booking.worker.id}
            retries += 1
            if retries >= self._config.value.retry_max_retries:
                return _give_up(result)
            leg = Leg(frameworks=frameworks, tried=tried)
            try:
                booking = await self._select_again(plan.request, attempt, leg, retries, result)
            except BaseException:
                self._discard(result)
                raise
            if isinstance(booking, Refusal):
                return _give_up(result, booking)
            self._discard(result)
            self._metrics.retries.labels(_reason(result)).inc()

    async def _select(self, request: Request, attempt: Attempt, leg: Leg) -> Booking | Refusal:
        began = perf_counter()
        booking = await attempt.select(request, leg)
        if isinstance(booking, Booking):
            seconds = perf_counter() - began - booking.queued_secs
            self._metrics.select_seconds.observe(max(seconds, 0))
        return booking

    async def _select_again(
        self, request: Request, attempt: Attempt, leg: Leg, retries: int, last: Answer | _Silence
    ) -> Booking | Refusal:
        booking = await self._select(request, attempt, leg)
        if isinstance(booking, Refusal) or booking.worker.id not in leg.tried:
            return booking
        attempt.finish("cancelled")  # a booking held through the pause would count as work
        if isinstance(last, _Silence) and last.timed_out:
            return Refusal("retry_budget_exhausted", "A deadline is not waited out twice.")
        await trio.sleep(backoff_secs(self._config.value, retries))
        return await self._select(request, attempt, leg)

    async def _send(self, plan: Plan, booking: Booking, retries: int) -> Answer | _Silence:
        config, url = self._config.value, booking.worker.url
        streamed = plan.request.streamed
        patience = config.first_byte_timeout_secs if streamed else config.request_timeout_secs
        try:
            upstream = await self._client.open(
                plan.method,
                url + plan.target,
                plan.headers_for(booking, retries),
                plan.body_for(booking),
                trio.current_time() + patience,
            )
            try:
                return await _await_answer(booking, upstream, config)
            except BaseException:
                upstream.close()
                raise
        except HttpError as error:
            _log.warning("attempt failed", request=plan.request.id, worker=url, error=str(error))
            return _Silence(isinstance(error, HttpTimeout), f"The worker {url} failed: {error}.")

    def _discard(self, result: Answer | _Silence) -> None:
        if isinstance(result, Answer):
            self._client.release(result.upstream)


async def _await_answer(booking: Booking, upstream: Upstream, config: Config) -> Answer:
    if upstream.status == 200 and is_event_stream(upstream.headers):
        # vLLM sends its head before it has even queued the request, so that proves nothing.
        await upstream.fill(1)
        if not (opening := upstream.peek()):
            raise HttpError("the stream ended before its first event")
        return Answer(booking, upstream, True, error_status(opening, first_only=True) or 200)
    if not upstream.complete:
        upstream.expect_bytes_every(config.idle_timeout_secs)
        await upstream.fill(_HELD_BYTES)
    return Answer(booking, upstream, False, upstream.status)


def _give_up(last: Answer | _Silence, refusal: Refusal | None = None) -> Answer:
    if isinstance(last, Answer):
        return last
    if last.timed_out:
        raise Rejection(504, "worker_timeout", last.message)
    if refusal and refusal.code != "retry_budget_exhausted":
        raise Rejection(503, "no_available_workers", f"{last.message} No other can take over.")
    raise Rejection(502, "worker_failed", last.message)


def _reason(result: Answer | _Silence) -> str:
    if isinstance(result, Answer):
        return str(result.status)
    return "timeout" if result.timed_out else "connection"


def backoff_secs(config: Config, retries: int) -> float:
    growth = config.retry_backoff_multiplier ** min(retries - 1, 100)
    pause = min(config.retry_initial_backoff_ms * growth, config.retry_max_backoff_ms) / 1000
    return pause * (1 + config.retry_jitter_factor * random.uniform(-1, 1))
