"""Keeps the selection API's bookings, and its unbooked selections, between a caller's requests."""

import math
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from typing import assert_never

import trio
from cachetools import TTLCache

from actors.attempt import Attempt, Caller
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import answer
from actors.runtime.snapshots import Published
from actors.runtime.told_time import ToldTime
from messages.config import Config
from messages.inboxes import ReservationsInbox
from messages.routing import DEFAULT_BLOCK_SIZE, Announce, Booking
from messages.selection import (
    Abandoned,
    Claim,
    Done,
    InspectOutput,
    Problem,
    RecallSelection,
    Remember,
    ReportProgress,
    Reserved,
    Selection,
)

MAX_RESERVATIONS = 65536
MAX_SELECTIONS = 4096
MAX_SELECTION_KEYS = 2_000_000  # about 80 MB
SELECTION_TTL_SECS = 120.0


@dataclass(slots=True)
class _Reservation:
    attempt: Attempt
    booking: Booking
    touched_at: float
    output_blocks: int = 0
    decay: float = 1.0


class Reservations:
    """No I/O. The reservations are in the order in which they expire."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._claims: dict[str, int] = {}  # tickets
        self._reserved: OrderedDict[str, _Reservation] = OrderedDict()
        self._time = ToldTime()
        self._selections = TTLCache[str, Selection](
            MAX_SELECTION_KEYS, SELECTION_TTL_SECS, self._time, _room_for
        )

    def handle(self, message: ReservationsInbox, now: float) -> None:
        self._time.now = now
        match message:
            case Remember():
                self._selections[message.id] = message.selection
            case RecallSelection():
                known = self._selections.get(message.id)
                answer(message.reply, known or "selection_not_found")
            case Claim():
                answer(message.reply, self._claim(message))
            case Reserved():
                self._adopt(message, now)
            case Abandoned():
                if self._claims.get(message.id) == message.ticket:
                    del self._claims[message.id]
            case ReportProgress():
                answer(message.reply, self._report(message, now))
            case InspectOutput():
                blocks = defaultdict[tuple[int, int], float](float)
                for each in self._reserved.values():
                    target = each.booking.worker.id, each.booking.rank
                    blocks[target] += each.output_blocks * each.decay
                answer(message.reply, dict(blocks))
            case Announce():
                self._caller.announce()
            case _:
                assert_never(message)

    def expire(self, now: float, ttl_secs: float) -> float:
        """Returns when the next reservation is due."""
        self._time.now = now
        self._selections.expire()
        while self._reserved:
            oldest = next(iter(self._reserved.values()))
            if oldest.touched_at + ttl_secs > now:
                return oldest.touched_at + ttl_secs
            self._reserved.popitem(last=False)[1].attempt.finish("cancelled")
        return math.inf

    def _claim(self, claim: Claim) -> Done | Problem:
        if claim.id in self._claims or claim.id in self._reserved:
            return "reservation_exists"
        if len(self._claims) + len(self._reserved) >= MAX_RESERVATIONS:
            return "too_many_reservations"
        self._claims[claim.id] = claim.ticket
        return Done()

    def _adopt(self, message: Reserved, now: float) -> None:
        attempt, ticket = self._caller.adopt(message.booking), message.ticket
        # A claim is lost in a restart, and by then its id may be another caller's.
        if message.id in self._reserved or self._claims.get(message.id, ticket) != ticket:
            attempt.finish("cancelled")
            return
        self._claims.pop(message.id, None)
        self._selections.pop(message.id, None)
        self._reserved[message.id] = _Reservation(attempt, message.booking, now)

    def _report(self, report: ReportProgress, now: float) -> Done | Problem:
        if (reservation := self._reserved.get(report.id)) is None:
            return "reservation_not_found"
        if report.attempt not in (None, reservation.booking.attempt):
            return "stale_attempt"
        reservation.touched_at = now
        self._reserved.move_to_end(report.id)
        match report.event:
            case "prefill_complete":
                reservation.attempt.first_token()
            case "output_block":
                reservation.output_blocks += 1
                if report.decay is not None:
                    reservation.decay = report.decay
                size = reservation.booking.worker.facts.block_size or DEFAULT_BLOCK_SIZE
                reservation.attempt.progress(reservation.output_blocks * size, report.decay)
            case "free":
                # It says nothing of how the worker did, so it must not move the breaker.
                self._reserved.pop(report.id).attempt.finish("cancelled")
        return Done()


def _room_for(selection: Selection) -> int:
    """Its keys, but never so few that more than `MAX_SELECTIONS` would fit."""
    prompt = selection.request.prompt
    keys = len(prompt.rough) + sum(map(len, prompt.chains.values()))
    return min(max(keys, MAX_SELECTION_KEYS // MAX_SELECTIONS), MAX_SELECTION_KEYS)


async def run_reservations(
    inbox: Mailbox[ReservationsInbox], config: Published[Config], caller: Caller
) -> None:
    reservations = Reservations(caller)
    try:
        while True:
            due = reservations.expire(trio.current_time(), config.value.reservation_ttl_secs)
            with trio.move_on_at(due):
                for message in await inbox.batch():
                    reservations.handle(message, trio.current_time())
    finally:
        reservations.expire(math.inf, 0)  # a successor could never free them
