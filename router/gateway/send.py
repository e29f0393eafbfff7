"""Sends a plan to one worker, and waits until its response can be judged."""

import math
from collections.abc import Callable

import structlog
import trio
from msgspec import Struct

from messages.config import Config
from messages.routing import Booking, Outcome
from router.engines import engine_for
from router.gateway.body import Changes, sized_for
from router.gateway.events import (
    MAX_HELD_BYTES,
    error_in,
    has_whole_event,
    is_event_stream,
    is_past_opening,
    stated_status,
)
from router.gateway.plan import Plan
from router.gateway.refusals import outcome_of
from router.http.client import HttpClient, HttpError, HttpTimeout, OutOfResources, Upstream

_WHOLE_BYTES = 64 * 2**20
_UNCHANGED: Changes = {}

_log = structlog.get_logger()


class Answer(Struct, frozen=True):
    """A worker's response, of which the client has nothing yet."""

    booking: Booking
    upstream: Upstream
    streamed: bool
    status: int  # what the response stands for, which an error's text may tell better than its head
    prefill: Booking | None = None  # who computed the prompt, if another worker did
    amend: Callable[[bytes], bytes] | None = None  # for whole events, or the whole body

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.status)

    @property
    def worker_ids(self) -> set[int]:
        return {booking.worker.id for booking in (self.booking, self.prefill) if booking}


class Silence(Struct, frozen=True):
    """An attempt that got no usable response."""

    booking: Booking
    timed_out: bool
    message: str
    outcome: Outcome  # "cancelled" if the router itself could not make the attempt
    taken: bool  # the worker may have begun on the request, which may then be the cause


Result = Answer | Silence


class _TooLarge(HttpError):
    """The request asked for more than the router holds."""


_OUTCOMES: dict[type[HttpError], Outcome] = {OutOfResources: "cancelled", _TooLarge: "declined"}


async def send(
    client: HttpClient,
    config: Config,
    plan: Plan,
    booking: Booking,
    retries: int,
    changes: Changes = _UNCHANGED,
    *,
    whole: bool = False,
    answers_soon: bool = False,
    extra_secs: float = 0.0,
) -> Result:
    """With `whole`, an answer's body is complete, and waits in its connection."""
    # A plain reply has no deadline but the whole request's, which the gateway keeps.
    patience = config.first_byte_timeout_secs if answers_soon or plan.answers_soon else math.inf
    body = await sized_for(plan.body, plan.body_for, booking, retries, changes)
    upstream = None
    try:
        upstream = await client.open(
            plan.method,
            booking.worker.url + plan.target,
            plan.headers_for(booking, retries),
            body,
            trio.current_time() + patience + extra_secs,
            booking.worker.url,
        )
        try:
            return await _await_answer(plan, booking, upstream, config, whole)
        except BaseException:
            upstream.close()
            raise
    except HttpError as error:
        return silence(plan, booking, error, heard=upstream is not None)


def silence(plan: Plan, booking: Booking, error: HttpError, heard: bool = False) -> Silence:
    url = booking.worker.url
    _log.warning("attempt failed", request=plan.request.id, worker=url, error=str(error))
    outcome = _OUTCOMES.get(type(error), "failed")
    message = f"The worker {url} failed: {error}."
    if isinstance(error, OutOfResources):
        message = f"The router lacks the resources to reach a worker: {error}."
    timed_out = isinstance(error, HttpTimeout)
    return Silence(booking, timed_out, message, outcome, taken=heard or timed_out)


def discard(client: HttpClient, result: Result | None) -> None:
    if isinstance(result, Answer):
        client.release(result.upstream)


def event_status(booking: Booking, error: bytes) -> int:
    return engine_for(booking.worker.facts.framework).error_status(stated_status(error), error)


async def _await_answer(
    plan: Plan, booking: Booking, upstream: Upstream, config: Config, whole: bool
) -> Answer:
    """Hold the response for as long as it may yet turn out to be worth retrying."""
    status, api = upstream.status, plan.endpoint.api
    if streamed := status == 200 and is_event_stream(upstream.headers):
        # Engines send their head, and some their opening events, before they look at a request.
        await upstream.fill(_WHOLE_BYTES if whole else 1)
        held = upstream.peek()
        while not upstream.complete and len(held) < MAX_HELD_BYTES:
            if is_past_opening(api, held) if plan.holds_opening else has_whole_event(held):
                break
            await upstream.fill(len(held) + 1)
            held = upstream.peek()
        if not held:
            raise HttpError("the stream ended before its first event")
        if error := error_in(held, before=None if whole else api.content):
            status = event_status(booking, error)
    else:
        if not upstream.complete:
            upstream.expect_bytes_every(config.idle_timeout_secs)
            plays = upstream.headers.get("content-type", "").startswith("audio/")
            await upstream.fill(_WHOLE_BYTES if whole else 1 if plays else MAX_HELD_BYTES)
        if status >= 500:
            engine = engine_for(booking.worker.facts.framework)
            status = engine.error_status(status, upstream.peek())
    if whole and not upstream.complete:
        raise _TooLarge(f"the response is over {_WHOLE_BYTES} bytes")
    return Answer(booking, upstream, streamed, status)
