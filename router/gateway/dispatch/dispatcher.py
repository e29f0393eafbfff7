"""Sends the plan to one worker after another, until a response comes that is not retried."""

import random

import trio
from msgspec.structs import replace

from messages.config import Config
from messages.routing import UNSENT, Booking, Refusal
from router.gateway.accept.limits import Limits
from router.gateway.dispatch.blame import FAULTS, Suspects, note_reply
from router.gateway.dispatch.booker import ONLY_TRIED, Booker, preparing
from router.gateway.dispatch.earlier_response import earlier_tokens
from router.gateway.dispatch.pair import Pair
from router.gateway.dispatch.refusals import error_after, error_for
from router.gateway.dispatch.send import Answer, Result, Sender, Silence, discard, reply_of
from router.gateway.dispatch.transports import Transports
from router.gateway.large_bodies import in_thread_if_large
from router.gateway.plan.edits import media_only
from router.gateway.plan.legs import Legs, Staffing
from router.gateway.plan.plan import Plan
from router.gateway.request import OpenRequest
from router.http.client import HttpClient
from router.http.wire import RefusalError
from router.process.metrics import Metrics
from router.tree import CoreAccess

_NO_ENCODER = ("no_available_workers", "workers_filtered_out", "worker_failed", "worker_timeout")
_LATE_OWNER_SECS = 0.25


class Dispatcher:
    def __init__(
        self, core: CoreAccess, client: HttpClient, limits: Limits, metrics: Metrics
    ) -> None:
        self.transports = Transports(client, core.fleet)
        self._core, self._client, self._limits, self._metrics = core, client, limits, metrics
        self._erring: set[int] = set()  # workers that have served nothing since their last error

    async def dispatch(self, request: OpenRequest, plan: Plan) -> Answer:
        """The caller finishes the request's attempt, and releases the answer's response."""
        if request.meter and not plan.routing.follows_response:
            await self._limits.reserve_tokens(request)
        if plan.legs.encoders:
            await self._encode_media(request, plan, plan.legs.encoders)
        with Booker(self._core, plan, request.attempt, self._metrics, request.spans) as booker:
            booking = await _book_first(booker)
            if request.meter and plan.routing.follows_response:
                request.meter.continues(await earlier_tokens(self.transports, plan, booking))
                await self._reserve_unsent(request)
            answer = await self._send_until_answered(booker, booking, request)
        request.worker = answer.booking.worker.url  # a prefill worker, if it is that one's error
        return answer

    async def _reserve_unsent(self, request: OpenRequest) -> None:
        try:
            await self._limits.reserve_tokens(request)
        except RefusalError:
            request.attempt.reply = UNSENT
            raise

    async def _send_until_answered(
        self, booker: Booker, booking: Booking, request: OpenRequest | None
    ) -> Answer:
        """Each attempt is noted in `request`. An encoder's have none, since no client sees them."""
        suspects, failures, refusal = Suspects(booker.plan.routing, self._erring), 0, None
        while True:
            if request:
                _note_attempt(request, booker, booking)
            result = await self.send(booker, booking, failures)
            if (failure := suspects.judge(result)) is None:
                break
            booker.failed(result.booking, failure)
            failures += 1
            if failures >= self._core.config.value.retry_max_retries or suspects.confirmed:
                break
            try:
                found = await self._book_again(booker, suspects, result, failures)
            except BaseException:
                discard(result)
                raise
            if isinstance(found, Refusal):
                refusal = found
                break
            discard(result)
            booking = found
            self._metrics.retries[str(reply_of(result))] += 1
        if failures:
            suspects.settle(booker.main, result if isinstance(result, Answer) else None)
        if isinstance(result, Silence):
            raise error_after(result, refusal)
        return result

    async def send(self, booker: Booker, booking: Booking, retries: int) -> Result:
        """One attempt, on the worker or the pair that `booker` has booked."""
        config = self._core.config.value
        sender = Sender(self.transports, config, booker.plan, retries, booker.spans)
        if booker.prefill.booking:
            result = await Pair(sender, booker.prefill, booker.main).run(self._client)
        else:
            result = await sender.send(booking)
        if result.booking is booker.main.booking:
            note_reply(booker.main, booker.plan, result)
        if isinstance(result, Silence) and result.outcome == "cancelled":
            raise RefusalError(503, "router_unavailable", result.message)
        return result

    async def _book_again(
        self, booker: Booker, suspects: Suspects, last: Result, retries: int
    ) -> Booking | Refusal:
        if isinstance(last, Answer) and last.status in FAULTS and len(self._erring) > 1:
            # Two broken workers would otherwise agree that every request is at fault.
            self._erring.intersection_update(self._core.fleet.value.workers)
            booking = await booker.book_avoiding(self._erring)
            if isinstance(booking, Booking) or booking.code != ONLY_TRIED.code:
                return booking
            self._erring.clear()
        booking = await booker.book()
        suspects.had_no_rival |= booking is ONLY_TRIED
        # A deadline is not waited out twice, and a model that is gone does not come back.
        if booking is ONLY_TRIED and reply_of(last) not in ("timeout", 404):
            await trio.sleep(backoff_secs(self._core.config.value, retries))
            booking = await booker.book(repeats=True)
        return booking

    async def _encode_media(self, request: OpenRequest, plan: Plan, encoders: Staffing) -> None:
        """Fill the encoders' cache. If that fails, the worker that prefills does their work."""
        if not (body := await in_thread_if_large(plan.body, media_only, plan.body)):
            return
        media = replace(
            plan,
            endpoint=replace(plan.endpoint, takes_sampling_defaults=False),
            body=body,
            answers_soon=True,
            routing=replace(preparing(plan, plan.routing), streamed=False, generates=False),
            legs=Legs((encoders,)),
        )
        attempt = self._core.attempt()
        attempt.on_wait = request.attempt.on_wait
        with attempt, Booker(self._core, media, attempt, self._metrics, request.spans) as booker:
            try:
                answer = await self._send_until_answered(booker, await _book_first(booker), None)
            except RefusalError as error:
                if error.code not in _NO_ENCODER:
                    raise
            else:
                attempt.finish(answer.outcome)
                answer.response.release()


async def _book_first(booker: Booker) -> Booking:
    booking = await booker.book()
    is_unknown = isinstance(booking, Refusal) and booking.code == "model_not_found"
    if is_unknown and booker.plan.routing.follows_response:
        # Another replica, or the daemon before an upgrade, may have only just stored it.
        await trio.sleep(_LATE_OWNER_SECS)
        booking = await booker.book()
    if isinstance(booking, Refusal):
        raise error_for(booking)
    return booking


def _note_attempt(request: OpenRequest, booker: Booker, booking: Booking) -> None:
    request.attempts += 1
    request.worker = booking.worker.url
    request.predicted_cached_tokens = booker.plan.cached_tokens(booker.prefill.booking or booking)
    request.hides_usage = booker.plan.asks_usage_of(booking.worker)
    if request.meter:
        request.meter.sent_to(booking.worker)


def backoff_secs(config: Config, retries: int) -> float:
    growth = config.retry_backoff_multiplier ** min(retries - 1, 100)
    pause = min(config.retry_initial_backoff_ms * growth, config.retry_max_backoff_ms) / 1000
    return pause * (1 + config.retry_jitter_factor * random.uniform(-1, 1))
