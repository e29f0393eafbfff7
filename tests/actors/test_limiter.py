import pytest

from actors.limiter import Limits
from messages.config import ClientKey


def limits_for(**settings):
    limits = Limits()
    limits.configure((ClientKey(name="a", key="k", **settings),))
    return limits


def test_a_burst_is_paid_back_at_the_rate_and_never_saved_up():
    limits = limits_for(requests_per_second=2, burst=3)
    for now in (0, 100):
        assert [limits.enter(n, "a", now) for n in range(3)] == [None] * 3
        assert limits.enter(3, "a", now + 0.1).retry_after_secs == pytest.approx(0.4)
        assert limits.enter(4, "a", now + 0.5) is None
        assert limits.enter(5, "a", now + 0.5).code == "rate_limit_exceeded"


def test_a_slow_rate_still_admits_one():
    limits = limits_for(requests_per_second=0.1)
    assert [limits.enter(1, "a", now) is None for now in (0, 9, 10)] == [True, False, True]


def test_only_an_admitted_ticket_frees_a_slot_and_a_reload_keeps_the_count():
    limits = limits_for(max_concurrent_requests=1)
    assert limits.enter(1, "a", 0) is None
    assert limits.enter(2, "a", 0)
    limits.leave(2, "a")
    limits.configure((ClientKey(name="a", key="rotated", max_concurrent_requests=1),))
    assert limits.enter(3, "a", 0).code == "concurrency_limit_exceeded"
    limits.leave(1, "a")
    assert limits.enter(4, "a", 0) is None
