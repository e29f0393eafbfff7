"""Keys share a full engine, a held prompt keeps its place, and a host tier is found out."""

import pytest
import trio

from messages.config import ClientKey
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.pressure import (
    CONTEXT_TOKENS,
    finish,
    held_turn,
    start_crowded_cluster,
    take_turn,
)
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

with_processes = pytest.mark.parametrize("processes", [1, 2])

KEYS = tuple(ClientKey(name=name, key=name) for name in ("batch", "chat"))


def arrivals(cluster):
    """The ids of the requests that have reached the engine, in order."""
    return [request.headers.get("x-request-id") for request in cluster.workers[0].engine.received]


async def reasons_to_wait(cluster):
    return [each["reason"] for each in (await cluster.admin.get("/queue")).json["longest_waiting"]]


@pytest.mark.parametrize("tokens", [3000, 8000])
@with_processes
async def test_a_chat_passes_a_batch_that_waits_in_the_router(nursery, processes, tokens):
    engine = {"kv_capacity_tokens": tokens * 7 // 2, "speed": 100}
    cluster = await start_cluster(
        nursery, "none", engine=engine, client_keys=KEYS, gateway_processes=processes
    )
    go_on = trio.Event()
    cluster.workers[0].engine.faults.extend([Fault(hold=go_on)] * 3)

    async def ask(key, name, text, stream):  # which must succeed
        headers = {"authorization": f"Bearer {key}", "x-request-id": name}
        await cluster.client.chat(text, headers, stream=stream)

    async def three_run_and_the_rest_wait():
        reasons = await reasons_to_wait(cluster)
        assert (len(arrivals(cluster)), len(reasons)) == (3, 5)
        assert set(reasons) - {None} == {"workers_full"}  # None: only behind others
        return True

    async with trio.open_nursery() as batch:
        for name in "abcdefgh":
            batch.start_soon(ask, "batch", name, document(name, tokens), False)
        await eventually(three_run_and_the_rest_wait)
        await ask("chat", "chat", document("chat", 100), True)
        go_on.set()
    assert (arrivals(cluster).index("chat"), len(arrivals(cluster))) == (3, 9)


@pytest.mark.parametrize(("prompt", "first"), [("early", "again"), ("other", "later")])
async def test_a_prompt_that_is_sent_again_keeps_its_place(nursery, monkeypatch, prompt, first):
    # One process: two could bring requests to the engine in another order than they were booked.
    cluster = await start_crowded_cluster(nursery, monkeypatch)

    async def nobody_waits():
        return not await reasons_to_wait(cluster)

    async with held_turn(cluster, "early"):
        pass
    await eventually(nobody_waits)
    async with held_turn(cluster, "later"), held_turn(cluster, prompt, "again"):
        await finish(cluster, "a")
        sent = await eventually(lambda: [n for n in arrivals(cluster) if n in ("again", "later")])
    assert sent[0] == first
    assert "early" not in arrivals(cluster)


@pytest.mark.parametrize("host_tokens", [0, 100_000])
@with_processes
async def test_a_host_tier_is_learned_from_cached_tokens(nursery, processes, host_tokens):
    engine = {"kv_capacity_tokens": 20_000, "host_capacity_tokens": host_tokens, "speed": 100}
    cluster = await start_cluster(
        nursery, "none", engine=engine, cache_wait_secs=0, gateway_processes=processes
    )
    for name in "abcdefgh" * 3:
        await take_turn(cluster, name)
    await cluster.settled()
    [worker] = (await cluster.admin.get("/workers")).json["workers"]
    assert worker["kv_capacity_tokens"] == 20_000
    if host_tokens:
        assert 8 * CONTEXT_TOKENS <= worker["kept_tokens"] <= host_tokens
    else:
        assert worker["kept_tokens"] == 20_000
