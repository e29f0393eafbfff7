"""The caller's side of routing: ask for a worker, report on it, and always release it."""

from itertools import count
from types import TracebackType
from typing import Any, Self

import trio
from msgspec.structs import replace

from actors.mailbox import Answers, Published
from messages.address import Address
from messages.fleet import Fleet, Worker
from messages.routing import (
    Blamed,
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

_attempt_ids = count(1)


class Attempt:
    """One booking of one worker. Leaving the `with` block releases it, even when cancelled."""

    __slots__ = ("_answers", "_fleet", "_selector", "_tenant", "booking", "id")

    def __init__(self, fleet: Published[Fleet], selector: Address[Any]) -> None:
        self._fleet = fleet
        self._selector = selector
        self._answers: Answers[Booking | Refusal | Queued] | None = None
        self._tenant = ""
        self.id = 0  # 0 while there is nothing to release
        self.booking: Booking | None = None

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
        use_indexer, self._tenant = True, request.tenant
        for _ in range(_ASKS):
            self.id = next(_attempt_ids)
            answers: Answers[Booking | Refusal | Queued] = Answers()
            self._answers = answers
            route = Route(self.id, request, leg, answers)
            pools = self._fleet.value.models.get(request.model)
            indexer = pools and pools.indexer
            if use_indexer and indexer and indexer.queries.offer(route):
                patience = _INDEXER_DEADLINE_SECS
            elif self._selector.offer(replace(route, skipped_indexer=True) if indexer else route):
                patience = _SELECTOR_DEADLINE_SECS
            else:
                break
            use_indexer = False
            while await answers.arrive(patience):
                answer = answers.unread.pop(0)
                if isinstance(answer, Queued):
                    # Only a crash of the selector loses it now, so the indexer is not to blame.
                    use_indexer, patience = True, answer.max_wait_secs + _SELECTOR_DEADLINE_SECS
                    continue
                self._answers = None
                if isinstance(answer, Booking) and leg.books:
                    self.booking = answer
                else:
                    self.id = 0
                return answer
            self.finish("cancelled")
        return Refusal("router_unavailable", "The router's selector is not answering.")

    def first_token(self) -> None:
        if self.booking:
            self._selector.deliver(FirstToken(self.id, self.booking.worker.id, trio.current_time()))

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
            for unread in self._answers.unread:
                if isinstance(unread, Booking):
                    self.booking = unread
        worker_id = self.booking.worker.id if self.booking else None
        self._selector.deliver(Finished(self.id, worker_id, outcome, trio.current_time(), usage))
        self.id, self.booking, self._answers = 0, None, None
