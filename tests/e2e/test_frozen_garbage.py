"""Frozen objects are never collected, so what lives long must end without leaving a cycle."""

import gc
import json
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
import trio.testing
from msgspec.structs import replace
from trio_websocket import open_websocket_url

from actors.runtime.replies import ask
from messages.supervision import RestartChild
from tests.e2e.test_crashes import KINDS, crash
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


async def garbage_left_by(life):
    """Freezes all objects in the middle of `life`, and counts those that only a thaw would free."""
    try:
        async with life:
            gc.collect()
            gc.freeze()
        await trio.sleep(0.15)  # for the other ends of connections, and the timers' sweep
        gc.collect()
        gc.unfreeze()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return Counter(getattr(each, "__qualname__", type(each).__name__) for each in gc.garbage)
    finally:
        gc.unfreeze()
        gc.set_debug(0)
        gc.garbage.clear()


@asynccontextmanager
async def a_stream_is_read(cluster):
    body = cluster.client.chat_body("hello", max_tokens=40)
    async with cluster.client.open("POST", CHAT, body) as reply:
        yield
        await reply.read()


@asynccontextmanager
async def a_client_hangs_up(cluster):
    body = cluster.client.chat_body("hello", max_tokens=10_000)
    async with cluster.client.open("POST", CHAT, body):
        yield
    await cluster.settled()


@asynccontextmanager
async def a_worker_dies_in_a_stream(cluster):
    body = cluster.client.chat_body("hello", max_tokens=10_000)
    async with cluster.client.open("POST", CHAT, body) as reply:
        yield
        await cluster.served(reply).server.stop()
        assert "error" in (await reply.read()).events[-1]


@asynccontextmanager
async def an_admin_connection_closes(cluster):
    host, port = cluster.daemon.admin_url.removeprefix("http://").split(":")
    async with await trio.open_tcp_stream(host, int(port)) as stream:
        await stream.send_all(b"GET /workers HTTP/1.1\r\nhost: %s\r\n\r\n" % host.encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")
        yield


@asynccontextmanager
async def an_admin_request_is_answered(cluster):
    host, port = cluster.daemon.admin_url.removeprefix("http://").split(":")
    body = json.dumps({"model": "sim", "prompt": "hello"})
    head = f"POST /explain HTTP/1.1\r\nhost: {host}\r\ncontent-length: {len(body)}\r\n"
    async with await trio.open_tcp_stream(host, int(port)) as stream:
        await stream.send_all(f"{head}content-type: application/json\r\n\r\n".encode())
        await trio.testing.wait_all_tasks_blocked(0.01)
        yield
        await stream.send_all(body.encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 200")


@asynccontextmanager
async def a_dashboard_closes(cluster):
    url = cluster.daemon.admin_url.replace("http", "ws") + "/dashboard/live"
    async with open_websocket_url(url) as connection:
        await connection.send_message("{}")
        await connection.get_message()
        yield


@asynccontextmanager
async def the_workers_are_removed(cluster):
    yield
    await cluster.daemon.reload(replace(cluster.config, workers=()))
    await eventually(lambda: not cluster.core.fleet.value.workers)


@asynccontextmanager
async def a_feed_drops(cluster):
    yield
    await cluster.workers[0].bridge.stop()
    await cluster.feed_lost(cluster.workers[0])


@asynccontextmanager
async def the_workers_actors_restart(cluster):
    yield
    for worker_id in cluster.core.fleet.value.workers:
        order = partial(RestartChild, f"worker:{worker_id}", "operator")
        assert await ask(cluster.core.supervisor, order)
    await cluster.settled()


@asynccontextmanager
async def an_actor_crashes(cluster, kind):
    yield
    await crash(cluster, kind, "junk")
    await cluster.settled()


LIVES = [
    a_stream_is_read,
    a_client_hangs_up,
    a_worker_dies_in_a_stream,
    an_admin_connection_closes,
    an_admin_request_is_answered,
    a_dashboard_closes,
    the_workers_are_removed,
    a_feed_drops,
    the_workers_actors_restart,
    *(pytest.param(partial(an_actor_crashes, kind=kind), id=f"{kind}_crashes") for kind in KINDS),
]


@pytest.mark.parametrize("life", LIVES)
async def test_no_garbage_is_left_among_frozen_objects(nursery, life):
    cluster = await start_cluster(nursery, "bridge", "zmq")
    await cluster.client.chat("warm up")
    assert not await garbage_left_by(life(cluster))
