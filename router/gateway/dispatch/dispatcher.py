"""Phase three: send the plan to workers until a response comes that cannot be retried."""

import random
from collections.abc import Awaitable, Callable

import trio
from msgspec.structs import replace

from actors.attempt import Attempt
from messages.config import Config
from messages.load import Rediscover
from messages.routing import UNSENT, Booking, Refusal, Request
from router.gateway.dispatch.blame import FAULTS, OVERLOADS, Suspects, note_reply
from router.gateway.dispatch.booker import ONLY_TRIED, Booker, unpinned
from router.gateway.dispatch.earlier_response import earlier_tokens
from router.gateway.dispatch.pair import Pair
from router.gateway.dispatch.refusals import error_for
from router.gateway.dispatch.send import Answer, Result, Sender, Silence, discard, reply_of
from router.gateway.dispatch.transports import Transports
from router.gateway.plan.edits import media_only, sized_for
from router.gateway.plan.legs import Choice, Legs
from router.gateway.plan.planner import Plan
from router.http.client import HttpClient
from router.http.wire import RefusalError
from router.process.metrics import Metrics
from router.tree import CoreAccess

_NO_ENCODER = ("no_available_workers", "workers_filtered_out", "worker_failed", "worker_timeout")
_ERROR_BYTES = 4096
_LATE_OWNER_SECS = 0.25

OnSend = Callable[[Booking, int], None]  # who is to answer, and the cached tokens expected
OnEarlier = Callable[[int | None], Awaitable[None]]  # the tokens of the response that it continues


class Dispatcher:
    def __init__(self, core: CoreAccess, client: HttpClient, metrics: Metrics) -> None:
        self.transports = Transports(client, core.fleet)
        self._core = core
        self._client = client
        self._metrics = metrics
        self._erring: set[int] = set()  # workers that have served nothing since their last error

    async def dispatch(
        self,
        plan: Plan,
        attempt: Attempt,
        on_send: OnSend | None = None,
        on_earlier: OnEarlier | None = None,
    ) -> Answer:
        """The caller finishes `attempt`, and releases the answer's response."""
        if encoders := plan.legs.encoders:
            await self._encode(plan, encoders, attempt)
        config = self._core.config.value
        with self._core.attempt() as prefill:
            prefill.on_wait = attempt.on_wait
            booker = Booker(plan, attempt, prefill, config, self._metrics)
            booking = await booker.book()
            is_unknown = isinstance(booking, Refusal) and booking.code == "model_not_found"
            if is_unknown and plan.request.follows_response:
                # Another replica, or the daemon before an upgrade, may have only just stored it.
                await trio.sleep(_LATE_OWNER_SECS)
                booking = await booker.book()
            if isinstance(booking, Refusal):
                raise error_for(booking)
            if on_earlier:
                try:
                    await on_earlier(await earlier_tokens(self.transports, plan, booking))
                except RefusalError:
                    attempt.reply = UNSENT
                    raise
            retries, suspects, stalled_before = 0, Suspects(), False
            refusal: Refusal | None = None
            while True:
                if on_send:
                    on_send(booking, plan.cached_tokens(prefill.booking or booking))
                sender = Sender(self.transports, config, plan, retries)
                if prefill.booking:
                    result = await Pair(sender, prefill, attempt).run(self._client)
                else:
                    result = await sender.send(booking)
                worker, outcome = result.booking.worker, result.outcome
                if result.booking is attempt.booking:
                    note_reply(attempt, plan, result)
                if isinstance(result, Silence):
                    if outcome == "cancelled":
                        raise RefusalError(503, "router_unavailable", result.message)
                    if result.broke_off:
                        suspects.broke_off(worker)
                    elif result.timed_out and stalled_before:
                        outcome = "declined"  # it may stall on any worker
                    stalled_before |= result.timed_out
                elif result.status in FAULTS:
                    suspects.erred(worker)
                    self._erring.add(worker.id)
                elif result.status == 404 and _lacks_model(plan.request, result):
                    worker.tracker.offer(Rediscover())
                elif result.status not in OVERLOADS:
                    if self._erring and outcome == "ok":
                        self._erring -= result.worker_ids
                    break
                booker.failed(result.booking, outcome)
                retries += 1
                if retries >= config.retry_max_retries or suspects.confirmed:
                    break
                try:
                    booking = await self._book_again(booker, suspects, result, retries)
                except BaseException:
                    discard(result)
                    raise
                if isinstance(booking, Refusal):
                    refusal = booking
                    break
                discard(result)
                self._metrics.retries.labels(str(reply_of(result))).inc()
        if retries:
            suspects.settle(attempt, result if isinstance(result, Answer) else None)
        if isinstance(result, Silence):
            raise _error_after(result, refusal)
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

    async def _encode(self, plan: Plan, encoders: Choice, main: Attempt) -> None:
        """Fill the encoders' cache. If that fails, the worker that prefills does their work."""
        if not (body := await sized_for(plan.body, media_only, plan.body)):
            return
        media = replace(
            plan,
            endpoint=replace(plan.endpoint, takes_sampling_defaults=False),
            body=body,
            answers_soon=True,
            request=replace(unpinned(plan.request), streamed=False, generates=False),
            legs=Legs((encoders,)),
        )
        with self._core.attempt() as attempt:
            attempt.on_wait = main.on_wait
            try:
                answer = await self.dispatch(media, attempt)
            except RefusalError as error:
                if error.code not in _NO_ENCODER:
                    raise
            else:
                attempt.finish(answer.outcome)
                answer.response.release()


def _lacks_model(request: Request, answer: Answer) -> bool:
    """Whether a 404 means that the worker has dropped a name that it listed, and not a route."""
    if request.follows_response or not request.model:
        return False
    if request.adapter:
        return request.adapter in answer.booking.worker.facts.adapters
    return b"model" in answer.response.peek()[:_ERROR_BYTES].lower()


def _error_after(last: Silence, refusal: Refusal | None) -> RefusalError:
    if last.timed_out:
        return RefusalError(504, "worker_timeout", last.message)
    if refusal and refusal.code != "retry_budget_exhausted":
        return RefusalError(503, "no_available_workers", f"{last.message} No other can take over.")
    return RefusalError(502, "worker_failed", last.message)


def backoff_secs(config: Config, retries: int) -> float:
    growth = config.retry_backoff_multiplier ** min(retries - 1, 100)
    pause = min(config.retry_initial_backoff_ms * growth, config.retry_max_backoff_ms) / 1000
    return pause * (1 + config.retry_jitter_factor * random.uniform(-1, 1))
