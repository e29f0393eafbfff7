"""What one engine publishes, or fails to, touches only that engine's entries."""

import time

import msgspec
import pytest
from msgspec.structs import replace

from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.faults import metric, pin, view
from tests.support.waiting import eventually

TOKENS = list(range(4096))


def publish(worker, *events):
    worker.engine.publishers[0].send(msgspec.msgpack.encode([time.time(), events, 0]))


@pytest.mark.parametrize("replay", [True, False], ids=["replay", "no-replay"])
@pytest.mark.parametrize("loss", ["restart", "clear", "removal"])
async def test_a_worker_that_loses_its_cache_takes_no_other_entry_along(nursery, loss, replay):
    loser, keeper = workers = [await start_worker(nursery, "zmq") for _ in "ab"]
    specs = tuple(w.spec if replay else replace(w.spec, kv_replay=None) for w in workers)
    cluster = Cluster(nursery, workers, workers=specs, allow_pin_headers=True)
    await cluster.start_router()
    await cluster.settled()
    for worker in workers:
        await cluster.client.chat(document("shared"), pin(cluster, worker))
    await cluster.client.chat(document("own"), pin(cluster, loser))

    if loss == "restart":
        await loser.server.stop()
        await cluster.feed_lost(loser)
        await loser.server.start()
    elif loss == "clear":
        assert loser.engine.ranks[0].reset_cache()
    else:  # at once, so that its last events may still be on their way
        await cluster.admin.request("DELETE", f"/workers/{cluster.registered(loser).id}")
    await cluster.settled([keeper] if loss == "removal" else workers)

    reply = await cluster.client.chat(document("shared"))
    assert (reply.worker, reply.predicted_tokens) == (keeper.url, reply.cached_tokens)
    assert reply.cached_tokens >= 4000
    assert (await cluster.client.chat(document("own"))).predicted_tokens == 0


@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_garbage_is_counted_and_skipped(nursery, feed):
    cluster = await start_cluster(nursery, feed)
    [worker] = cluster.workers
    worker.engine.publishers[0].send(b"\xc1 not MessagePack")
    publish(worker, {"type": "BlockStored", "block_hashes": "none"})
    await cluster.client.chat(document("a"))
    await cluster.settled()
    reply = await cluster.client.chat(document("a"))
    assert reply.predicted_tokens == reply.cached_tokens >= 4000

    async def is_counted():
        return await metric(cluster, "kv_event_malformed_total") == 2

    await eventually(is_counted)
    assert not any(actor.restarts for actor in (await cluster.actors()).values())


@pytest.mark.parametrize("on_gpu", [True, False])
async def test_a_copy_on_the_cpu_beats_none_and_loses_to_one_on_a_gpu(nursery, on_gpu):
    cluster = await start_cluster(nursery, "bridge", "bridge", "bridge")
    _, offloaded, resident = cluster.workers
    hashes = list(range(1, len(TOKENS) // 16 + 1))

    def stored(medium):
        return ["BlockStored", hashes, None, TOKENS, 16, None, medium]

    publish(offloaded, stored("GPU"), stored("CPU"), ["BlockRemoved", hashes, "GPU"])
    if on_gpu:  # two copies, of which one goes
        publish(resident, stored("GPU"), stored("GPU"), ["BlockRemoved", hashes, "GPU"])

    async def are_heard():
        holders = [offloaded, resident] if on_gpu else [offloaded]
        return all([(await view(cluster, each))["feed"]["stored_blocks"] for each in holders])

    await eventually(are_heard)
    body = {"model": "sim", "prompt": TOKENS, "max_tokens": 1}
    reply = await cluster.client.post("/v1/completions", body)
    assert reply.worker == (resident if on_gpu else offloaded).url


async def test_a_snapshot_larger_than_a_websocket_message_arrives_whole(nursery):
    engine = {"block_size": 1, "kv_capacity_tokens": 200_000, "speed": 1000}
    cluster = await start_cluster(nursery, "bridge", engine=engine)
    body = {"model": "sim", "prompt": list(range(130_000)), "max_tokens": 1}  # 9 bytes a key
    assert (await cluster.client.post("/v1/completions", body)).status == 200
    await cluster.restart_router()
    await cluster.settled()
    assert await metric(cluster, "index_blocks", kind="exact") >= 130_000
