"""Decides whether one stream moves, and notes each try in its request."""

from collections.abc import Awaitable, Callable

import trio

from messages.fleet import Worker
from messages.requests import Move, MoveCause
from messages.routing import Booking
from router.apis.splices.splice import CannotMove
from router.gateway.move.kept import Kept
from router.gateway.move.relocation import MOST_FAILED, Movers, Relocation, Resumed
from router.gateway.relay.keep_alive import KeepAlive
from router.gateway.request import OpenRequest

_MOST_TRIES = 16  # that found a second worker
_PASSING = ("no_worker", "refused", "failed_again")  # obstacles that may be gone next time
_ASK_AGAIN_SECS = 5.0

# Relays the stream until the booking that it is given has come. False if the stream ended first.
Meanwhile = Callable[[Callable[[], Awaitable[None]]], Awaitable[bool]]


class Mover:
    def __init__(self, movers: Movers, request: OpenRequest, kept: Kept) -> None:
        self._movers, self._request, self.kept = movers, request, kept
        self._failed: set[int] = set()  # the workers that failed while they had this request
        self._tries = 0
        self._declined_at: float | None = None

    def is_worth_asking(self) -> bool:
        """Orders to move are repeated, but a lasting obstacle is met only once."""
        if self._declined_at is None:
            return True
        is_due = trio.current_time() > self._declined_at + _ASK_AGAIN_SECS
        return is_due and self.kept.plan is not None

    async def after_break(self, left: Worker, cause: MoveCause) -> Resumed | None:
        return await self._move(left, cause, None)

    async def while_flowing(
        self, left: Worker, cause: MoveCause, meanwhile: Meanwhile
    ) -> Resumed | None:
        """The first worker goes on until a second is booked, and is only paused after that."""
        return await self._move(left, cause, meanwhile)

    async def _move(
        self, left: Worker, cause: MoveCause, meanwhile: Meanwhile | None
    ) -> Resumed | None:
        request, booking = self._request, None
        if cause != "drain":
            self._failed.add(left.id)
        try:
            with Relocation(
                self._movers, request, self.kept, left, cause, self._failed
            ) as relocation:
                if meanwhile and not (booking := await _booked(relocation, meanwhile)):
                    return None
                stopped_at = trio.current_time()
                resumed = await self._resume(relocation, booking)
        except CannotMove as declined:
            self._note(Move(cause=cause, left=left.url, obstacle=declined.obstacle))
            self._declined_at = trio.current_time()
            is_lasting = declined.obstacle not in _PASSING or len(self._failed) >= MOST_FAILED
            if self.kept.plan and is_lasting:
                self.kept.give_up(declined.obstacle)
            return None
        to, gap = resumed.answer and resumed.answer.booking.worker, trio.current_time() - stopped_at
        self._note(
            Move(cause=cause, left=left.url, to=to.url if to else None, gap_secs=round(gap, 6))
        )
        self._declined_at = None
        return resumed

    async def _resume(self, relocation: Relocation, booking: Booking | None) -> Resumed:
        request, exchange = self._request, self._request.exchange
        event = request.endpoint.api.keep_alive(exchange.headers)
        keep_alive = KeepAlive(exchange, request.id, event)
        relocation.attempt.on_wait = request.attempt.on_wait
        try:
            return await relocation.resume(booking or await relocation.book())
        finally:
            with trio.move_on_after(_ASK_AGAIN_SECS, shield=True):
                await keep_alive.finish()

    def _note(self, move: Move) -> None:
        moves = self._request.moves
        if not (move.obstacle and moves and moves[-1] == move):
            self._request.moves = (*moves, move)
        self._tries += move.obstacle != "no_worker"
        if self._tries >= _MOST_TRIES and self.kept.plan:
            self.kept.give_up("failed_again")


async def _booked(relocation: Relocation, meanwhile: Meanwhile) -> Booking | None:
    found: list[Booking | CannotMove] = []

    async def book() -> None:
        try:
            found.append(await relocation.book())
        except CannotMove as declined:
            found.append(declined)

    if not await meanwhile(book):
        return None
    if isinstance(found[0], CannotMove):
        raise found[0]
    return found[0]
