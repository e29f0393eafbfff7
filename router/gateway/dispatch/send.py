"""Sends a plan to one worker, and waits until its response can be judged."""

import math
import re
from typing import TYPE_CHECKING

import structlog
import trio
from msgspec import Struct
from msgspec.structs import replace

from messages.config import Config
from messages.routing import Booking, Outcome, Usage
from router.apis.events import (
    MAX_HELD_BYTES,
    end_of_events,
    error_in,
    is_event_stream,
    is_past_opening,
    stated_status,
)
from router.engines import engine_for
from router.engines.handoff import Amend
from router.gateway.dispatch.transports import Transports
from router.gateway.plan.edits import Changes
from router.gateway.plan.plan import Plan
from router.http.client import HttpError, HttpRefused, HttpTimeout, OutOfResources
from router.http.response import Errand, WorkerResponse

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans

_WHOLE_BYTES = 64 * 2**20
_UNCHANGED: Changes = {}
_USED_AS_THEY_COME = ("audio/", "application/x-ndjson")
_ABOUT_RANK = re.compile(rb"data.parallel.rank|dp_rank")
_ERROR_BYTES = 4096

_log = structlog.get_logger()


class Answer(Struct, frozen=True):
    """A worker's response, of which the client has nothing yet."""

    booking: Booking
    response: WorkerResponse
    streamed: bool
    status: int  # what the response stands for, which an error's text may tell better than its head
    prefill: Booking | None = None  # who computed the prompt, if another worker did
    prefill_usage: Usage | None = None  # and what that worker reported
    amend: Amend | None = None

    @property
    def outcome(self) -> Outcome:
        """An error response may be the request's fault, so `blame` judges it apart."""
        return "ok" if self.status < 400 else "declined"

    @property
    def worker_ids(self) -> set[int]:
        return {booking.worker.id for booking in (self.booking, self.prefill) if booking}


class Silence(Struct, frozen=True):
    """An attempt that got no usable response."""

    booking: Booking
    timed_out: bool
    message: str
    outcome: Outcome  # "cancelled" if the router itself could not make the attempt
    broke_off: bool  # the worker began to answer, so the request may be the cause
    refused: bool = False  # the connection was, so the worker never saw the request


Result = Answer | Silence


class _TooLarge(HttpError):
    """The request asked for more than the router holds."""


_OUTCOMES: dict[type[HttpError], Outcome] = {OutOfResources: "cancelled", _TooLarge: "declined"}


class Sender(Struct, frozen=True):
    """Sends the legs of one attempt."""

    transports: Transports
    config: Config
    plan: Plan
    retries: int
    spans: "Spans | None"

    async def send(
        self,
        booking: Booking,
        changes: Changes = _UNCHANGED,
        *,
        whole: bool = False,
        answers_soon: bool = False,
        extra_secs: float = 0.0,
    ) -> Result:
        """With `whole`, an answer's body is complete, and waits in its response."""
        plan, config, response = self.plan, self.config, None
        # A plain reply has no deadline but the whole request's, which the gateway keeps.
        patience = config.first_byte_timeout_secs if answers_soon or plan.answers_soon else math.inf
        deadline = trio.current_time() + patience + extra_secs
        if booking.hint:
            changes = engine_for(booking.worker.facts.framework).with_hint(changes, booking.hint)
        if spans := self.spans:
            plan = replace(plan, headers=spans.sending(booking, self.retries, plan))
        result: Result
        errand = Errand(booking.worker, plan)
        try:
            transport = self.transports.to(booking.worker)
            sent = booking
            while True:
                response = await transport.send(plan, sent, self.retries, changes, deadline, errand)
                try:
                    result = await _await_answer(plan, booking, response, config, whole)
                except BaseException:
                    response.release()
                    raise
                if result.status < 400 or not (unpinned := _without_refused_rank(sent, response)):
                    break
                response.release()
                sent, response = unpinned, None
        except HttpError as error:
            result = silence(plan, booking, error, heard=response is not None)
        finally:
            errand.plan = None
        if spans:
            spans.answered(booking, reply_of(result), whole)
        return result


def _without_refused_rank(booking: Booking, error: WorkerResponse) -> Booking | None:
    """The rank was the router's choice, so an engine that refuses it is asked to choose."""
    worker = booking.worker
    if worker.facts.ranks == 1 or not _ABOUT_RANK.search(error.peek(), 0, _ERROR_BYTES):
        return None
    _log.warning("rank refused", worker=worker.url, rank=booking.rank)
    return replace(booking, worker=replace(worker, facts=replace(worker.facts, ranks=1)))


def reply_of(result: Result) -> int | str:
    """The worker's status, or why none came."""
    if isinstance(result, Silence):
        return "timeout" if result.timed_out else "connection"
    return result.status


def silence(plan: Plan, booking: Booking, error: HttpError, heard: bool = False) -> Silence:
    url = booking.worker.url
    _log.warning("attempt failed", request=plan.routing.id, worker=url, error=str(error))
    timed_out = isinstance(error, HttpTimeout)
    # This is how an engine raises once it has sent a head, so `blame` judges it like an error.
    broke_off = heard and not timed_out and type(error) not in _OUTCOMES
    outcome = "declined" if broke_off else _OUTCOMES.get(type(error), "failed")
    message = f"The worker {url} failed: {error}."
    if isinstance(error, OutOfResources):
        message = f"The router lacks the resources to reach a worker: {error}."
    return Silence(booking, timed_out, message, outcome, broke_off, isinstance(error, HttpRefused))


def discard(result: Result | None) -> None:
    if isinstance(result, Answer):
        result.response.release()


def event_status(booking: Booking, error: bytes) -> int:
    return engine_for(booking.worker.facts.framework).error_status(stated_status(error), error)


async def _await_answer(
    plan: Plan, booking: Booking, response: WorkerResponse, config: Config, whole: bool
) -> Answer:
    """Hold the response for as long as it may yet turn out to be worth retrying."""
    status, api = response.status, plan.endpoint.api
    engine = engine_for(booking.worker.facts.framework)
    amend = engine.trace_remover(plan.endpoint.name) if plan.isolation else None
    if streamed := status == 200 and is_event_stream(response.headers):
        # Engines send their head, and some their opening events, before they look at a request.
        await response.fill(_WHOLE_BYTES if whole else 1)
        held = response.peek()
        while not response.complete and len(held) < MAX_HELD_BYTES:
            if is_past_opening(api, held) if plan.holds_opening else end_of_events(held):
                break
            await response.fill(len(held) + 1)
            held = response.peek()
        if not held:
            raise HttpError("the stream ended before its first event")
        if error := error_in(held, before=None if whole else api.content):
            status = event_status(booking, error)
    else:
        whole = whole or amend is not None
        if not response.complete:
            response.expect_bytes_every(config.idle_timeout_secs)
            plays = response.headers.get("content-type", "").startswith(_USED_AS_THEY_COME)
            await response.fill(_WHOLE_BYTES if whole else 1 if plays else MAX_HELD_BYTES)
        if status >= 500:
            status = engine.error_status(status, response.peek())
    if whole and not response.complete:
        raise _TooLarge(f"the response is over {_WHOLE_BYTES} bytes")
    return Answer(booking, response, streamed, status, amend=amend)
