import json
from contextlib import asynccontextmanager

import pytest
import trio
from msgspec.structs import replace
from trio_websocket import ConnectionClosed, open_websocket_url

from router.admin.dashboard import routes
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually


@asynccontextmanager
async def watching(cluster, wish="{}"):
    url = cluster.daemon.admin_url.replace("http", "ws") + "/dashboard/live"
    async with open_websocket_url(url) as socket:
        await socket.send_message(wish)
        with trio.fail_after(60):
            yield socket


async def board(socket, wanted=lambda board: True):
    while not wanted(latest := json.loads(await socket.get_message())):
        pass
    return latest


async def close_code(socket):
    with pytest.raises(ConnectionClosed) as closed:
        await board(socket, lambda board: False)
    return closed.value.reason.code


async def test_the_page_is_public_and_its_data_is_not(nursery):
    cluster = await start_cluster(nursery, admin_token="sesame")
    page = await cluster.admin.get("/")
    assert page.status == 200 and "default-src 'none'" in page.headers["content-security-policy"]
    assert (await cluster.admin.get("/dashboard/absent.js")).status == 404
    assert (await cluster.admin.get("/explanations")).status == 401
    for wish, code in (
        ("{}", routes.BAD_TOKEN),
        ('{"token": "wrong"}', routes.BAD_TOKEN),
        ("not JSON", routes.BAD_MESSAGE),
        ('{"token": "sesame", "view": {"worker_page": "x"}}', routes.BAD_MESSAGE),
    ):
        async with watching(cluster, wish) as socket:
            with pytest.raises(ConnectionClosed) as closed:
                await socket.get_message()
            assert closed.value.reason.code == code

    async with watching(cluster, '{"token": "sesame"}') as socket:
        assert [each["cause"] for each in (await board(socket))["findings"]] == ["no_workers"]
        await cluster.daemon.reload(replace(cluster.config, admin_token="changed"))
        assert await close_code(socket) == routes.BAD_TOKEN


async def test_a_new_page_is_shown_what_happened_before_it(nursery):
    cluster = await start_cluster(nursery, "bridge")
    for _ in range(2):
        await cluster.client.chat(document("a"))
        await cluster.settled()
    async with watching(cluster) as socket:
        latest = await board(socket, lambda board: board["points"][-1]["reported"])
    point = latest["points"][-1]
    assert [point["best"], point["predicted"], point["reported"]] == pytest.approx([0.5] * 3, 0.05)
    assert point["ttft_p50"] and len(latest["decisions"]) == 2 and latest["findings"] == []


async def test_pages_are_limited_and_closed_at_shutdown(nursery, monkeypatch):
    monkeypatch.setattr(routes, "MAX_PAGES", 1)
    cluster = await start_cluster(nursery)
    async with watching(cluster) as first:
        await board(first)
        async with watching(cluster) as second:
            assert await close_code(second) == routes.TOO_MANY_PAGES
    async with watching(cluster) as third:
        await board(third)
        await cluster.router.stop()
        assert await close_code(third)


async def test_the_supervisor_is_left_alone_once_the_last_page_has_gone(nursery):
    cluster = await start_cluster(nursery)
    async with watching(cluster) as socket:
        await board(socket)

    async def is_left_alone():
        asked, ticks = cluster.core.supervisor.accepted, cluster.core.historian.accepted
        await eventually(lambda: cluster.core.historian.accepted > ticks + 2)
        return cluster.core.supervisor.accepted == asked

    await eventually(is_left_alone)
