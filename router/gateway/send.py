"""Sends a plan to one worker, and waits until its response can be judged."""

import math
from collections.abc import Callable

import structlog
import trio
from msgspec import Struct

from messages.config import Config
from messages.routing import Booking, Outcome
from router.gateway.body import Changes
from router.gateway.events import error_status, has_whole_event, is_event_stream
from router.gateway.plan import Plan
from router.gateway.refusals import outcome_of
from router.http.client import HttpClient, HttpError, HttpTimeout, Upstream

# A plain response is held up to this size, so that it can be retried if it breaks.
_HELD_BYTES = 2**20
_WHOLE_BYTES = 64 * 2**20
_UNCHANGED: Changes = {}

_log = structlog.get_logger()


class Answer(Struct, frozen=True):
    """A worker's response, of which the client has nothing yet."""

    booking: Booking
    upstream: Upstream
    streamed: bool
    status: int  # that of the error, if a stream opens with one
    prefill: Booking | None = None  # who computed the prompt, if another worker did
    amend: Callable[[bytes], bytes] | None = None  # for whole events, or the whole body

    @property
    def outcome(self) -> Outcome:
        return outcome_of(self.status)


class Silence(Struct, frozen=True):
    """An attempt that got no usable response."""

    booking: Booking
    timed_out: bool
    message: str
    outcome: Outcome = "failed"


Result = Answer | Silence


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
    try:
        upstream = await client.open(
            plan.method,
            booking.worker.url + plan.target,
            plan.headers_for(booking, retries),
            plan.body_for(booking, retries, changes),
            trio.current_time() + patience + extra_secs,
            booking.worker.url,
        )
        try:
            return await _await_answer(booking, upstream, config, whole)
        except BaseException:
            upstream.close()
            raise
    except HttpError as error:
        return silence(plan, booking, error)


def silence(plan: Plan, booking: Booking, error: HttpError) -> Silence:
    url = booking.worker.url
    _log.warning("attempt failed", request=plan.request.id, worker=url, error=str(error))
    return Silence(booking, isinstance(error, HttpTimeout), f"The worker {url} failed: {error}.")


def discard(client: HttpClient, result: Result | None) -> None:
    if isinstance(result, Answer):
        client.release(result.upstream)


async def _await_answer(
    booking: Booking, upstream: Upstream, config: Config, whole: bool
) -> Answer:
    status = upstream.status
    if streamed := status == 200 and is_event_stream(upstream.headers):
        # vLLM sends its head before it has even queued the request, so that proves nothing.
        await upstream.fill(_WHOLE_BYTES if whole else 1)
        while not (has_whole_event(opening := upstream.peek()) or upstream.complete):
            await upstream.fill(len(opening) + 1)
        if not opening:
            raise HttpError("the stream ended before its first event")
        status = error_status(opening, first_only=not whole) or 200
    elif not upstream.complete:
        upstream.expect_bytes_every(config.idle_timeout_secs)
        await upstream.fill(_WHOLE_BYTES if whole else _HELD_BYTES)
    if whole and not upstream.complete:
        raise HttpError(f"the response is over {_WHOLE_BYTES} bytes")
    return Answer(booking, upstream, streamed, status)
