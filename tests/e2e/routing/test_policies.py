"""Each policy, through the gateway."""

import pytest
import trio
from msgspec.structs import replace

from actors.selector.policies import BUILT_IN
from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.sim.engine import Fault, RiggedEngine
from tests.support.waiting import eventually

CACHE_READERS = ["fastest", "cache_aware", "cache_aware_length", "kv_cost"]


async def assert_no_fallback(cluster):
    await cluster.settled()
    assert not (await cluster.selector_status()).plugin_failures


@pytest.mark.parametrize("policy", BUILT_IN)
async def test_only_a_policy_that_reads_the_cache_tokenizes_and_opens_feeds(
    nursery, monkeypatch, policy
):
    tokenized, tokenize = [], RiggedEngine._tokenize
    monkeypatch.setattr(
        RiggedEngine, "_tokenize", lambda self, body: tokenized.append(body) or tokenize(self, body)
    )
    cluster = await start_cluster(nursery, "bridge", "zmq", policy=policy)
    await cluster.client.chat(document("a", 500))
    kinds = {actor.kind for actor in (await cluster.actors()).values()}
    used = [bool(tokenized), "subscriber" in kinds, "indexer" in kinds]
    assert used == [policy in CACHE_READERS] * 3
    await assert_no_fallback(cluster)


@pytest.mark.parametrize("feed", ["zmq", "none"])
@pytest.mark.parametrize("policy", ["cache_aware_length", "kv_cost", "prefix_hash"])
async def test_a_repeated_prefix_goes_to_its_holder(nursery, policy, feed):
    cluster = await start_cluster(nursery, feed, feed, feed, policy=policy)
    for name in "abcd":
        first = await cluster.client.chat(document(name, 1000))
        await cluster.settled()
        again = await cluster.client.chat(document(name, 1000) + " And then?")
        assert again.worker == first.worker and again.cached_tokens > 900
    await assert_no_fallback(cluster)


async def test_long_prompts_go_to_the_listed_worker_and_to_a_labelled_newcomer(nursery):
    settings = {"long_prefill_threshold": 2000, "long_prefill_indices": "1"}
    cluster = await start_cluster(
        nursery, "zmq", "zmq", policy="cache_aware_length", policy_settings=settings
    )
    short, long = cluster.workers

    async def worker_for(name, tokens, headers=None):
        body = {"model": "sim", "prompt": document(name, tokens), "max_tokens": 1}
        return (await cluster.client.post("/v1/completions", body, headers)).worker

    assert await worker_for("a", 100) == await worker_for("b", 100) == short.url
    assert await worker_for("c", 3000) == long.url
    assert await worker_for("d", 100, {"x-prompt-tokens": "5000"}) == long.url
    late = await start_worker(nursery, "none")
    await cluster.admin.post("/workers", {"url": late.url, "labels": {"pool": "long"}})
    await cluster.settled([late])
    assert await worker_for("e", 3000) == late.url


@pytest.mark.parametrize("policy", ["least_load", "power_of_two"])
async def test_a_busy_worker_is_avoided(nursery, policy):
    workers = [await start_worker(nursery, "none") for _ in range(2)]
    cluster = Cluster(nursery, workers, policy=policy, load_monitor_interval=600)
    await cluster.start_router()
    await cluster.settled()

    async def all_have_reported():
        return all(each.load.report for each in (await cluster.selector_status()).workers.values())

    await eventually(all_have_reported)
    release = trio.Event()
    async with trio.open_nursery() as requests:
        for count in range(1, 7):
            for worker in workers:
                worker.engine.faults.append(Fault(hold=release))
            requests.start_soon(cluster.client.chat, document("a", 500))
            await eventually(lambda n=count: sum(len(w.engine.received) for w in workers) == n)
        spread = [len(worker.engine.received) for worker in workers]
        release.set()
    assert spread == [3, 3]
    await assert_no_fallback(cluster)


async def test_a_routing_key_keeps_its_worker_across_a_restart(nursery):
    cluster = await start_cluster(nursery, "none", "none", "none", policy="consistent_hashing")

    async def owners():
        headers = [{"x-routing-key": f"user-{number}"} for number in range(20)]
        return [(await cluster.client.chat("Hello", each)).worker for each in headers]

    before = await owners()
    cluster.config = replace(cluster.config, workers=cluster.config.workers[::-1])
    await cluster.restart_router()
    await cluster.settled()
    assert await owners() == before and len(set(before)) > 1


async def test_kv_cost_counts_a_streams_output_blocks(nursery):
    cluster = await start_cluster(
        nursery, "none", policy="kv_cost", policy_settings={"router_track_output_blocks": True}
    )

    async def blocks():
        return (await cluster.admin.get("/loads")).json[0]["loads"][0]["potential_decode_blocks"]

    body = cluster.client.chat_body("Hello", max_tokens=100_000)
    async with cluster.client.open("POST", "/v1/chat/completions", body) as reply:
        await reply.read(events=200)
        assert await blocks() >= 10
    await assert_no_fallback(cluster)
    assert await blocks() == 0
