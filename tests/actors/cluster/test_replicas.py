import random

import msgspec
import pytest

from actors.cluster import ReplicaRoll
from messages.cluster import MAX_REPLICAS, Batch, Opened, Summary

BOOKING = Opened(1, 0.0, "http://w", 0, "m", 10, 10, 0.1, True, False, True)


def message(at=0.0, items=(), replica=2, name="b", key="key"):
    return ReplicaRoll(replica, name, key).write(Batch(0, at, list(items)))


def states(replicas, now):
    return [(each.name, each.state) for each in replicas.statuses(now)]


@pytest.fixture
def ours():
    return ReplicaRoll(1, "a", "key")


def test_lag_and_times_need_no_common_clock(ours):
    assert ours.read(message(100.0, replica=1, name="a"), 100.002) is None
    ours.read(message(9000.0), 100.01)
    late = ours.read(message(9001.0, [Summary([BOOKING])]), 101.51)
    assert late.batch.at + late.offset == pytest.approx(101.01, abs=0.002)
    own, other = ours.statuses(101.6)
    assert (own.is_self, own.lag_secs) == (True, 0.002)
    assert (other.is_self, other.in_flight) == (False, 1)
    assert other.lag_secs == pytest.approx(0.5, abs=0.005)


def test_a_message_that_was_overtaken_is_dropped(ours):
    assert ours.read(message(5.0), 1.0) and not ours.read(message(4.0), 1.1)


def test_a_silent_replica_is_listed_until_it_restarts_or_a_minute_passes(ours):
    ours.read(message(), 0.0)
    ours.read(message(replica=3, name="c"), 0.0)
    assert states(ours, 5.0) == [("b", "silent"), ("c", "silent")]
    ours.read(message(replica=4), 6.0)
    assert states(ours, 6.0) == [("b", "live"), ("c", "silent")]
    assert states(ours, 70.0) == []


def test_another_key_or_version_is_shown_and_not_mixed(ours):
    future = msgspec.msgpack.encode([2, 3, "c", "key", {"any": "thing"}, "more"])
    assert not ours.read(message(key="other"), 0.0) and not ours.read(future, 0.0)
    assert states(ours, 1.0) == [("b", "key_mismatch"), ("c", "version_mismatch")]
    assert ours.skipped == 2


def test_garbage_is_counted_and_skipped(ours):
    not_a_number = msgspec.structs.replace(BOOKING, work=float("nan"))
    negative = msgspec.structs.replace(BOOKING, prompt_tokens=-1)
    garbage = [b"", b"hello", b"\x91" * 10**5, message(items=[not_a_number])]
    garbage += [message(items=[negative]), message()[:-1]]
    assert not any(ours.read(each, 0.0) for each in garbage)
    assert ours.skipped == len(garbage)
    chance = random.Random(0)
    for _ in range(3000):
        damaged = bytearray(message(items=[BOOKING]))
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        ours.read(bytes(damaged), 0.0)
    assert ours.read(message(replica=10**6), 1.0)
    assert len(ours.statuses(1.0)) <= MAX_REPLICAS
