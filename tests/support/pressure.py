"""A cluster whose one cache is full of contexts that the router expects to return."""

from contextlib import asynccontextmanager

import trio

from actors.selector.pressure import returns
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

CONTEXT_TOKENS = 6000


async def start_crowded_cluster(nursery, monkeypatch, feed="none", **config):
    """Two agents have taken turns, and a third's context would not fit beside theirs."""
    # Their pauses last milliseconds. They must still be expected back however slow the test is.
    monkeypatch.setattr(returns, "_HORIZON_GAPS", 1e6)
    engine = {"kv_capacity_tokens": 13_600, "speed": 100}
    cluster = await start_cluster(nursery, feed, engine=engine, **config)

    async def are_expected_back():
        for name in "ab" * 12:
            await take_turn(cluster, name)
        pressure = (await cluster.selector_status()).pressure["sim"]
        return pressure.working_set_tokens > 1.5 * CONTEXT_TOKENS

    await eventually(are_expected_back)
    return cluster


async def take_turn(cluster, name, headers=None, **fields):
    headers = {"x-claude-code-session-id": name, **(headers or {})}
    return await cluster.client.chat(document(name, CONTEXT_TOKENS), headers, **fields)


async def finish(cluster, name):
    """The agent says that its context will not be sent again."""
    await take_turn(cluster, name, {"x-claude-code-request-class": "compaction"})


@asynccontextmanager
async def held_turn(cluster, name, request_id=None, **fields):
    """Sends a new agent's turn, and waits until it is held.

    It yields a list, which gets the reply. Leaving the block hangs up.
    """
    replies, request_id = [], request_id or name

    async def send():
        replies.append(await take_turn(cluster, name, {"x-request-id": request_id}, **fields))

    async def is_held():
        waiting = (await cluster.admin.get("/queue")).json["longest_waiting"]
        return (request_id, "cache_pressure") in [(w["request_id"], w["reason"]) for w in waiting]

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send)
        await eventually(is_held)
        yield replies
        nursery.cancel_scope.cancel()
