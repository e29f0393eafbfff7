"""The caller's side of routing: ask for a worker, report on it, and always release it."""

from collections.abc import Callable, Iterator
from itertools import count
from types import TracebackType
from typing import Self

import trio
from msgspec.structs import replace

from actors.runtime.replies import Answers
from actors.runtime.snapshots import Published
from messages.address import Address
from messages.fleet import Fleet, Worker
from messages.inboxes import SelectorInbox
from messages.routing import (
    Announced,
    Blamed,
    BookedWork,
    Booking,
    Finished,
    FirstToken,
    Leg,
    Outcome,
    Progress,
    Queued,
    Refusal,
    Request,
    ResponseStored,
    Route,
    Usage,
)

_INDEXER_DEADLINE_SECS = 0.25
_SELECTOR_DEADLINE_SECS = 2.0
_ASKS = 6
_REGULAR = Leg()

_ids = count(1)


class Caller:
    """The open attempts of one actor, so that it can announce them to a new selector."""

    def __init__(
        self, fleet: Published[Fleet], selector: Address[SelectorInbox], ids: Iterator[int] = _ids
    ) -> None:
        self.ids = ids  # never the same in two of a daemon's processes
        self.fleet = fleet
        self.selector = selector
        self.open: set[Attempt] = set()

    def adopt(self, booking: Booking) -> "Attempt":
        """Take on a booking that another caller has handed over."""
        self.open.add(attempt := Attempt(self))
        attempt.id, attempt.booking = booking.attempt, booking
        return attempt

    def announce(self) -> None:
        announced = Announced([], [])
        for attempt in self.open:
            if booked := attempt.booked:
                waits = booked.streamed and not attempt.prefilled
                (announced.prefilling if waits else announced.decoding).append(booked)
        self.selector.deliver(announced)


class Attempt:
    """One booking of one worker. Leaving the `with` block releases it, even when cancelled."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._selector = caller.selector
        self._answers: Answers[Booking | Refusal | Queued] | None = None
        self._tenant = ""
        self.id = 0  # 0 while there is nothing to release
        self.booking: Booking | None = None
        self.prefilled = False
        self.reply: str | None = None  # these three as in `Finished`
        self.bad_request = False
        self.silent_secs = 0.0
        self.queued: Queued | None = None  # while it waits in the selector's queue
        self.waited = False  # whether the last `select` did
        self.on_wait: Callable[[Queued | None], None] | None = None  # told of changes to that

    @property
    def booked(self) -> BookedWork | None:
        """Also of a booking that has arrived and is still unread."""
        answers = self._answers.unread if self._answers else [self.booking]
        return next((each.booked for each in answers if isinstance(each, Booking)), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self.id:
            self.finish("cancelled")

    async def select(self, request: Request, leg: Leg = _REGULAR) -> Booking | Refusal:
        """Wait for a worker, going round an indexer that is late and a selector that crashed."""
        use_indexer, self._tenant, self.waited = True, request.tenant, False
        for _ in range(_ASKS):
            self.id = next(self._caller.ids)
            answers: Answers[Booking | Refusal | Queued] = Answers()
            self._answers = answers
            self._caller.open.add(self)
            if not (patience := self._post(Route(self.id, request, leg, answers), use_indexer)):
                break
            use_indexer = False
            while await answers.arrive(patience):
                answer = answers.unread.pop(0)
                if not isinstance(answer, Queued):
                    return self._settle(answer, leg)
                # Only a crash of the selector loses it now, so the indexer is not to blame.
                self.waited = True
                self._note_wait(answer)
                use_indexer, patience = True, answer.max_wait_secs + _SELECTOR_DEADLINE_SECS
            self.finish("cancelled")
        return Refusal("router_unavailable", "The router's selector is not answering.")

    def _post(self, route: Route, use_indexer: bool) -> float | None:
        """To the model's indexer, which passes it on to the selector, or else straight there.

        Either way, the selector answers. Gives the seconds to wait for that, or None if it is full.
        """
        pools = self._caller.fleet.value.models.get(route.request.model)
        if indexer := pools and pools.indexer:
            if use_indexer and indexer.queries.offer(route):
                return _INDEXER_DEADLINE_SECS + indexer.remote_secs
            route = replace(route, skipped_indexer=True)
        return _SELECTOR_DEADLINE_SECS if self._selector.offer(route) else None

    def _settle(self, answer: Booking | Refusal, leg: Leg) -> Booking | Refusal:
        self._answers = None
        if self.queued:
            self._note_wait(None)
        if isinstance(answer, Booking) and leg.books:
            self.booking = answer
        else:
            self.forget()
        return answer

    def _note_wait(self, queued: Queued | None) -> None:
        self.queued = queued
        if self.on_wait:
            self.on_wait(queued)

    def first_token(self) -> None:
        if self.booking:
            self.prefilled = True
            self._selector.deliver(FirstToken(self.id, trio.current_time()))

    def progress(self, output_tokens: int, decay: float | None = None) -> None:
        if self.booking:
            self._selector.offer(Progress(self.id, output_tokens, decay))

    def response_stored(self, response_id: str) -> None:
        if booking := self.booking:
            stored = ResponseStored(response_id, self._tenant, booking.worker.id, booking.rank)
            self._selector.deliver(stored)

    def blame(self, worker: Worker, *, proven: bool) -> None:
        """Count an error response, whose attempt was finished as "declined", against a worker."""
        worker.tracker.offer(Blamed(proven, trio.current_time()))

    def finish(self, outcome: Outcome, usage: Usage | None = None) -> None:
        """Release the booking. Only the first call counts."""
        if not self.id:
            return
        if self._answers is not None:
            self._answers.close()  # the selector cannot book from now on, but it may have
        now = trio.current_time()
        self._selector.deliver(
            Finished(self.id, outcome, now, usage, self.reply, self.bad_request, self.silent_secs)
        )
        self.forget()

    def forget(self) -> None:
        """Without releasing its booking, if it has one: another caller may adopt that."""
        self._caller.open.discard(self)
        if self.queued:
            self._note_wait(None)
        self.id, self.booking, self._answers, self.prefilled = 0, None, None, False
        self.reply, self.bad_request, self.silent_secs = None, False, 0.0
