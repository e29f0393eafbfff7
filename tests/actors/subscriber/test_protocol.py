"""Ordering on both legs, without sockets: engine batches in, and feed updates out."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.msgpack import encode

from actors.runtime.failure import ActorFailure
from actors.subscriber.feed import Follower, key_fingerprint
from actors.subscriber.normaliser import Normaliser
from actors.subscriber.sequence import Sequencer
from actors.subscriber.websocket import FeedChecker
from messages.cache import Cleared, Stored
from messages.feed import PublisherStatus, Update
from tests.actors.subscriber.support import Held, batch, keys, removed, stored

LIVE = PublisherStatus(state="live")
HELLO = {"type": "hello", "version": 1, "key_fingerprint": key_fingerprint(0), "heartbeat_secs": 1}


@pytest.mark.parametrize(
    ("arrivals", "kept", "gaps", "incomplete"),
    [
        ([(0, 1), (1, 2), (1, 2), (2, 3), (1, 2)], [1, 2, 3], 0, False),
        ([(0, 1), (1, 2), (0, 3)], [3], 0, False),
        ([(0, 1), (0, 2)], [2], 0, False),
        ([(0, 1), (1, 2), (2, 3), (1, 4)], [4], 0, True),
        ([(500, 1), (501, 2)], [1, 2], 0, True),
        ([(500, 1), (3, 2)], [2], 0, True),
        ([(0, 1), (2, 2), (3, 3)], [2, 3], 1, True),
    ],
)
def test_repeats_restarts_and_gaps(arrivals, kept, gaps, incomplete):
    sequencer, held = Sequencer(Normaliser(0)), Held()
    for seq, block in arrivals:
        payload = batch(stored([block], [block, block]))
        held.apply(sequencer.notice_live(seq, payload) + sequencer.apply(seq, payload))
    assert held.on() == {keys([block, block])[0] for block in kept}
    assert (sequencer.gaps, sequencer.normaliser.incomplete) == (gaps, incomplete)


def test_live_batches_that_a_replay_overtook_are_no_restart():
    sequencer = Sequencer(Normaliser(0))
    payloads = [batch(stored([n], [n, n])) for n in range(100)]
    for seq, payload in enumerate(payloads):
        assert sequencer.apply(seq, payload)
    for seq, payload in enumerate(payloads):
        assert sequencer.notice_live(seq, payload) + sequencer.apply(seq, payload) == []


def test_a_flush_makes_a_rank_complete_again():
    sequencer = Sequencer(Normaliser(0))
    assert sequencer.apply(9, batch({"type": "AllBlocksCleared"}))[-1] == Cleared(0)
    assert not sequencer.normaliser.incomplete


actions = st.sampled_from(["store", "store", "remove", "take", "take", "clear", "resynchronise"])


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.tuples(actions, st.integers(0, 5)), max_size=50), st.integers(10, 100))
def test_a_follower_of_any_speed_ends_with_what_is_held(steps, bound):
    normaliser, truth, copy = Normaliser(0), Held(), Held()
    follower = Follower(normaliser.snapshot, lambda: LIVE, bound)
    checker = FeedChecker(encode(HELLO), 0)

    def take():
        update = checker.read(encode(follower.take()))
        copy.apply([Cleared()] * (update.seq == 0) + update.events)
        return update

    for action, n in steps:
        medium = "CPU" if n % 2 else "GPU"
        if action == "take":
            take()
        elif action == "resynchronise":
            follower.resynchronise()
        else:
            event = {
                "store": stored([n], [n, n], medium=medium),
                "remove": removed([n], medium=medium),
                "clear": ["AllBlocksCleared"],
            }[action]
            changes = normaliser.apply(batch(event))
            truth.apply(changes)
            follower.push(changes)
    while follower.behind:
        take()
    assert (copy.on(), copy.on("host")) == (truth.on(), truth.on("host"))
    assert (take().events, take().status) == ([], LIVE)


def test_overflow_starts_an_epoch_with_a_snapshot():
    snapshot = [Stored(0, "device", [1])]
    follower = Follower(lambda: iter(snapshot), lambda: LIVE, 100)
    assert [follower.take().status.state for _ in range(2)] == ["syncing", "live"]
    follower.push([Stored(0, "device", list(range(200)))])
    update = follower.take()
    assert (update.epoch, update.seq, update.events) == (2, 0, snapshot)


def update(epoch=1, seq=0, *events):
    return encode(Update(epoch=epoch, seq=seq, status=LIVE, events=list(events)))


@pytest.mark.parametrize(
    ("messages", "reason", "detail"),
    [
        ([encode({"version": 2})], "incompatible", "version 2"),
        ([encode(HELLO | {"key_fingerprint": key_fingerprint(1)})], "incompatible", "keys differ"),
        (["{}"], "incompatible", "text"),
        ([encode(HELLO), b"\xc1"], "incompatible", "unreadable"),
        ([encode(HELLO), update(1, 1)], "lost", "1.1"),
        ([encode(HELLO), update(), update(1, 2)], "lost", "1.2"),
        ([encode(HELLO), update(), update()], "lost", "1.0"),
        ([encode(HELLO), update(1, 0, Cleared(-1))], "incompatible", "rank"),
        ([encode(HELLO), update(1, 0, Stored(0, "host", [-1]))], "incompatible", "unsigned"),
        ([encode(HELLO), update(1, 0, Stored(0, "host", [1] * 4097))], "incompatible", "4096"),
    ],
)
def test_breaches(messages, reason, detail):
    with pytest.raises(ActorFailure, match=detail) as failure:
        checker = FeedChecker(messages[0], 0)
        for message in messages[1:]:
            checker.read(message)
    assert failure.value.reason == reason
