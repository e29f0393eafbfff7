"""Defaults of the libraries underneath, and of the environment, that would harm a router."""

import json
import os

import pytest
import trio

from messages.config import Config
from tests.router.admin.sockets import connect, head
from tests.router.http.sockets import read_until
from tests.support.client import Client
from tests.support.cluster import start_cluster, start_worker
from tests.support.command import free_ports, running, warmroute
from tests.support.faults import CHAT, holding, view
from tests.support.waiting import eventually

ENGINES_KEEP_ALIVE_SECS = 5


def test_pooled_connections_expire_before_the_engines_close_them():
    assert Config().upstream_pool_idle_timeout_secs < ENGINES_KEEP_ALIVE_SECS


@pytest.mark.parametrize("port", ["url", "admin_url"])
async def test_a_connection_outlasts_a_thousand_requests(nursery, port):
    cluster = await start_cluster(nursery)
    number = int(getattr(cluster.daemon, port).rpartition(":")[2])
    async with await trio.open_tcp_stream("127.0.0.1", number) as stream:
        for _ in range(1010):
            await stream.send_all(head("/unknown", {}))
            assert (await read_until(stream, b"}}")).startswith(b"HTTP/1.1 404 ")


async def test_the_admin_port_takes_a_body_over_16_mib(nursery):
    cluster = await start_cluster(nursery, "none")
    image = {"url": "data:image/png;base64," + "A" * 20_000_000}
    content = [{"type": "image_url", "image_url": image}]
    body = cluster.client.chat_body([{"role": "user", "content": content}])
    [attempt] = (await cluster.admin.post("/explain", body)).json["attempts"]
    assert attempt["chosen"]["url"] == cluster.workers[0].url


async def test_the_admin_port_refuses_a_slow_body_in_json(nursery):
    cluster = await start_cluster(nursery, client_body_timeout_secs=0.1)
    async with await connect(cluster) as stream:
        await stream.send_all(head("/workers", {"Content-Length": 9}).replace(b"GET", b"POST"))
        status, _, body = (await read_until(stream, b"}}")).partition(b"\r\n\r\n")
    assert status.startswith(b"HTTP/1.1 408 ")
    assert json.loads(body)["error"]["code"] == "request_timeout"


async def test_probes_do_not_wait_behind_traffic(nursery):
    cluster = await start_cluster(nursery, "none", engine={"kv_capacity_tokens": 2**21})
    [worker] = cluster.workers
    async with holding(cluster) as send:
        await send([f"chat {number}" for number in range(150)], stream=False)
        since = trio.current_time()

        async def is_polled():
            [state] = (await cluster.selector_status()).workers.values()
            return (state.load.reported_at or 0) > since

        await eventually(is_polled)
        assert (await view(cluster, worker))["status"] == "ready"


async def test_a_proxy_in_the_environment_is_not_used_for_workers(nursery):
    worker = await start_worker(nursery, "none")
    port, admin_port, nothing = free_ports(3)
    names = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")
    environment = os.environ | dict.fromkeys(names, f"http://127.0.0.1:{nothing}")
    command = warmroute("serve", "--port", port, "--admin-port", admin_port)
    async with running(
        [*command, "--worker-urls", worker.url], env=environment | {"no_proxy": "", "NO_PROXY": ""}
    ) as program:
        await program.ready(client := Client(nursery, f"http://127.0.0.1:{port}"))
        assert (await client.post(CHAT, client.chat_body("Hello"))).worker == worker.url
