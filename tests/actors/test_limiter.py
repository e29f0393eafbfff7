import random

import pytest

from actors.limiter import KeyAccounts
from actors.limiter.sharing import PATIENCE_SECS, SharedLimits
from messages.cluster import SILENCE_SECS, HeardOfKeys
from messages.config import ClientKey
from messages.limits import Enter, Leave, Reserve


def limits_for(**settings):
    limits = KeyAccounts()
    limits.configure((ClientKey(name="a", key="k", **settings),), 0)
    return limits


def enter(ticket):
    return Enter(ticket, "a", None)


def reserve(ticket, tokens):
    return Reserve(ticket, "a", tokens, None)


def test_a_burst_is_paid_back_at_the_rate_and_never_saved_up():
    limits = limits_for(requests_per_second=2, burst=3)
    for now in (0, 100):
        assert [limits.admit(enter(n), now) for n in range(3)] == [None] * 3
        assert limits.admit(enter(3), now + 0.1).retry_after_secs == pytest.approx(0.4)
        assert limits.admit(enter(4), now + 0.5) is None
        assert limits.admit(enter(5), now + 0.5).code == "rate_limit_exceeded"


def test_a_slow_rate_still_admits_one():
    limits = limits_for(requests_per_second=0.1)
    assert [limits.admit(enter(1), now) is None for now in (0, 9, 10)] == [True, False, True]


@pytest.mark.parametrize(
    ("reloads", "wait_secs"),
    [([(3600, 60)], None), ([(30, 60)], 2940), ([(1, None), (2, 60)], None)],
)
def test_a_lower_limit_brings_back_no_debt_that_was_paid(reloads, wait_secs):
    limits = limits_for(tokens_per_minute=6000)
    limits.leave(Leave(1, "a", 6000), 0)
    for now, most in reloads:
        limits.configure((ClientKey(name="a", key="k", tokens_per_minute=most),), now)
    limited = limits.admit(enter(2), now)
    assert (limited and limited.retry_after_secs) == wait_secs


def test_only_an_admitted_ticket_frees_a_slot_and_a_reload_keeps_the_count():
    limits = limits_for(max_concurrent_requests=1)
    assert limits.admit(enter(1), 0) is None
    assert limits.admit(enter(2), 0)
    limits.leave(Leave(2, "a"), 0)
    limits.configure((ClientKey(name="a", key="rotated", max_concurrent_requests=1),), 0)
    assert limits.admit(enter(3), 0).code == "concurrency_limit_exceeded"
    limits.leave(Leave(1, "a"), 0)
    assert limits.admit(enter(4), 0) is None


def test_reserved_tokens_stay_taken_until_the_real_count_replaces_them():
    limits = limits_for(tokens_per_minute=600)
    assert [limits.admit(reserve(n, 400), 0) is None for n in range(3)] == [True, True, False]
    assert "reserved 800" in limits.admit(enter(3), 1000).message
    limits.leave(Leave(0, "a", 10), 1000)
    assert limits.admit(reserve(4, 400), 1000) is None


def test_tokens_used_beyond_the_limit_are_paid_back_first():
    limits = limits_for(tokens_per_minute=600)
    assert limits.admit(reserve(1, 10), 0) is None
    limits.leave(Leave(1, "a", 1800), 0)
    refusal = limits.admit(enter(2), 0)
    assert (refusal.code, refusal.retry_after_secs) == ("token_limit_exceeded", 120)
    assert limits.admit(enter(3), 119) and limits.admit(enter(4), 121) is None


def test_a_request_whose_process_died_costs_what_it_reserved():
    limits = limits_for(tokens_per_minute=600)
    limits.admit(reserve(1, 900), 0)
    limits.leave(Leave(1, "a"), 0)
    assert limits.admit(enter(2), 0).retry_after_secs == 30


class Replica:
    """Its `unread` messages are in the store's order, which is the same for all."""

    def __init__(self, replicas, **settings):
        self.limits = limits_for(**settings)
        self.shared = SharedLimits(self.limits, seed=7)
        self.shared.configure((self.limits.accounts["a"].key,))
        self.unread, self.admitted, self._replicas = [], 0, replicas
        replicas.append(self)

    def publish(self, now=0):
        if report := self.shared.report(now):
            for each in self._replicas:
                each.unread.append(HeardOfKeys(None if each is self else id(self), report))

    def read(self, now=0):
        if self.unread:
            for claim in self.shared.hear(self.unread.pop(0), now):
                self.admitted += self.limits.admit(claim, now) is None


@pytest.mark.parametrize(
    ("settings", "claim"),
    [
        ({"max_concurrent_requests": 5}, enter),
        ({"requests_per_second": 5}, enter),
        ({"tokens_per_minute": 500}, lambda ticket: reserve(ticket, 100)),
    ],
)
def test_however_messages_are_delayed_replicas_admit_no_more_than_one_would(settings, claim):
    for seed in range(200):
        chance, replicas = random.Random(seed), []
        for _ in range(3):
            Replica(replicas, **settings)
        for ticket in range(600):
            replica, step = chance.choice(replicas), chance.random()
            if step < 0.2:
                replica.shared.claim(claim(ticket), 0)
            elif step < 0.4:
                replica.publish()
            else:
                replica.read()
        assert sum(each.admitted for each in replicas) == 5, seed


def test_a_new_replica_learns_the_debt_and_hearing_it_again_adds_nothing():
    replicas = []
    old = Replica(replicas, tokens_per_minute=600)
    old.limits.leave(Leave(1, "a", 6000), 0)
    old.publish()
    new = Replica(replicas, tokens_per_minute=600)
    for now in range(1, 100):
        for each in replicas:
            each.publish(now)
        while old.unread or new.unread:
            old.read(now + 0.3), new.read(now + 0.3)
    waits = [each.limits.admit(enter(2), 100).retry_after_secs for each in replicas]
    assert waits == [pytest.approx(440, abs=1)] * 2


@pytest.mark.parametrize(("store_is_up", "after"), [(True, SILENCE_SECS), (False, 1)])
def test_what_an_unheard_replica_holds_is_forgotten(store_is_up, after):
    replicas = []
    gone, left = (Replica(replicas, max_concurrent_requests=1) for _ in range(2))
    gone.limits.admit(enter(1), 0)
    gone.publish()
    left.read()
    assert left.shared.claim(enter(2), 0).code == "concurrency_limit_exceeded"
    left.shared.overdue(after, store_is_up)
    assert left.shared.claim(enter(3), after) is None
    assert left.shared.overdue(after + PATIENCE_SECS, True) == [enter(3)]
