"""Usage and limits by key, on the whole daemon: with gateway processes, and in a cluster."""

from contextlib import AsyncExitStack

import pytest
import trio

from messages.config import ClientKey
from tests.support.browser import needs_chromium, open_browser
from tests.support.client import Client, document
from tests.support.cluster import start_cluster
from tests.support.grpc import route, start_grpc_worker
from tests.support.processes import total
from tests.support.replicas import replica, sees, start_worker, store_down
from tests.support.store import Store, needs_redis
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
AUTH = {"authorization": "Bearer k"}
MESSAGES = [{"role": "user", "content": document("a", 300)}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 5},
    "/v1/completions": {"prompt": document("b", 300), "max_tokens": 5},
    "/v1/responses": {"input": document("c", 300), "max_output_tokens": 5},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 5},
}


def team(name="team", **limits):
    return (ClientKey(name=name, key="k", **limits),)


async def used(cluster):
    kinds = ("prompt", "cached", "completion")
    return [await total(cluster, "tokens_total", key="team", model="sim", kind=k) for k in kinds]


@pytest.mark.parametrize(("framework", "processes"), [("vllm", 2), ("sglang", 1)])
async def test_every_api_is_counted_streamed_or_not(nursery, framework, processes):
    settings = {"client_keys": team(), "gateway_processes": processes}
    cluster = await start_cluster(nursery, "none", engine={"framework": framework}, **settings)
    clients = [Client(nursery, cluster.daemon.url) for _ in range(2)]

    async def cost(client, path, body):
        before = await used(cluster)
        reply = await client.post(path, body, AUTH)
        assert reply.status == 200, reply
        return reply, [now - then for now, then in zip(await used(cluster), before, strict=True)]

    for path, body in BODIES.items():
        await cost(clients[0], path, body)
        whole, (prompt, cached, completion) = await cost(clients[0], path, body)
        assert 0 < cached <= prompt and completion == 5
        if "prompt_tokens" in whole.usage:
            assert (prompt, cached) == (whole.usage["prompt_tokens"], whole.cached_tokens)
        stream, counts = await cost(clients[1], path, body | {"stream": True})
        assert counts == [prompt, cached, completion], path
        if "completions" in path:
            assert all(event["choices"] and not event.get("usage") for event in stream.events)
    reply, counts = await cost(clients[0], "/v1/embeddings", {"input": "Some words to embed"})
    assert counts[::2] == [reply.usage["prompt_tokens"], 0]
    assert await total(cluster, "estimated_tokens_total") == 0


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_grpc_workers_are_counted_too(nursery, framework):
    worker = await start_grpc_worker(nursery, framework=framework)
    cluster = await route(nursery, worker, client_keys=team())
    first = await cluster.client.post(CHAT, BODIES[CHAT], AUTH)
    await cluster.settled()
    second = await cluster.client.post(CHAT, BODIES[CHAT], AUTH)
    stream = await cluster.client.post(CHAT, BODIES[CHAT] | {"stream": True}, AUTH)
    assert all(event["choices"] and "usage" not in event for event in stream.events)
    assert await used(cluster) == [3 * first.usage["prompt_tokens"], 2 * second.cached_tokens, 15]
    assert await total(cluster, "estimated_tokens_total") == 0


async def test_a_token_limit_holds_across_gateway_processes(nursery):
    keys = team(tokens_per_minute=600)
    cluster = await start_cluster(nursery, "none", client_keys=keys, gateway_processes=2)
    clients = [Client(nursery, cluster.daemon.url) for _ in range(2)]
    statuses = [(await each.post(CHAT, BODIES[CHAT], AUTH)).status for each in clients]
    await clients[0].post(CHAT, clients[0].chat_body(document("more", 600)), AUTH)
    assert statuses == [200, 200]
    for client in clients:
        assert (await client.post(CHAT, BODIES[CHAT], AUTH)).status == 429


async def two_replicas(nursery, store, **limits):
    worker = await start_worker(nursery, "none")
    pair = [await replica(nursery, store.url, [worker], client_keys=team(**limits)) for _ in "ab"]
    for each in pair:
        await sees(each.admin, "live", "live")
    return pair


async def admitted(stack, replicas, count):
    """Of this many endless streams to each, all at once. They stay open."""
    statuses = []

    async def start(client):
        body = client.chat_body("Go on", max_tokens=50_000)
        statuses.append(
            (await stack.enter_async_context(client.open("POST", CHAT, body, AUTH))).status
        )

    async with trio.open_nursery() as nursery:
        for each in replicas * count:
            nursery.start_soon(start, each.client)
    assert set(statuses) <= {200, 429}
    return statuses.count(200)


@needs_redis
@pytest.mark.parametrize(
    "limits",
    [
        {"max_concurrent_requests": 3},
        {"requests_per_second": 0.01, "burst": 3},
        {"tokens_per_minute": 150_000},
    ],
    ids=lambda limits: next(iter(limits)),
)
async def test_a_limit_holds_for_all_replicas_together(nursery, monkeypatch, limits):
    monkeypatch.setattr("actors.limiter.sharing.PATIENCE_SECS", 1.5)  # for a busy machine
    with Store() as store:
        pair = await two_replicas(nursery, store, **limits)
        async with AsyncExitStack() as stack:
            assert await admitted(stack, pair, 8) == 3
        for each in pair:
            assert (await each.admin.get("/cluster")).json["skipped_messages"] == 0


@needs_redis
async def test_tokens_used_on_one_replica_are_owed_on_the_other(nursery):
    with Store() as store:
        one, other = await two_replicas(nursery, store, tokens_per_minute=600)
        await one.client.chat(document("a", 1200), AUTH)
        refused = await other.client.post(CHAT, BODIES[CHAT], AUTH)
        assert refused.status == 429 and 55 <= int(refused.headers["retry-after"]) <= 65


@needs_redis
async def test_without_the_store_each_replica_keeps_the_limit_alone(nursery):
    with Store() as store:
        pair = await two_replicas(nursery, store, max_concurrent_requests=2)
        async with AsyncExitStack() as stack:
            assert await admitted(stack, pair[:1], 3) == 2
            store.kill()
            await store_down(pair[1].admin)
            await eventually(lambda: admitted(stack, pair[1:], 1))
            assert await admitted(stack, pair, 3) == 1
        store.start()
        for each in pair:
            await sees(each.admin, "live", "live")
            await each.settled()
        async with AsyncExitStack() as stack:
            assert await admitted(stack, pair, 3) == 2


@needs_chromium
async def test_the_dashboard_shows_usage_by_key(nursery, tmp_path):
    name = "<img src=x onerror=alert(1)>"
    cluster = await start_cluster(nursery, "none", client_keys=team(name), gateway_processes=2)
    client = cluster.client
    async with open_browser(tmp_path) as browser:
        await browser.go(cluster.daemon.dashboard_url)
        await browser.sees("#usage", "No tokens have been used yet")
        first, second = [await client.chat(document("a"), AUTH) for _ in range(2)]
        prompt = first.usage["prompt_tokens"] * 2
        await browser.sees("#tokens tbody", f"{prompt:,}\t{second.cached_tokens:,}\t8\t0")
        await browser.sees("#tokens td", name)
        async with client.open("POST", CHAT, client.chat_body("Hi", max_tokens=50_000), AUTH):
            pass

        async def has_estimate():
            return await browser.text("#tokens td:last-child") != "0"

        await eventually(has_estimate)
        assert await browser.evaluate("document.images.length") == 1  # the logo
        await browser.resize(360, 800)
        assert await browser.evaluate("document.documentElement.scrollWidth") <= 360
        assert browser.complaints == []
