"""A repeated prefix goes to the engine that holds it, and the prediction is the engine's figure."""

import pytest

from messages.config import WorkerSpec
from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.prefixes import assert_follow_ups_hit, warm

POLICIES = ["fastest", "cache_aware"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("feeds", ["bridge bridge", "zmq zmq", "none none", "bridge zmq none"])
async def test_a_repeated_prefix_goes_to_its_holder(nursery, feeds, policy):
    cluster = await start_cluster(nursery, *feeds.split(), policy=policy)
    # Not streamed: first-token times on a busy machine would make some workers look slow.
    warmed = await warm(cluster, "abcdefg", stream=False)
    assert len({reply.worker for reply in warmed.values()}) == len(cluster.workers)
    await assert_follow_ups_hit(cluster, warmed)


async def test_round_robin_takes_turns_whatever_is_cached(nursery):
    cluster = await start_cluster(nursery, "none", "none", "none", policy="round_robin")
    workers = [(await cluster.client.chat(document("a"))).worker for _ in range(6)]
    assert len(set(workers)) == 3 and workers[:3] == workers[3:]


@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_a_restarted_router_knows_the_caches(nursery, feed):
    cluster = await start_cluster(nursery, feed, feed, feed)
    warmed = await warm(cluster, "abcd")
    await cluster.restart_router()
    await cluster.settled()
    await assert_follow_ups_hit(cluster, warmed)


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_a_rank_is_a_target_of_its_own(nursery, feed, framework):
    cluster = await start_cluster(nursery, feed, engine={"ranks": 3, "framework": framework})
    await assert_follow_ups_hit(cluster, await warm(cluster, "abcd"))
    ranks = [request.rank for request in cluster.workers[0].engine.received]
    assert set(ranks) == {0, 1, 2} and ranks == ranks[::-1]


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_a_bare_url_is_enough_to_find_the_publishers(nursery, framework):
    workers = [await start_worker(nursery, "zmq", ranks=2, framework=framework) for _ in "ab"]
    cluster = Cluster(nursery, workers, workers=tuple(WorkerSpec(url=w.url) for w in workers))
    await cluster.start_router()
    await cluster.settled()
    await assert_follow_ups_hit(cluster, await warm(cluster, "abcd"))


@pytest.mark.parametrize(
    ("framework", "tuned"), [("vllm", "tuned"), ("sglang", "sim:tuned")], ids=["vllm", "sglang"]
)
@pytest.mark.parametrize("feed", ["bridge", "none"])
async def test_salts_and_adapters_have_their_own_caches(nursery, feed, framework, tuned):
    engine = {"adapters": ("tuned",), "framework": framework}
    cluster = await start_cluster(nursery, feed, feed, engine=engine)
    salted = {"cache_salt": "one"}
    for fields in ({}, salted, {"cache_salt": "two"}, {"model": tuned}, {"model": tuned, **salted}):
        warmed = await warm(cluster, "a", **fields)
        assert warmed["a"].predicted_tokens == 0
        await assert_follow_ups_hit(cluster, warmed, **fields)


async def test_token_ids_are_matched_as_given(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge")
    body = {"model": "sim", "prompt": list(range(4096)), "max_tokens": 1}
    first = await cluster.client.post("/v1/completions", body)
    await cluster.settled()
    again = await cluster.client.post("/v1/completions", body)
    assert (again.worker, again.predicted_tokens, again.cached_tokens) == (first.worker, 4080, 4080)


@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_predictions_follow_evictions_lost_batches_resets_and_restarts(nursery, feed):
    cluster = await start_cluster(nursery, feed, engine={"kv_capacity_tokens": 10_000})
    worker = cluster.workers[0]

    async def cached(name):
        await cluster.settled()
        reply = await cluster.client.chat(document(name))
        assert reply.predicted_tokens == reply.cached_tokens
        return reply.cached_tokens

    worker.engine.publishers[0].lose_batches = 1
    await warm(cluster, "abc")
    assert 0 < await cached("a") < 4000
    assert worker.engine.ranks[0].reset_cache()
    assert await cached("a") == 0
    await worker.server.stop()
    await cluster.feed_lost(worker)
    await worker.server.start()
    assert await cached("a") == 0
    assert await cached("a") >= 4000


async def test_a_restarted_bridge_catches_up(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge")
    for worker in cluster.workers:
        await worker.bridge.stop()
        await cluster.feed_lost(worker)
    warmed = {name: await cluster.client.chat(document(name)) for name in "abc"}
    for worker in cluster.workers:
        await worker.bridge.start()
    await cluster.settled()
    await assert_follow_ups_hit(cluster, warmed)


async def test_workers_that_are_down_at_start_are_adopted(nursery):
    workers = [await start_worker(nursery, "bridge", api_key="key") for _ in "ab"]
    for worker in workers:
        await worker.server.stop()
    cluster = Cluster(nursery, workers)
    await cluster.start_router()
    assert (await cluster.client.get("/readiness")).status == 503

    await workers[0].server.start()
    await cluster.settled(workers[:1])
    assert (await cluster.client.get("/readiness")).status == 200
    assert (await cluster.client.chat("Hello")).worker == workers[0].url

    await workers[1].server.start()
    await cluster.settled()
    warmed = await warm(cluster, "abc")
    assert workers[1].url in {reply.worker for reply in warmed.values()}
    await assert_follow_ups_hit(cluster, warmed)


@pytest.mark.parametrize("policy", POLICIES)
async def test_a_prefix_moves_when_its_holder_dies(nursery, policy):
    cluster = await start_cluster(nursery, "bridge", "bridge", policy=policy)
    holder = cluster.served((await warm(cluster, "a"))["a"])
    await holder.server.stop()
    moved = await cluster.client.chat(document("a"))
    assert moved.worker != holder.url and moved.predicted_tokens == moved.cached_tokens == 0
