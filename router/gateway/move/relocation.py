"""One try at moving a stream: books a second worker, and has it begin."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from typing import NamedTuple, Self

import msgspec
import trio
from msgspec import Struct, field
from msgspec.structs import replace

from actors.attempt import Attempt
from actors.probe import ProbeFailed
from messages.fleet import Worker
from messages.requests import MoveCause
from messages.routing import UNSENT, Booking, Refusal
from router.apis.splices import SPLICES
from router.apis.splices.splice import ODD_SHAPE, CannotMove, Chunk, Splice
from router.engines import engine_for
from router.engines.chat_format import UnknownShape
from router.engines.client import Declined, EngineClient, NotOffered
from router.gateway.dispatch.blame import FAULTS
from router.gateway.dispatch.booker import Booker
from router.gateway.dispatch.dispatcher import Dispatcher
from router.gateway.dispatch.send import Answer, Silence
from router.gateway.large_bodies import in_body_thread
from router.gateway.move.kept import Kept, unpacked
from router.gateway.move.seam import Seam
from router.gateway.move.sequel import Sequel, overlap_for, sequel_over_grpc, sequel_over_http
from router.gateway.plan.legs import narrowed
from router.gateway.plan.plan import Plan
from router.gateway.plan.planner import Planner
from router.gateway.request import OpenRequest
from router.http.client import HttpClient, HttpError
from router.http.wire import RefusalError
from router.tree import CoreAccess

MOST_FAILED = 2  # workers; the request may be the cause, so it gets no further one

_TRIES = 3  # workers that cannot be reached, as when a host has taken several with it
_TOKENIZE_SECS = 10.0
_SMALL_BYTES = 65536
_MOST_LARGE = 8  # bodies above that size that are decoded at once


class Movers(Struct, frozen=True):
    """What all of a gateway's moves use."""

    core: CoreAccess
    client: HttpClient
    planner: Planner
    dispatcher: Dispatcher
    large: trio.CapacityLimiter = field(default_factory=lambda: trio.CapacityLimiter(_MOST_LARGE))


class Resumed(NamedTuple):
    attempt: Attempt
    answer: Answer | None  # None if `events` end the stream
    seam: Seam
    events: bytes  # the first for the client


class Relocation:
    """Its methods raise `CannotMove`. Leaving the block releases all that was not `resume`d."""

    def __init__(
        self,
        movers: Movers,
        request: OpenRequest,
        kept: Kept,
        left: Worker,
        cause: MoveCause,
        failed: set[int],
    ) -> None:
        """It adds to `failed` each worker that fails once it has the request."""
        if not (plan := kept.plan):
            raise CannotMove(kept.obstacle or "no_memory")
        self._failed = failed
        self._movers, self._request, self._kept, self._left = movers, request, kept, left
        self._plan, self.attempt = self._confined(plan, cause), movers.core.attempt()
        self._booker = Booker(movers.core, self._plan, self.attempt, None, request.spans)
        self._overlap = ""
        self._may_overlap = True
        self._is_taken = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._release()

    def _release(self) -> None:
        self._booker.prefill.finish("cancelled")
        if not self._is_taken:
            self.attempt.reply = self.attempt.reply or UNSENT
            self.attempt.finish("cancelled")

    def _confined(self, plan: Plan, cause: MoveCause) -> Plan:
        """To the left worker's likes. It is no retry, so admission may hold it like any other."""
        core, left, routing = self._movers.core, self._left, plan.routing
        pools, settings = core.fleet.value.models.get(routing.model), core.config.value.models
        sides = settings[routing.model].shares if routing.model in settings else ()
        alike = frozenset(
            worker.id
            for worker in (target.worker for target in (pools.targets if pools else ()))
            if worker.id != left.id
            and worker.facts.framework == left.facts.framework
            and all(worker.has_label(side) == left.has_label(side) for side in sides)
        )
        routing = replace(
            routing,
            constraints=narrowed(routing.constraints, alike),
            takes_hint=False,
            moved=cause,
            asked_at=None,
        )
        return replace(plan, routing=routing)

    @asynccontextmanager
    async def _splice(self) -> AsyncIterator[Splice]:
        """Of what was sent so far. A decoded body is large, so it lasts only for the block."""
        is_large = len(self._plan.body) > _SMALL_BYTES
        async with self._movers.large if is_large else nullcontext():
            if not self._kept.plan:
                raise CannotMove(self._kept.obstacle or "no_memory")
            packed, recent = self._kept.snapshot()
            try:
                if packed or is_large:
                    splice = await in_body_thread(self._parse, packed, recent)
                else:
                    splice = self._parse(packed, recent)
            except (*ODD_SHAPE, StopIteration, RefusalError):
                raise CannotMove("unproven") from None
            yield splice
            splice.forget_prompt()

    def _parse(self, packed: list[bytes], recent: bytes) -> Splice:
        plan = self._plan
        body = msgspec.json.decode(plan.body) | plan.sampling_defaults(self._left)
        engine = engine_for(self._left.facts.framework)
        return SPLICES[plan.endpoint.name](body, unpacked(packed, recent), engine.mirrors_reasoning)

    async def book(self) -> Booking:
        """No worker is booked for a stream that already cannot move."""
        async with self._splice():
            if len(self._failed) >= MOST_FAILED:
                raise CannotMove("failed_again")
        self._booker.plan = self._plan
        if isinstance(booking := await self._booker.book(), Refusal):
            raise CannotMove("no_worker")
        return booking

    async def resume(self, booking: Booking) -> Resumed:
        """No more may be sent meanwhile. It returns once the new output is known to fit."""
        try:
            return await self._resume(booking)
        except CannotMove as declined:
            if not self._overlap or declined.obstacle != "unproven":
                raise
        # A random answer need not come out the same again, so it goes on from its very end.
        self._may_overlap = False
        self._release()
        return await self._resume(await self.book())

    async def _resume(self, booking: Booking) -> Resumed:
        for tries in range(1, _TRIES + 1):
            if resumed := await self._resume_on(booking):
                self._is_taken = True
                return resumed
            self._booker.failed(booking, "failed")
            self._booker.prefill.finish("cancelled")
            if tries < _TRIES:
                booking = await self.book()
        raise CannotMove("no_worker")

    async def _resume_on(self, booking: Booking) -> Resumed | None:
        """None if that worker cannot be reached."""
        if (sequel := await self._sequel(booking.worker)) is None:
            return None
        seam, attempt = sequel.seam, self.attempt
        if sequel.plan is None:
            attempt.reply = UNSENT
            attempt.finish("cancelled")
            return Resumed(attempt, None, seam, seam.end(Chunk({}, finish_reason="length")))
        self._booker.plan = sequel.plan
        self._request.attempts += 1
        try:
            result = await self._movers.dispatcher.send(
                self._booker, booking, self._request.attempts - 1
            )
        except RefusalError:
            raise CannotMove("no_worker") from None
        if isinstance(result, Silence):
            if not result.refused:
                self._failed.add(result.booking.worker.id)
            if len(self._failed) >= MOST_FAILED:
                raise CannotMove("failed_again")
            return None
        try:
            return Resumed(attempt, result, seam, await _first_events(result, seam))
        except BaseException as error:
            if isinstance(error, CannotMove) and error.obstacle == "failed_again":
                self._failed.add(result.booking.worker.id)
            result.response.release()
            raise

    async def _sequel(self, worker: Worker) -> Sequel | None:
        movers, plan = self._movers, self._plan
        client = EngineClient(movers.client, worker.spec, _TOKENIZE_SECS)
        try:
            async with self._splice() as splice:
                self._overlap = overlap = overlap_for(splice) if self._may_overlap else ""
                with trio.fail_after(_TOKENIZE_SECS):
                    if worker.transport == "http":
                        sequel = await sequel_over_http(worker, client, plan, splice, overlap)
                    else:
                        pools = movers.core.fleet.value.models[plan.routing.model]
                        grpc = movers.planner.grpc
                        sequel = await sequel_over_grpc(worker, grpc, pools, plan, splice, overlap)
            sequel.seam.note_cached(self._request.predicted_cached_tokens or 0)
            return sequel
        except (Declined, NotOffered, RefusalError, UnknownShape, *ODD_SHAPE):
            raise CannotMove("unproven") from None
        except (ProbeFailed, trio.TooSlowError):
            return None


async def _first_events(answer: Answer, seam: Seam) -> bytes:
    if answer.status != 200 or not answer.streamed:
        raise CannotMove("failed_again" if answer.status in FAULTS else "refused")
    response = answer.response
    try:
        while not (events := seam.feed(response.take())) and not (seam.has_begun or seam.fault):
            if response.complete:
                raise HttpError("the stream ended before its last event")
            await response.fill(1)
    except HttpError:
        raise CannotMove("failed_again") from None
    if not seam.has_begun:
        raise CannotMove("failed_again" if seam.has_failed else "unproven")
    return events
