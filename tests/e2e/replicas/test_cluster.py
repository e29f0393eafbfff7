"""Replicas over a real redis-server."""

import signal
import subprocess
import sys
from contextlib import AsyncExitStack
from functools import partial
from itertools import count

import pytest
import trio

from router.http.client import HttpError
from tests.support.browser import needs_chromium, open_browser
from tests.support.client import document
from tests.support.command import free_ports
from tests.support.replicas import (
    listed,
    long_stream,
    process,
    replica,
    running_in_all,
    sees,
    start_worker,
    status,
    store_down,
)
from tests.support.store import needs_redis
from tests.support.waiting import eventually

pytestmark = needs_redis


async def test_survivors_fail_no_request_when_a_replica_and_then_the_store_die(nursery, store):
    workers = [await start_worker(nursery, "zmq") for _ in range(3)]
    served, stop = [], trio.Event()

    async def traffic(client):
        for number in count():
            if stop.is_set():
                return
            text = document(f"topic {number % 7}", 500)
            served.append(await client.chat(text, stream=number % 3 > 0))
            await trio.sleep(0.02)

    async def more_are_served():
        goal = len(served) + 20
        await eventually(lambda: len(served) >= goal)

    async with AsyncExitStack() as stack:
        *survivors, victim = three = [
            await process(stack, nursery, store, workers) for _ in range(3)
        ]
        for each in three:
            await each.ready(each.client)
            await sees(each.admin, "live", "live", "live")
        async with AsyncExitStack() as streams:
            for each in (victim, victim, survivors[0]):
                await (await streams.enter_async_context(long_stream(each.client))).read(1)
            for each in three:
                await running_in_all(each.admin, 3)
            async with trio.open_nursery() as load:
                for each in survivors * 2:
                    load.start_soon(traffic, each.client)
                await more_are_served()
                victim.process.kill()
                for each in survivors:
                    await sees(each.admin, "live", "live", "silent")
                await more_are_served()
                store.kill()
                for each in survivors:
                    await store_down(each.admin)
                await more_are_served()
                store.start()
                for each in survivors:
                    await sees(each.admin, "live", "live", "silent")
                await more_are_served()
                stop.set()
            for each in survivors:
                await running_in_all(each.admin, 1)  # the stream that outlived it all
        for each in survivors:
            await running_in_all(each.admin, 0)
            assert "Traceback" not in each.output


async def test_prefixes_sessions_and_responses_follow_across_replicas(nursery, store):
    workers = [await start_worker(nursery, "none") for _ in range(4)]
    a, b = [await replica(nursery, store.url, workers) for _ in range(2)]
    for each in (a, b):
        await sees(each.admin, "live", "live")
    first = {name: await a.client.chat(document(name)) for name in "wxyz"}
    sessions = {n: await a.client.chat(f"Hi {n}", {"x-session-id": f"s{n}"}) for n in range(4)}
    response = await a.client.post("/v1/responses", {"model": "sim", "input": "Hello"})
    late = await replica(nursery, store.url, workers)

    async def knows_the_response(each):
        found = await each.client.get(f"/v1/responses/{response.json['id']}")
        explained = await each.admin.get(f"/explanations/{found.headers['x-request-id']}")
        assert found.worker == response.worker
        return b"not_pinned" in explained.body  # and so was not found by asking every worker

    for each in (b, late):
        await eventually(partial(knows_the_response, each))
        await sees(each.admin, "live", "live", "live")
    for name in "zxwy":
        again = await b.client.chat(document(name))
        assert again.worker == first[name].worker and again.predicted_tokens > 3000
    for each in (late, b):
        for number in (2, 2, 0, 3, 1):
            again = await each.client.chat("Else", {"x-session-id": f"s{number}"})
            assert again.worker == sessions[number].worker


async def test_workers_are_shared_and_survive_absences(nursery, store, key, tmp_path):
    kept, dropped = [await start_worker(nursery, "none", api_key="hunter2") for _ in range(2)]
    a, b = [
        await replica(nursery, store.url, shared_key_path=key, state_dir=str(tmp_path / name))
        for name in "ab"
    ]
    for each, worker in ((a, kept), (b, dropped)):
        added = await each.admin.post("/workers", {"url": worker.url, "api_key": "hunter2"})
        assert added.status == 201
    for each in (b, a):
        ids = await listed(each.admin, "status", {kept.url: "ready", dropped.url: "ready"})
    (name,) = store.cli("KEYS", "*").split()
    assert name.startswith(b"warmroute:v1:") and b"hunter2" not in store.cli("HGETALL", name)

    await b.router.stop()
    store.kill()
    assert (await a.admin.request("DELETE", f"/workers/{ids[dropped.url]}")).status == 200
    await a.admin.request("PATCH", f"/workers/{ids[kept.url]}", {"draining": True})
    await a.router.stop()
    store.start()
    await b.start_router()
    await eventually(lambda: store.cli("HLEN", name) == b"2")  # all that it knew
    await a.start_router()
    new = await replica(nursery, store.url, shared_key_path=key)
    for each in (a, b, new):
        ids = await listed(each.admin, "status", {kept.url: "draining"})
    await new.admin.request("PATCH", f"/workers/{ids[kept.url]}", {"draining": False})
    await listed(b.admin, "status", {kept.url: "ready"})
    assert (await b.client.chat("Hello")).worker == kept.url


async def test_without_a_key_a_workers_secret_is_refused_with_the_remedy(nursery, store):
    a = await replica(nursery, store.url)
    worker = await start_worker(nursery, "none")
    added = await a.admin.post("/workers", {"url": worker.url, "api_key": "hunter2"})
    await a.admin.post("/workers", {"url": worker.url})
    changed = await a.admin.request("PATCH", "/workers/1", {"api_key": "hunter2"})
    for refused in (added, changed):
        assert refused.status == 400 and "set shared_key_path" in refused.json["error"]["message"]


async def test_a_frozen_store_delays_no_request(nursery, store):
    workers = [await start_worker(nursery, "none")]
    a, b = [await replica(nursery, store.url, workers) for _ in range(2)]
    await sees(a.admin, "live", "live")
    async with long_stream(a.client):
        await running_in_all(b.admin, 1)
        store.process.send_signal(signal.SIGSTOP)
        for each in (a, b) * 10:
            await each.client.chat("While it is frozen")
        await store_down(a.admin, "does not answer in time")
        assert b"warmroute_cluster_store_up 0.0" in (await a.admin.get("/metrics")).body
        await running_in_all(b.admin, 0)
        store.process.send_signal(signal.SIGCONT)
        await running_in_all(b.admin, 1)
    await running_in_all(b.admin, 0)


async def test_a_slow_store_shows_as_lag(nursery, store):
    a = await replica(nursery, store.url)
    await sees(a.admin, "live")

    async def lags():
        await trio.to_thread.run_sync(store.cli, "CLIENT", "PAUSE", "1500")
        await trio.sleep(2)
        return any(each["lag_secs"] > 0.25 for each in (await status(a.admin))["replicas"])

    await eventually(lags)


@pytest.mark.parametrize("actor", ["cluster", "selector", "load_tracker:1", "registry"])
async def test_a_crash_on_either_side_leaks_nothing(nursery, store, actor):
    workers = [await start_worker(nursery, "none")]
    a, b = [await replica(nursery, store.url, workers) for _ in range(2)]
    for crashing in (a, b):
        async with long_stream(a.client):
            async with long_stream(a.client):
                await running_in_all(b.admin, 2)
                await crashing.admin.post("/supervisor/restart", {"name": actor})
            await running_in_all(b.admin, 1)
        for each in (a, b):
            await running_in_all(each.admin, 0)
            await each.settled()


async def test_replicas_share_a_port_and_one_leaves_it_when_it_drains(nursery, store):
    workers, (port,) = [await start_worker(nursery, "none")], free_ports(1)
    fresh = {"connection": "close"}
    async with AsyncExitStack() as stack:
        pair = [
            await process(stack, nursery, store, workers, "--reuse-port", port=port)
            for _ in range(2)
        ]
        client = pair[0].client

        async def is_up(each):
            try:
                return await listed(each.admin, "status", {workers[0].url: "ready"})
            except HttpError:
                return False

        for each in pair:
            await eventually(partial(is_up, each), timeout=60)
        async with AsyncExitStack() as streams:
            for _ in range(24):
                await streams.enter_async_context(long_stream(client))

            async def both_serve():
                own = [each["in_flight"] for each in (await status(pair[1].admin))["replicas"]]
                return sum(own) == 24 and max(own) < 24

            await eventually(both_serve)
            pair[0].process.terminate()
            await eventually(lambda: "draining" in pair[0].output)
            await trio.sleep(0.1)
            for _ in range(20):
                await client.chat("To the other", fresh)
        assert await pair[0].wait() == 0


@needs_chromium
async def test_the_dashboard_lists_replicas_and_says_when_the_store_is_gone(
    nursery, store, key, tmp_path
):
    workers = [await start_worker(nursery, "zmq")]
    a = await replica(nursery, store.url, workers, {"name": "first"})
    await replica(nursery, store.url, workers, {"name": "<b>second</b>"})
    async with open_browser(tmp_path) as browser:
        await browser.go(a.daemon.admin_url)
        await browser.sees("#replicas", "<b>second</b>")
        await browser.sees("#replicas", "first (this one)")
        await replica(nursery, store.url, (), {"name": "odd"}, shared_key_path=key)
        await browser.sees("#findings", "Give every replica the same file as shared_key_path")
        store.kill()
        await browser.sees("#findings", "The store is unreachable")
        await browser.sees("#store", "down")
        assert "Crash loop" not in await browser.text("#findings")


def test_a_lone_router_does_not_load_the_clusters_libraries():
    check = "import sys, router.daemon; assert not {'coredis', 'cryptography'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
