"""Who may use the admin port, and that one bad connection harms no other."""

import re

import pytest
import trio
import trio.testing

from messages.config import Config
from router.config.convert import ConfigError
from router.config.loader import checked_config
from tests.router.admin.sockets import connect, head, status
from tests.support.cluster import start_cluster

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


async def test_without_a_token_only_local_pages_and_programs_are_served(nursery):
    cluster = await start_cluster(nursery)
    for headers, expected in [
        ({}, 200),
        ({"Host": "[::1]:30001"}, 200),
        ({"Origin": "http://localhost:1"}, 200),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example:30001"}, 403),
        ({"Origin": "http://site.example"}, 403),
        ({"Origin": "http://localhost:2"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "http://site.example", **UPGRADE}, 403),
    ]:
        assert await status(cluster, headers) == expected, headers


async def test_the_read_token_opens_only_what_changes_nothing(nursery):
    cluster = await start_cluster(nursery, "none", admin_token="all", admin_read_token="read")
    reader = {"authorization": "Bearer read"}
    paths = (await cluster.admin.get("/openapi.json", reader)).json["paths"]
    opened = set()
    for path, methods in paths.items():
        for method in map(str.upper, methods):
            reply = await cluster.admin.request(method, re.sub("{.*}", "1", path), b"", reader)
            assert reply.status != 401
            if reply.status == 403:
                assert (method != "GET", reply.json["error"]["code"]) == (True, "read_only_token")
            elif method != "GET":
                opened.add(path)
    assert opened == {"/index/overlaps", "/overlap_scores", "/potential_loads"}
    assert (await cluster.admin.get("/metrics", reader)).status == 200
    writer = {"authorization": "Bearer all"}
    for path in ("/overlap_scores", "/potential_loads"):
        chat = {"chat": cluster.client.chat_body("hi")}  # a worker would fetch its media
        assert (await cluster.admin.post(path, chat, reader)).status == 403
        assert (await cluster.admin.post(path, chat, writer)).status == 200
        assert (await cluster.admin.post(path, {"token_ids": [1]}, reader)).status == 200
    assert (await cluster.admin.request("DELETE", "/workers/1", b"", writer)).status == 200


@pytest.mark.parametrize("admin_token", [None, "read"])
def test_a_read_token_that_would_guard_nothing_is_refused(admin_token):
    with pytest.raises(ConfigError, match="needs an admin_token that differs"):
        checked_config(Config(admin_token=admin_token, admin_read_token="read"))


async def test_with_a_token_every_route_needs_it_and_any_host_will_do(nursery):
    cluster = await start_cluster(nursery, admin_token="right")
    for path in ("/workers", "/metrics", "/supervisor", "/openapi.json", "/unknown"):
        assert await status(cluster, {}, path) == 401
    for headers, expected in [
        ({"Authorization": "bearer right", "Host": "router.example"}, 200),
        ({"Authorization": "Bearer righ"}, 401),
        ({"Authorization": "Bearer ríght"}, 401),
        ({"Authorization": "Basic right"}, 401),
        (UPGRADE, 401),
        ({"Authorization": "Bearer right", "Origin": "http://site.example"}, 403),
    ]:
        assert await status(cluster, headers) == expected, headers


async def test_a_bad_connection_ends_only_itself(nursery):
    cluster = await start_cluster(nursery)
    for junk in (
        head("/", UPGRADE) + b"x",
        b"\x16\x03\x01 junk",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\nx",
    ):
        async with await connect(cluster) as stream:
            await stream.send_all(junk)
            await stream.send_eof()
            async for _ in stream:
                pass
        assert await status(cluster, {}) == 200


async def test_a_connection_is_closed_on_request(nursery):
    cluster = await start_cluster(nursery)
    async with await connect(cluster) as stream:
        await stream.send_all(head("/workers", {"Connection": "close"}))
        with trio.fail_after(20):
            assert b"".join([part async for part in stream]).startswith(b"HTTP/1.1 200 ")


async def test_a_client_that_stops_reading_does_not_hold_up_the_end(nursery):
    cluster = await start_cluster(nursery)
    worker = await cluster.admin.post("/workers", {"url": cluster.admin.url + "/nothing"})
    ballast = {"sampling_defaults": {"ballast": "x" * 20_000_000}}
    await cluster.admin.request("PATCH", f"/workers/{worker.json['id']}", ballast)
    async with await connect(cluster) as stream:
        await stream.send_all(head("/workers", {}))
        assert await stream.receive_some(1) == b"H"
        await trio.testing.wait_all_tasks_blocked()
        with trio.fail_after(20):
            await cluster.router.stop()


async def test_a_made_token_leaves_metrics_to_local_scrapers_only(nursery):
    cluster = await start_cluster(nursery, api_key="k")
    assert await status(cluster, {}) == 401
    assert await status(cluster, {}, "/metrics") == 200
    assert await status(cluster, {"Host": "site.example"}, "/metrics") == 403
