"""The selection API, for those who keep their own proxy: select, reserve, report and free."""

import secrets
from functools import partial
from typing import Annotated, TypeVar, cast

from msgspec import Meta
from msgspec.structs import replace
from quart import request as http_request

from actors.reservations import MAX_RESERVATIONS
from actors.runtime.replies import ask
from messages.routing import DEFAULT_BLOCK_SIZE, Booking, Constraints, Decision, Leg, Request
from messages.selection import (
    Abandoned,
    Claim,
    Done,
    OutputBlockBody,
    Overlap,
    Problem,
    RecallSelection,
    Remember,
    ReportProgress,
    ReservationBody,
    Reserved,
    SelectBody,
    Selected,
    Selection,
    Taints,
)
from router.admin.api import Admin, invalid
from router.admin.selection_bodies import choose, request_of
from router.admin.selection_views import api, rows_of, survey
from router.engines import engine_for
from router.http.wire import RefusalError

__all__ = ["api"]

T = TypeVar("T")
_AttemptNumber = Annotated[int, Meta(ge=1)] | None

_CLASS_HEADER = "x-dynamo-meta-policy-class"

_PROBLEMS: dict[Problem, tuple[int, str]] = {
    "reservation_exists": (409, "a reservation with that selection_id is open"),
    "reservation_not_found": (404, "there is no such reservation; it may have expired"),
    "selection_not_found": (404, "no such selection is remembered; it may be booked or expired"),
    "stale_attempt": (409, "that selection_id now belongs to another attempt"),
    "too_many_reservations": (429, f"{MAX_RESERVATIONS} reservations are open; free some"),
}


@api.operation("POST", "/select")
async def select(admin: Admin, body: SelectBody) -> Selected:
    """Choose a worker, without booking or waiting. With a `selection_id`, remember the choice."""
    request, leg = await _asked(admin, body, body.selection_id or "")
    with admin.core.attempt() as attempt:
        booking = await choose(attempt, request, replace(leg, books=False))
    if body.selection_id:
        pinned = _pinned(request, booking.worker.id, booking.rank)
        selection = Selection(pinned, leg, body.routing_group)
        admin.core.reservations.offer(Remember(body.selection_id, selection))
    selected = _selected(Selection(request, leg, body.routing_group), booking)
    return replace(selected, overlap=_overlap(booking.decision, booking))


@api.operation("POST", "/select_and_reserve")
async def select_and_reserve(admin: Admin, body: SelectBody) -> Selected:
    """Choose a worker and book it, waiting in the queue as a request to the gateway would."""
    name = body.selection_id or secrets.token_hex(16)
    request, leg = await _asked(admin, body, name)
    # Once it is booked, the prompt counts as held by its worker.
    before = await survey(admin, replace(request, constraints=None, session=None), leg)
    selection = Selection(request, leg, body.routing_group)
    booking = await _reserve(admin, selection)
    return replace(_reserved(selection, booking), overlap=_overlap(before, booking))


@api.operation("POST", "/reservations", status=201)
async def create_reservation(admin: Admin, body: ReservationBody) -> Selected:
    """Book a remembered selection, or a prompt on a given worker. It never waits."""
    if not (name := body.selection_id):
        raise invalid("give a selection_id")
    if body.worker_id is not None:
        request, leg = await request_of(
            admin, body, name, Constraints(pinned_worker=body.worker_id)
        )
        selection = Selection(
            _pinned(request, body.worker_id, body.dp_rank), leg, body.routing_group
        )
    elif body.token_ids or body.isl_tokens or body.chat or body.dp_rank is not None:
        raise invalid("a reservation with a prompt or a dp_rank needs a worker_id")
    else:
        selection = _granted(await ask(admin.core.reservations, partial(RecallSelection, name)))
    request, leg = replace(selection.request, id=name), selection.leg
    if body.expected_output_tokens:
        request = replace(request, expected_output_tokens=body.expected_output_tokens)
    if body.track_prefill_tokens is not None:
        leg = replace(leg, prefills=body.track_prefill_tokens)
    if (uncached := body.effective_prefill_tokens) is not None:
        request = replace(request, stated_cached_tokens=max(0, request.prompt.tokens - uncached))
    if uncached == 0:
        leg = replace(leg, prefills=False)
    selection = replace(selection, request=request, leg=leg)
    return _reserved(selection, await _reserve(admin, selection))


@api.operation("POST", "/reservations/<id>/prefill_complete")
async def prefill_complete(admin: Admin, id: str, attempt: _AttemptNumber = None) -> Done:
    """Report the first token. The query may give the reservation's `attempt`."""
    return await _report(admin, partial(ReportProgress, id, "prefill_complete", attempt, None))


@api.operation("POST", "/reservations/<id>/output_block")
async def output_block(
    admin: Admin, id: str, body: OutputBlockBody, attempt: _AttemptNumber = None
) -> Done:
    """Report one more block of output. The query may give the reservation's `attempt`."""
    decay = body.decay_fraction
    return await _report(admin, partial(ReportProgress, id, "output_block", attempt, decay))


@api.operation("DELETE", "/reservations/<id>")
async def free_reservation(admin: Admin, id: str, attempt: _AttemptNumber = None) -> Done:
    """Release the booking. The query may give the reservation's `attempt`."""
    return await _report(admin, partial(ReportProgress, id, "free", attempt, None))


async def _asked(admin: Admin, body: SelectBody, name: str) -> tuple[Request, Leg]:
    taints, pin = body.routing_constraints or Taints(), body.pinned_worker
    constraints = Constraints(
        pinned_worker=pin.worker_id if pin else None,
        pinned_rank=pin.dp_rank if pin else None,
        allowed_workers=body.allowed_worker_ids,
        required_labels=taints.required_taints,
        preferred_labels=taints.preferred_taints,
    )
    request, leg = await request_of(admin, body, name, constraints)
    request = replace(
        request,
        session=body.session_id,
        priority_jump=max(0.0, body.priority_jump or 0.0),
        strict_priority=body.strict_priority or 0,
        queue_class=body.queue_class or http_request.headers.get(_CLASS_HEADER, "")[:512] or None,
        expected_output_tokens=body.expected_output_tokens or None,
    )
    return request, leg


def _pinned(request: Request, worker_id: int, rank: int | None) -> Request:
    pin = Constraints(pinned_worker=worker_id, pinned_rank=rank)
    return replace(request, constraints=pin, max_wait_secs=0.0)


async def _reserve(admin: Admin, selection: Selection) -> Booking:
    inbox, attempt, name = admin.core.reservations, admin.core.attempt(), selection.request.id
    ticket = secrets.randbits(63)
    try:
        _granted(await ask(inbox, partial(Claim, name, ticket)))
        booking = await choose(attempt, selection.request, selection.leg)
    except BaseException:  # a caller that hangs up cancels this task
        attempt.finish("cancelled")
        inbox.deliver(Abandoned(name, ticket))
        raise
    attempt.forget()
    inbox.deliver(Reserved(name, ticket, booking))
    return booking


async def _report(admin: Admin, progress: partial[ReportProgress]) -> Done:
    _granted(await ask(admin.core.reservations, progress))
    return Done()


def _granted(result: T | Problem) -> T:
    for problem, (status, message) in _PROBLEMS.items():
        if result == problem:
            raise RefusalError(status, problem, message)
    return cast(T, result)


def _selected(selection: Selection, booking: Booking) -> Selected:
    request, hint = selection.request, booking.hint
    engine = engine_for(booking.worker.facts.framework)
    spared = booking.credited_tokens + (hint.tokens if hint else 0)
    return Selected(
        selection_id=request.id or None,
        model_name=request.model,
        routing_group=selection.routing_group,
        worker_id=booking.worker.id,
        dp_rank=booking.rank,
        endpoint=booking.worker.url,
        block_size=booking.worker.facts.block_size or DEFAULT_BLOCK_SIZE,
        effective_prefill_tokens=request.prompt.tokens - spared,
        transfer_hint=hint,
        request_fields=engine.with_hint({}, hint) if hint else None,
    )


def _reserved(selection: Selection, booking: Booking) -> Selected:
    selected, prompt = _selected(selection, booking), selection.request.prompt
    keys = prompt.chains.get(selected.block_size)
    if keys is None:
        keys = prompt.rough if prompt.tokens_per_rough_block == selected.block_size else []
    return replace(
        selected,
        attempt=booking.attempt,
        sequence_hashes=[key - (key >> 63 << 64) for key in keys],  # signed, as Dynamo's are
        isl_tokens=prompt.tokens,
        track_prefill_tokens=selection.leg.prefills,
    )


def _overlap(decision: Decision | None, booking: Booking) -> Overlap:
    ranks = {row.target.rank: row for row in rows_of(decision, booking.worker.id)}
    row, credited = ranks.get(booking.rank), booking.credited_tokens
    # The two differ if the cache changed after `decision`.
    gpu, cpu = (row.device, row.host) if row and row.disk == credited else (credited, credited)
    by_rank = {rank: each.device for rank, each in ranks.items()} | {booking.rank: gpu}
    return Overlap(credited, gpu, cpu, credited, by_rank)
