"""Each kind of actor crashes under traffic. No request is lost, and cache routing comes back."""

from functools import partial

import pytest
import trio

from actors.runtime.replies import ask
from messages.config import ClientKey
from messages.supervision import RestartChild
from router.gateway.plan.rediscovery import Rediscovery
from router.sim.tokenizer import OUTPUT_TEXT
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.prefixes import assert_follow_ups_hit, warm
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
USERS = 6
KINDS = ["registry", "selector", "indexer", "load_tracker", "subscriber", "gateway", "historian"]


def find(cluster, kind):
    """The name and mailbox of one actor of this kind."""
    core, worker = cluster.core, cluster.registered(cluster.workers[0])
    return {
        "registry": ("registry", core.registry),
        "gateway": ("gateway", core.gateway),
        "historian": ("historian", core.historian),
        "selector": ("selector", core.selector),
        "ledger": ("ledger", core.ledger),
        "indexer": ("indexer:sim", core.fleet.value.models["sim"].indexer.queries),
        "load_tracker": (f"load_tracker:{worker.id}", worker.tracker),
        "subscriber": (f"subscriber:{worker.id}", worker.subscriber),
    }[kind]


async def crash(cluster, kind, how):
    name, mailbox = find(cluster, kind)
    before = (await cluster.actors())[name].restarts
    if how == "junk":
        await mailbox.send(object())
    else:
        assert await ask(cluster.core.supervisor, partial(RestartChild, name, "operator"))

    async def is_back():
        actor = (await cluster.actors())[name]
        return actor if actor.restarts > before and actor.state == "running" else None

    actor = await eventually(is_back)
    assert (actor.last_traceback is not None) == (how == "junk")


@pytest.mark.parametrize("how", ["junk", "restart"])
@pytest.mark.parametrize("kind", KINDS)
async def test_an_actor_crashes_under_traffic(nursery, kind, how):
    # Room for all of the traffic, so that what was warmed stays cached.
    cluster = await start_cluster(nursery, "bridge", "zmq", engine={"kv_capacity_tokens": 2**24})
    warmed = await warm(cluster, "abc")
    answered, stopping = [0] * USERS, trio.Event()

    async def keep_chatting(user):
        while not stopping.is_set():
            text = document(f"user {user}", 300) + document(f"turn {answered[user]}", 100)
            reply = await cluster.client.chat(text, max_tokens=20, stream=user % 3 > 0)
            assert reply.text == OUTPUT_TEXT * 20
            answered[user] += 1

    async def everyone_is_answered_twice():
        before = list(answered)
        await eventually(
            lambda: all(now > then + 1 for now, then in zip(answered, before, strict=True))
        )

    async with trio.open_nursery() as traffic:
        for user in range(USERS):
            traffic.start_soon(keep_chatting, user)
        for _ in range(2):
            await everyone_is_answered_twice()
            await crash(cluster, kind, how)
        await everyone_is_answered_twice()
        stopping.set()

    await cluster.settled()
    assert sum(len(worker.engine.received) for worker in cluster.workers) == sum(answered) + 3
    await assert_follow_ups_hit(cluster, warmed)
    restarted = {name for name, actor in (await cluster.actors()).items() if actor.restarts}
    assert restarted == {find(cluster, kind)[0]}


@pytest.mark.parametrize("kind", ["selector", "load_tracker", "registry"])
async def test_an_open_stream_is_still_counted_after_a_crash(nursery, kind):
    cluster = await start_cluster(nursery, "none", engine={"speed": 1})
    body = cluster.client.chat_body("Go on for ever.", max_tokens=100_000)

    async def is_counted_once():
        status = await cluster.selector_status()
        return [status.in_flight, *(each.in_flight for each in status.workers.values())] == [1, 1]

    async with cluster.client.open("POST", "/v1/chat/completions", body) as stream:
        await stream.read(events=2)
        await crash(cluster, kind, "junk")
        await eventually(is_counted_once)
        await stream.read(events=len(stream.events) + 5)
    await cluster.settled()


async def test_a_subscriber_crash_is_counted_by_reason(nursery):
    cluster = await start_cluster(nursery, "bridge")
    name, _ = find(cluster, "subscriber")
    assert await ask(cluster.core.supervisor, partial(RestartChild, name, "drill"))

    async def is_counted():
        line = b'warmroute_kv_event_subscription_failures_total{reason="drill"} 1'
        return line in (await cluster.admin.get("/metrics")).body

    await eventually(is_counted)


async def test_a_stored_response_keeps_its_owner_through_crashes(nursery, tmp_path):
    keys = tuple(ClientKey(name=name, key=name) for name in "ab")
    cluster = await start_cluster(
        nursery, "none", "none", client_keys=keys, state_dir=str(tmp_path)
    )

    async def store():
        body = {"input": "a", "max_output_tokens": 2}
        return await cluster.client.post("/v1/responses", body, {"x-api-key": "a"})

    async def statuses(made):
        path = f"/v1/responses/{made.json['id']}"
        return [(await cluster.client.get(path, {"x-api-key": key})).status for key in "ab"]

    first = await store()
    await crash(cluster, "selector", "junk")
    assert await statuses(first) == [200, 404]
    await crash(cluster, "ledger", "junk")
    second = await store()
    await cluster.daemon.drain()
    await cluster.restart_router()
    await cluster.settled()
    assert await statuses(first) == await statuses(second) == [200, 404]


async def test_a_loop_that_is_no_actor_is_restarted_and_counted(nursery, monkeypatch):
    def crash_once(self):
        monkeypatch.undo()
        raise ZeroDivisionError

    monkeypatch.setattr(Rediscovery, "_next_workers", crash_once)
    cluster = await start_cluster(nursery, "none")
    refused = await cluster.client.post(CHAT, cluster.client.chat_body("Hi") | {"model": "new"})
    assert refused.status == 404

    actor = (await cluster.actors())["upkeep:rediscovery"]
    assert (actor.state, actor.crashes) == ("running", 1)
    counted = b'warmroute_actor_restarts_total{kind="upkeep",reason="ZeroDivisionError"} 1'
    assert counted in (await cluster.admin.get("/metrics")).body
    await cluster.client.chat("Hello")
