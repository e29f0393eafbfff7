"""A feed that cannot be believed is named, replaced by the approximate index, and forgiven."""

import pytest
from msgspec.structs import replace

from messages.config import ModelSettings
from tests.support.client import Client
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.faults import cause, metric, view
from tests.support.prefixes import ROOMY, fresh
from tests.support.waiting import eventually

COUNTS = ("predicted_cached_tokens", "reported_cached_tokens")


async def ask_twice(cluster, between=lambda: None):
    await cluster.client.chat(text := fresh())
    between()
    return await cluster.client.chat(text + " And then?")


async def until_cause(cluster, expected, between=lambda: None):
    """Send traffic until the worker's cause is this."""

    async def is_named():
        await ask_twice(cluster, between)
        assert await cause(cluster, cluster.workers[0]) == expected
        return await view(cluster, cluster.workers[0])

    return await eventually(is_named)


async def prediction_for_a_prompt_that_only_the_feed_saw(nursery, cluster):
    await Client(nursery, cluster.workers[0].url).chat(text := fresh())
    await cluster.settled()
    reply = await cluster.client.chat(text + " And then?")
    assert reply.cached_tokens > 900
    return reply.predicted_tokens / reply.cached_tokens


async def assert_degraded(cluster, expected, detail, remedy, between=lambda: None):
    shown = await until_cause(cluster, expected, between)
    assert (shown["status"], shown["available"], shown["feed_trusted"]) == ("degraded", True, False)
    assert detail in shown["degraded"]["detail"] and remedy in shown["degraded"]["remedy"]
    assert await metric(cluster, "degraded_workers", cause=expected) == 1
    reply = await ask_twice(cluster)
    assert reply.cached_tokens > 900
    assert reply.predicted_tokens == pytest.approx(reply.cached_tokens, rel=0.15)


async def assert_recovers(nursery, cluster):
    shown = await until_cause(cluster, None)
    assert (shown["status"], shown["feed_trusted"]) == ("ready", True)
    assert await prediction_for_a_prompt_that_only_the_feed_saw(nursery, cluster) == 1

    async def is_counted():
        now = await view(cluster, cluster.workers[0])
        return all(now[count] > shown[count] + 900 for count in COUNTS)

    await eventually(is_counted)
    assert await metric(cluster, "degraded_workers") == 0


@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_a_silent_feed(nursery, feed):
    cluster = await start_cluster(nursery, feed, engine=ROOMY)
    [publisher] = cluster.workers[0].engine.publishers
    publisher.lose_batches = 10**9
    await assert_degraded(cluster, "feed_silent", "no KV events", "--kv-events-config")
    publisher.lose_batches = 0
    await assert_recovers(nursery, cluster)


async def test_a_bridge_that_is_down(nursery):
    cluster = await start_cluster(nursery, "bridge", engine=ROOMY)
    await cluster.workers[0].bridge.stop()
    await assert_degraded(cluster, "feed_down", "feed is down", "bridge")
    await cluster.workers[0].bridge.start()
    await assert_recovers(nursery, cluster)


async def test_a_wrong_block_size(nursery):
    worker = await start_worker(nursery, "bridge", **ROOMY)
    cluster = Cluster(nursery, [worker], workers=(replace(worker.spec, block_size=32),))
    await cluster.start_router()
    await cluster.settled()
    await assert_degraded(cluster, "block_size_mismatch", "is 32", "set it to 16")
    for _ in range(8):
        await ask_twice(cluster)
    await cluster.daemon.reload(replace(cluster.config, workers=(worker.spec,)))

    async def is_forgiven_without_traffic():
        return await cause(cluster, worker) is None

    await eventually(is_forgiven_without_traffic)
    await assert_recovers(nursery, cluster)


async def test_a_wrong_chat_template(nursery, real_tokenizer, wrong_template):
    right = ModelSettings(tokenizer=real_tokenizer)
    models = {"sim": replace(right, chat_template=wrong_template)}
    cluster = await start_cluster(nursery, "bridge", engine=ROOMY, models=models)
    await assert_degraded(cluster, "template_mismatch", "tokens here had", "chat_template")
    await cluster.daemon.reload(replace(cluster.config, models={"sim": right}))
    await assert_recovers(nursery, cluster)


async def test_predictions_that_the_engine_contradicts(nursery):
    cluster = await start_cluster(nursery, "bridge", engine=ROOMY)
    worker = cluster.workers[0]
    scheduler = worker.engine.ranks[0].scheduler

    async def is_contradicted():
        await cluster.client.chat(text := fresh())
        await cluster.settled()
        assert scheduler.reset_cache()
        scheduler.batches.clear()  # the feed never hears of it
        await cluster.client.chat(text)
        worker.engine.ranks[0].reset_cache()
        return await cause(cluster, worker) == "predictions_contradicted"

    await eventually(is_contradicted)
    shown = await view(cluster, worker)
    assert shown["predicted_cached_tokens"] > 5000 and shown["reported_cached_tokens"] == 0
    assert await prediction_for_a_prompt_that_only_the_feed_saw(nursery, cluster) == 0
    await assert_degraded(cluster, "predictions_contradicted", "cached_tokens", "kv_events")
    await assert_recovers(nursery, cluster)


async def test_a_silent_rank(nursery):
    cluster = await start_cluster(nursery, "zmq", engine={"ranks": 2, **ROOMY})
    publisher = cluster.workers[0].engine.publishers[1]
    publisher.lose_batches = 10**9
    assert "Rank 1" in (await until_cause(cluster, "feed_silent"))["degraded"]["detail"]
    publisher.lose_batches = 0
    await until_cause(cluster, None)


async def test_joining_late_without_replay(nursery):
    worker = await start_worker(nursery, "zmq", **ROOMY)
    await Client(nursery, worker.url).chat(fresh())
    cluster = Cluster(nursery, [worker], workers=(replace(worker.spec, kv_replay=None),))
    await cluster.start_router()

    async def is_ready():
        return (await cluster.client.get("/readiness")).status == 200

    async def is_incomplete():
        await cluster.client.chat(fresh())
        return await cause(cluster, worker) == "feed_incomplete"

    await eventually(is_ready)
    await eventually(is_incomplete)
    await assert_degraded(cluster, "feed_incomplete", "were missed", "replay_endpoint")
    assert worker.engine.ranks[0].reset_cache()
    await assert_recovers(nursery, cluster)
