"""The state of the selection API's actor, with no I/O."""

from functools import partial
from types import SimpleNamespace

from actors import reservations
from actors.attempt import Caller
from actors.reservations import Reservations
from messages.routing import Booking, Finished, Leg, Prompt, Request
from messages.selection import (
    Abandoned,
    Claim,
    Done,
    RecallSelection,
    Remember,
    ReportProgress,
    Reserved,
    Selection,
)


class Released(list):
    """Stands for the selector, and lists the attempts that were released."""

    def deliver(self, message):
        if isinstance(message, Finished):
            self.append(message.attempt)


def start():
    return Reservations(Caller(None, released := Released())), released


def booking(attempt):
    return Booking(attempt=attempt, worker=None, rank=0, cached_tokens=0, credited_tokens=0)


def asked(state, question, now=0):
    heard = []
    state.handle(question(SimpleNamespace(send_nowait=heard.append)), now)
    return heard[0]


def reserve(state, name, ticket, now=0):
    assert asked(state, partial(Claim, name, ticket)) == Done()
    state.handle(Reserved(name, ticket, booking(ticket)), now)


def remember(state, name, keys=0):
    request = Request(id=name, model="m", prompt=Prompt(tokens=1, rough=[1] * keys))
    state.handle(Remember(name, Selection(request, Leg(), "default")), 0)


def remembered(state, names):
    return [n for n in names if isinstance(asked(state, partial(RecallSelection, n)), Selection)]


async def test_a_report_renews_a_reservation():
    state, released = start()
    reserve(state, "a", 1)
    reserve(state, "b", 2, now=1)
    asked(state, partial(ReportProgress, "a", "prefill_complete", None, None), now=9)
    assert state.expire(10, ttl_secs=10) == 11
    assert state.expire(11, ttl_secs=10) == 19
    assert released == [2]


async def test_a_late_or_refused_attempt_cannot_touch_its_successor():
    (state, released), first, refused = start(), 1, 2
    asked(state, partial(Claim, "a", first))
    assert asked(state, partial(Claim, "a", refused)) == "reservation_exists"
    state.handle(Abandoned("a", refused), 0)
    state.handle(Reserved("a", refused, booking(refused)), 0)
    assert released == [refused]
    assert asked(state, partial(Claim, "a", 3)) == "reservation_exists"


def test_reservations_are_bounded(monkeypatch):
    monkeypatch.setattr(reservations, "MAX_RESERVATIONS", 2)
    state, _ = start()
    reserve(state, "a", 1)
    asked(state, partial(Claim, "b", 3))
    assert asked(state, partial(Claim, "c", 3)) == "too_many_reservations"


def test_selections_are_bounded_by_number_size_and_age(monkeypatch):
    monkeypatch.setattr(reservations, "MAX_SELECTIONS", 3)
    monkeypatch.setattr(reservations, "MAX_SELECTION_KEYS", 10)
    state, _ = start()
    for name in "abcd":
        remember(state, name, keys=2)
    assert remembered(state, "abcde") == ["b", "c", "d"]
    remember(state, "e", keys=7)
    assert remembered(state, "abcde") == ["d", "e"]
    state.expire(120, ttl_secs=300)
    assert remembered(state, "abcde") == []
