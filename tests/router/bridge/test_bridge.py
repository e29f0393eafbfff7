"""An engine's socket, the bridge and a subscriber, all real."""

from contextlib import suppress

import pytest
import trio
import trustme
from msgspec.msgpack import decode
from trio_websocket import ConnectionRejected, open_websocket_url

from actors.subscriber.normaliser import Normaliser
from messages.cache import Cleared, Resynchronise
from messages.config import Config
from router.bridge import BridgeSettings, run_bridge
from tests.actors.subscriber.support import (
    Held,
    Publisher,
    adjacent_publishers,
    captured,
    keys,
    removed,
    stored,
    subscribing,
    until,
)

STORE = stored([11, 12], [1, 2, 3, 4])
KEYS = keys([1, 2, 3, 4])


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.delenv("WARMROUTE_BRIDGE_TOKEN", raising=False)
    with Publisher() as publisher:
        yield publisher


async def start(nursery, engine, **settings):
    settings = BridgeSettings(source=engine.endpoint, port=0, **settings)
    port = await nursery.start(run_bridge, settings)
    await engine.subscribed()
    return f"ws://127.0.0.1:{port}"


async def test_snapshot_then_deltas_then_another_snapshot(nursery, engine):
    url = await start(nursery, engine)
    many = keys(range(20_000))
    engine.publish(stored(range(10_000), range(20_000)))
    async with subscribing(kv_events=url) as first:
        await first.holds(many)
    async with subscribing(kv_events=url) as rig:
        await rig.holds(many)
        await rig.reaches("live")
        assert [status.state for status in rig.statuses][:2] == ["connecting", "syncing"]
        engine.publish(removed([9999]))
        await rig.holds(many[:-1])
        rig.held.sets.clear()
        rig.received.clear()
        rig.inbox.offer(Resynchronise())
        await rig.holds(many[:-1])
        assert rig.received[0] == Cleared()
        assert [message.block_size for message in rig.registry.pending()] == [2]


@pytest.mark.parametrize("run", ["int-hashes", "byte-hashes"])
async def test_catches_up_on_real_events_by_replay(nursery, engine, run):
    normaliser, expected = Normaliser(0), Held()
    for row in captured(run, "kv-frames.jsonl"):
        engine.buffer[row["seq"]] = row["frames"][2]
        expected.apply(normaliser.apply(row["frames"][2]))
    nursery.start_soon(engine.serve_replay)
    async with subscribing(kv_events=await start(nursery, engine, replay=engine.replay)) as rig:
        await rig.reaches("live")
        await rig.holds(expected.on())
        assert expected.on() and not rig.status.incomplete_ranks


async def test_says_when_its_source_is_down_and_follows_a_restart(nursery, engine):
    async with subscribing(kv_events=await start(nursery, engine)) as rig:
        engine.publish(STORE)
        await rig.holds(KEYS)
        engine.close()
        await rig.reaches("down")
        await rig.holds([])
        assert engine.endpoint in rig.status.detail and rig.failure is None
        with Publisher(engine.port) as successor:
            await successor.subscribed()
            successor.seq = 5
            successor.publish(stored([11], [7, 8]))
            await rig.holds(keys([7, 8]))
            await until(lambda: rig.status.incomplete_ranks == (0,))


async def test_several_ranks(nursery):
    first, second = adjacent_publishers()
    with first, second:
        async with subscribing(kv_events=await start(nursery, first, ranks=2)) as rig:
            await second.subscribed()
            second.publish(STORE)
            await rig.holds(KEYS, rank=1)
            assert not rig.held.on(rank=0)


async def test_a_bridge_that_stops_is_lost(nursery, engine):
    async def stoppable(task_status):
        async with trio.open_nursery() as inner:
            task_status.started((await start(inner, engine), inner.cancel_scope))

    url, scope = await nursery.start(stoppable)
    async with subscribing(kv_events=url) as rig:
        engine.publish(STORE)
        await rig.holds(KEYS)
        scope.cancel()
        assert await rig.fails() == "lost"
        assert not rig.held.on()


async def test_the_wire_as_documented(nursery, engine):
    async with open_websocket_url(await start(nursery, engine, heartbeat_secs=0.02)) as connection:
        assert decode(await connection.get_message()) == {
            "type": "hello",
            "version": 1,
            "key_fingerprint": "f479b50ad9e14b13",
            "heartbeat_secs": 0.02,
        }
        for seq in range(3):
            beat = decode(await connection.get_message())
            assert (beat["type"], beat["epoch"], beat["seq"]) == ("update", 1, seq)
        engine.publish(STORE)
        while not (events := decode(await connection.get_message())["events"]):
            pass
        assert events == [{"type": "stored", "rank": 0, "tier": "device", "keys": KEYS}]
        assert KEYS == [254984204845929552, 26901709818789599]


@pytest.mark.parametrize("from_environment", [False, True])
async def test_token(nursery, engine, monkeypatch, from_environment):
    if from_environment:
        monkeypatch.setenv("WARMROUTE_BRIDGE_TOKEN", "right\n")
    url = await start(nursery, engine, token=None if from_environment else "right")
    for token in (None, "wrong", "räght"):
        async with subscribing(kv_events=url, kv_events_token=token) as rig:
            assert await rig.fails() == "unauthorised"
    async with subscribing(kv_events=url, kv_events_token="right") as rig:
        await rig.reaches("live")


async def test_tls(nursery, engine, tmp_path):
    authority, ca, cert = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "cert.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(cert)
    url = (await start(nursery, engine, tls_cert_path=cert)).replace("ws:", "wss:")
    for ca_path, reason in ((None, "tls"), (ca + ".missing", "misconfigured")):
        config = Config(ca_cert_path=ca_path, connect_timeout_secs=30)
        async with subscribing(kv_events=url, config=config) as rig:
            assert await rig.fails() == reason
    config = Config(ca_cert_path=ca, connect_timeout_secs=30)
    async with subscribing(kv_events=url, config=config) as rig:
        engine.publish(STORE)
        await rig.holds(KEYS)


async def test_other_keys_are_refused(nursery, engine, tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    url = await start(nursery, engine, shared_key_path=str(key))
    async with subscribing(kv_events=url) as rig:
        assert await rig.fails() == "incompatible"


async def test_browsers_and_excess_subscribers_are_refused(nursery, engine):
    url = await start(nursery, engine, max_subscribers=1)
    with pytest.raises(ConnectionRejected) as rejection:
        async with open_websocket_url(url, extra_headers=[(b"origin", b"null")]):
            pass
    assert rejection.value.status_code == 403
    async with subscribing(kv_events=url) as first:
        await first.reaches("live")
        async with subscribing(kv_events=url) as second:
            assert await second.fails() == "refused"


UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
)


async def test_survives_bad_connections(nursery, engine):
    url = await start(nursery, engine)
    async with subscribing(kv_events=url) as rig:
        for data in (b"", b"\xff" * 99, b"GET / HTTP/1.0\r\n\r\n", UPGRADE + b"x", UPGRADE * 2):
            async with await trio.open_tcp_stream("127.0.0.1", int(url.split(":")[2])) as stream:
                await stream.send_all(data)
                with trio.move_on_after(0.1), suppress(trio.BrokenResourceError):
                    await stream.receive_some()
                    await stream.send_all(b"\xff" * 99)
        engine.publish(STORE)
        await rig.holds(KEYS)
    async with subscribing(kv_events=url) as rig:
        await rig.holds(KEYS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"source": "127.0.0.1:5557"}, "tcp://HOST:PORT"),
        ({"source": "tcp://*:5557"}, "name its host"),
        ({"source": "ipc://events", "ranks": 2}, "need tcp"),
        ({"source": "tcp://127.0.0.1:1", "replay": "tcp://127.0.0.1:2", "ranks": 2}, "both"),
        ({"tls_key_path": "key.pem"}, "needs tls_cert_path"),
        ({"tls_cert_path": "missing.pem"}, "cannot load"),
        ({"token": "a\nb"}, "control character"),
    ],
)
async def test_bad_settings(engine, settings, message):
    with pytest.raises(ValueError, match=message):
        await run_bridge(BridgeSettings(**{"source": engine.endpoint, "port": 0, **settings}))


async def test_a_port_in_use(engine):
    with pytest.raises(OSError, match="cannot listen"):
        await run_bridge(BridgeSettings(source=engine.endpoint, port=engine.port))


async def test_the_router_hears_of_a_cache_that_holds_no_prefixes(nursery, engine):
    async with subscribing(kv_events=await start(nursery, engine)) as rig:
        await rig.reaches("live")
        engine.publish(STORE | {"kv_cache_spec_kind": "sliding_window"})
        await until(lambda: rig.status.unusable_cache == "sliding_window")
        assert (rig.status.stored_blocks, rig.status.malformed_events) == (0, 0)


async def test_after_a_crash_the_feed_starts_afresh_on_the_same_port(nursery, engine, monkeypatch):
    def crash_once(self, payload):
        monkeypatch.undo()
        raise ZeroDivisionError

    url = await start(nursery, engine)
    monkeypatch.setattr(Normaliser, "apply", crash_once)
    engine.publish(stored([21], [5, 6]))
    await engine.subscribed()
    engine.publish(STORE)
    async with subscribing(kv_events=url) as rig:
        await rig.holds(KEYS)
