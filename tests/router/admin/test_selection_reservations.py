"""The state of the selection API's actor, with no I/O."""

from functools import partial
from types import SimpleNamespace

from actors import reservations
from actors.reservations import Reservations
from messages.routing import Leg, Prompt, Request
from messages.selection import Abandoned, Claim, Done, Recall, Remember, Report, Reserved, Selection


class Attempt:
    def __init__(self):
        self.booking = SimpleNamespace(attempt=id(self))

    def first_token(self):
        pass

    def finish(self, outcome):
        self.booking = None


def asked(state, question, now=0):
    heard = []
    state.handle(question(SimpleNamespace(send_nowait=heard.append)), now)
    return heard[0]


def reserve(state, name, now=0):
    attempt = Attempt()
    assert asked(state, partial(Claim, name, attempt)) == Done()
    state.handle(Reserved(name, attempt), now)
    return attempt


def remember(state, name, keys=0):
    request = Request(id=name, model="m", prompt=Prompt(tokens=1, rough=[1] * keys))
    state.handle(Remember(name, Selection(request, Leg(), "default")), 0)


def remembered(state, names):
    return [n for n in names if isinstance(asked(state, partial(Recall, n)), Selection)]


def test_a_report_renews_a_reservation():
    state = Reservations()
    touched, idle = reserve(state, "a"), reserve(state, "b", now=1)
    asked(state, partial(Report, "a", "prefill_complete", None, None), now=9)
    assert state.expire(10, ttl_secs=10) == 11
    assert state.expire(11, ttl_secs=10) == 19
    assert touched.booking and not idle.booking


def test_a_late_or_refused_attempt_cannot_touch_its_successor():
    state, first, refused = Reservations(), Attempt(), Attempt()
    asked(state, partial(Claim, "a", first))
    assert asked(state, partial(Claim, "a", refused)) == "reservation_exists"
    state.handle(Abandoned("a", refused), 0)
    state.handle(Reserved("a", refused), 0)
    assert refused.booking is None
    assert asked(state, partial(Claim, "a", Attempt())) == "reservation_exists"


def test_reservations_are_bounded(monkeypatch):
    monkeypatch.setattr(reservations, "MAX_RESERVATIONS", 2)
    state = Reservations()
    reserve(state, "a")
    asked(state, partial(Claim, "b", Attempt()))
    assert asked(state, partial(Claim, "c", Attempt())) == "too_many_reservations"


def test_selections_are_bounded_by_number_size_and_age(monkeypatch):
    monkeypatch.setattr(reservations, "MAX_SELECTIONS", 3)
    monkeypatch.setattr(reservations, "MAX_SELECTION_KEYS", 10)
    state = Reservations()
    for name in "abcd":
        remember(state, name, keys=2)
    assert remembered(state, "abcde") == ["b", "c", "d"]
    remember(state, "e", keys=8)
    assert remembered(state, "abcde") == ["d", "e"]
    state.expire(120, ttl_secs=300)
    assert remembered(state, "abcde") == []
