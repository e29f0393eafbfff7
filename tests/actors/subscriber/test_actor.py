"""The subscriber on real ZeroMQ sockets, and before websockets that misbehave."""

import socket
from contextlib import suppress
from functools import partial

import pytest
import trio
from msgspec.msgpack import encode
from msgspec.structs import replace
from trio_websocket import ConnectionClosed, serve_websocket

from actors.runtime.mailbox import Mailbox
from actors.subscriber import zeromq
from actors.subscriber.actor import FeedReporter
from actors.subscriber.feed import key_fingerprint
from messages.cache import Cleared, Resynchronise
from messages.config import Config
from messages.fleet import EventSource, FeedShape, Fleet
from messages.load import FeedStatus
from tests.actors.subscriber.support import (
    Publisher,
    Rig,
    adjacent_publishers,
    captured,
    keys,
    pools,
    removed,
    stored,
    subscribing,
    until,
)

STORE = stored([11, 12], [1, 2, 3, 4])
KEYS = keys([1, 2, 3, 4])
OTHER, OTHER_KEYS = stored([21], [7, 8]), keys([7, 8])


@pytest.fixture
def engine():
    with Publisher() as publisher:
        yield publisher


async def test_events_status_block_size_and_resynchronisation(engine):
    async with subscribing(kv_events=engine.endpoint) as rig:
        await engine.subscribed()
        engine.publish(STORE, "garbage")
        engine.send(0)
        engine.socket.send(b"one frame")
        engine.publish(OTHER, removed([12]))
        await rig.holds([KEYS[0], *OTHER_KEYS])
        await until(lambda: rig.status.stored_blocks == 3)
        assert (rig.statuses[0].state, rig.received[0]) == ("connecting", Cleared())
        assert (rig.status.malformed_events, rig.status.heard_ranks) == (2, (0,))
        assert list(rig.registry.pending()) == [FeedShape(7, 3, 2)]
        rig.held.sets.clear()
        rig.received.clear()
        rig.inbox.offer(Resynchronise())
        await rig.holds([KEYS[0], *OTHER_KEYS])
        assert rig.received[0] == Cleared()
    assert rig.status.state == "down"


async def test_a_replaced_subscriber_does_not_speak_for_its_successor(engine):
    async with subscribing(kv_events=engine.endpoint) as rig:
        await rig.reaches("live")
        rig.fleet.publish(Fleet(workers={7: replace(rig.worker, incarnation=4)}))
    assert rig.status.state == "live"


@pytest.mark.parametrize("replay_topic", [True, False])
async def test_replay_catches_up_and_fills_a_gap(replay_topic):
    with Publisher(replay_topic=replay_topic) as engine:
        engine.publish(STORE, lost=True)
        spec = {"kv_events": engine.endpoint, "kv_replay": engine.replay}
        async with subscribing(engine.serve_replay, **spec) as rig:
            await engine.subscribed()
            await rig.reaches("live")
            await rig.holds(KEYS)
            engine.publish(removed([12]), lost=True)
            engine.publish(OTHER)
            await rig.holds([KEYS[0], *OTHER_KEYS])
            await until(lambda: rig.status.gaps == 1)
            assert (rig.status.incomplete_ranks, engine.replays) == ((), [0, 1])


@pytest.mark.parametrize("replay", ["none", "mute", "too short"])
async def test_a_gap_that_stays_open_voids_the_rank(engine, replay, monkeypatch):
    if replay == "mute":
        monkeypatch.setattr(zeromq, "REPLAY_SILENCE_SECS", 0.05)
    tasks = [engine.serve_replay] if replay == "too short" else []
    kv_replay = None if replay == "none" else engine.replay
    async with subscribing(*tasks, kv_events=engine.endpoint, kv_replay=kv_replay) as rig:
        await engine.subscribed()
        engine.publish(STORE)
        await rig.holds(KEYS)
        engine.seq += 1
        engine.publish(OTHER)
        await rig.holds(OTHER_KEYS)
        await until(lambda: rig.status.incomplete_ranks == (0,))


async def test_a_real_replay_that_starts_late(engine):
    rows = captured("int-hashes", "replay.jsonl")
    engine.replay_frames = lambda _: [row["frames"] for row in rows if row["dir"] == "recv"]
    source = EventSource(0, engine.endpoint, engine.replay, "kv")
    async with subscribing(engine.serve_replay, facts={"event_sources": (source,)}) as rig:
        await rig.reaches("live")
        # The replay includes a flush, then prompts of 4 and 12 blocks.
        await until(lambda: len(rig.held.on()) == 16)
        assert (rig.status.block_size, rig.status.incomplete_ranks) == (32, ())


async def test_ranks_are_separate_and_one_may_leave():
    first, second = adjacent_publishers()
    with first, second:
        async with subscribing(kv_events=first.endpoint, facts={"ranks": 2}) as rig:
            await first.subscribed()
            await second.subscribed()
            second.publish(STORE)
            await rig.holds(KEYS, rank=1)
            await until(lambda: rig.status.heard_ranks == (1,))
            first.publish(OTHER)
            await rig.holds(OTHER_KEYS)
            second.close()
            await rig.holds([], rank=1)
            await until(lambda: second.endpoint in rig.status.detail)
            assert (rig.status.state, rig.held.on()) == ("live", set(OTHER_KEYS))
            first.close()
            assert await rig.fails() == "lost"
            assert not rig.held.on()


@pytest.mark.parametrize("scheme", ["tcp", "ws"])
async def test_nothing_listening_is_refused(scheme):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"{scheme}://127.0.0.1:{reserved.getsockname()[1]}"
        async with subscribing(kv_events=url, config=Config(connect_timeout_secs=0.1)) as rig:
            assert await rig.fails() == "refused"


@pytest.mark.parametrize("url", [None, "tcp://*:5557", "tcp://127.0.0.1", "ws://", "ws://[", "x"])
async def test_unusable_endpoints(url):
    async with subscribing(kv_events=url) as rig:
        assert await rig.fails() == "misconfigured"


async def test_a_stopped_indexer_does_not_hold_up_the_others(autojump_clock):
    rig, full = Rig(facts={"models": ("gone", "plain", "m")}), Mailbox(0)
    rest = {"m": pools("m", rig.events), "plain": pools("plain", None)}
    rig.fleet.publish(Fleet(models={"gone": pools("gone", full), **rest}))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(rig.subscribe)
        await trio.sleep(10)
        assert rig.events.depth == 0
        rig.fleet.publish(Fleet(models=rest))
    assert (await rig.events.receive()).events == [Cleared()]


@pytest.mark.parametrize(
    ("last", "reason"), [(None, "silent"), (b"\0" * (2**20 + 1), "incompatible")], ids=["0", "1"]
)
async def test_a_feed_that_goes_wrong_after_its_hello(nursery, last, reason):
    async def feed(request):
        connection = await request.accept()
        hello = {"version": 1, "key_fingerprint": key_fingerprint(0)}
        await connection.send_message(encode(hello | {"heartbeat_secs": 20 if last else 0.02}))
        if last:
            with suppress(ConnectionClosed):
                await connection.send_message(last)
        await trio.sleep_forever()

    server = await nursery.start(partial(serve_websocket, feed, "127.0.0.1", 0, None))
    async with subscribing(kv_events=f"ws://127.0.0.1:{server.port}") as rig:
        assert await rig.fails() == reason


async def test_reports_are_prompt_for_states_and_sparing_otherwise(autojump_clock, nursery):
    tracker = Mailbox(1000)
    reporter = FeedReporter(tracker)
    nursery.start_soon(reporter.run)
    reporter.update(FeedStatus(state="live"))
    assert [status.state for status in tracker.pending()] == ["live"]
    for count in range(1, 101):
        reporter.update(FeedStatus(state="live", stored_blocks=count))
        await trio.sleep(0.1)
    await trio.sleep(2)
    busy = list(tracker.pending())
    assert 10 <= len(busy) <= 12 and busy[-1].stored_blocks == 100
    reporter.update(FeedStatus(state="live", lag_secs=3))
    await trio.sleep(700)
    assert [status.lag_secs for status in tracker.pending()] == [3, 0, 0]
