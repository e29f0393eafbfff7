"""Load counts sequences, and a context window only one of them."""

from collections import Counter
from contextlib import AsyncExitStack

import pytest

from actors.selector.policies import BUILT_IN
from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.grpc import route, start_grpc_worker

CHAT = "/v1/chat/completions"
WEIGH_LOAD = sorted(BUILT_IN.keys() - {"round_robin", "random", "consistent_hashing"})


async def beside_64_answers(cluster):
    """How many of 24 chats, which all keep running, join the worker that decodes them."""
    async with AsyncExitStack() as running:

        async def start(name, tokens, **fields):
            body = cluster.client.chat_body(document(name, tokens), max_tokens=1500, **fields)
            reply = await running.enter_async_context(cluster.client.open("POST", CHAT, body))
            await reply.read(events=2)
            return reply.worker

        busy = await start("many", 20, n=64)
        joined = Counter([await start(f"single {number}", 200) for number in range(24)])[busy]
    assert not (await cluster.selector_status()).plugin_failures
    return joined


@pytest.mark.parametrize("policy", WEIGH_LOAD)
async def test_single_chats_avoid_a_worker_that_decodes_64_answers(nursery, policy):
    cluster = await start_cluster(nursery, "none", "none", engine={"speed": 1}, policy=policy)
    assert await beside_64_answers(cluster) <= 3
    await cluster.settled()


async def test_so_they_do_over_grpc(nursery):
    workers = [await start_grpc_worker(nursery, "none", speed=1) for _ in range(2)]
    assert await beside_64_answers(await route(nursery, *workers, policy="cache_aware")) <= 3


async def test_a_reservation_counts_its_chats_answers(nursery):
    cluster = await start_cluster(nursery, "none", "none", policy="cache_aware")

    async def reserve(name, **fields):
        body = {"selection_id": name, "chat": cluster.client.chat_body(name, **fields)}
        return (await cluster.admin.post("/select_and_reserve", body)).json["worker_id"]

    busy = await reserve("many", n=64)
    assert busy not in {await reserve(f"single{number}") for number in range(8)}


async def test_a_batch_needs_a_window_only_for_its_longest_prompt(nursery):
    workers = [await start_worker(nursery, "none", kv_capacity_tokens=n) for n in (2048, 32768)]
    cluster = Cluster(nursery, workers, policy="round_robin")
    await cluster.start_router()
    await cluster.settled()

    async def served(*sizes):
        prompts = [document(str(number), size) for number, size in enumerate(sizes)]
        body = {"model": "sim", "prompt": prompts, "max_tokens": 1}
        return {(await cluster.client.post("/v1/completions", body)).worker for _ in range(2)}

    assert await served(*[500] * 8) == {worker.url for worker in workers}
    assert await served(10, 3000) == {workers[1].url}
