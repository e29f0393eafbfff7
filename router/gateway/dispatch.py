"""Phase three: send the plan to workers until a response comes that cannot be retried."""

import random

import trio
from msgspec.structs import replace

from actors.attempt import Attempt
from messages.config import Config
from messages.routing import Refusal
from router.core import Core
from router.gateway.body import media_only, sized_for
from router.gateway.pair import Pair
from router.gateway.plan import Plan
from router.gateway.refusals import RETRIED_STATUSES, rejection_for
from router.gateway.search import ONLY_TRIED, Search, unpinned
from router.gateway.send import Answer, Result, Silence, discard, send
from router.gateway.ways import Staging, Way
from router.http.client import HttpClient
from router.http.wire import Rejection
from router.metrics import Metrics

_NO_ENCODER = ("no_available_workers", "workers_filtered_out", "worker_failed", "worker_timeout")


class Dispatcher:
    def __init__(self, core: Core, client: HttpClient, metrics: Metrics) -> None:
        self._core = core
        self._client = client
        self._metrics = metrics

    async def dispatch(self, plan: Plan, attempt: Attempt) -> Answer:
        """The caller finishes `attempt`, and releases the answer's connection."""
        if encoders := plan.staging.encoders:
            await self._encode(plan, encoders)
        client, config = self._client, self._core.config.value
        with self._core.attempt() as prefill:
            search = Search(plan, attempt, prefill, config, self._metrics)
            booking = await search.book()
            if isinstance(booking, Refusal):
                raise rejection_for(booking)
            retries = 0
            while True:
                if prefill.booking:
                    result = await Pair(client, config, plan, prefill, attempt, retries).run()
                else:
                    result = await send(client, config, plan, booking, retries)
                if isinstance(result, Answer) and result.status not in RETRIED_STATUSES:
                    return result
                search.failed(result.booking, result.outcome)
                retries += 1
                if retries >= config.retry_max_retries:
                    return _give_up(result)
                try:
                    booking = await search.book()
                    # A deadline is not waited out twice.
                    if booking is ONLY_TRIED and _reason(result) != "timeout":
                        await trio.sleep(backoff_secs(config, retries))
                        booking = await search.book(repeats=True)
                except BaseException:
                    discard(client, result)
                    raise
                if isinstance(booking, Refusal):
                    return _give_up(result, booking)
                discard(client, result)
                self._metrics.retries.labels(_reason(result)).inc()

    async def _encode(self, plan: Plan, encoders: Way) -> None:
        """Fill the encoders' cache. If that fails, the worker that prefills does their work."""
        if not (body := await sized_for(plan.body, media_only, plan.body)):
            return
        media = replace(
            plan,
            endpoint=replace(plan.endpoint, takes_sampling_defaults=False),
            body=body,
            answers_soon=True,
            request=replace(unpinned(plan.request), streamed=False, generates=False),
            staging=Staging((encoders,)),
        )
        with self._core.attempt() as attempt:
            try:
                answer = await self.dispatch(media, attempt)
            except Rejection as rejection:
                if rejection.code not in _NO_ENCODER:
                    raise
            else:
                attempt.finish(answer.outcome)
                self._client.release(answer.upstream)


def _give_up(last: Result, refusal: Refusal | None = None) -> Answer:
    if isinstance(last, Answer):
        return last
    if last.timed_out:
        raise Rejection(504, "worker_timeout", last.message)
    if refusal and refusal.code != "retry_budget_exhausted":
        raise Rejection(503, "no_available_workers", f"{last.message} No other can take over.")
    raise Rejection(502, "worker_failed", last.message)


def _reason(result: Result) -> str:
    if isinstance(result, Silence):
        return "timeout" if result.timed_out else "connection"
    return str(result.status)


def backoff_secs(config: Config, retries: int) -> float:
    growth = config.retry_backoff_multiplier ** min(retries - 1, 100)
    pause = min(config.retry_initial_backoff_ms * growth, config.retry_max_backoff_ms) / 1000
    return pause * (1 + config.retry_jitter_factor * random.uniform(-1, 1))
