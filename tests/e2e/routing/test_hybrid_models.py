"""Hybrid models, whose engines resume a prompt only at a checkpoint."""

import pytest
from msgspec.structs import replace

from router.commands.checks import check_fleet
from tests.support.client import document
from tests.support.cluster import CONFIG, start_cluster, start_worker
from tests.support.remote_index import TOKENS, in_use, start_replica
from tests.support.waiting import eventually

LAYERS = ["sliding_window", "mamba"]


def engine(layers, **more):
    return {"layers": layers, "window_tokens": 128, **more}


async def ask(cluster, name, number):
    """A question on a document. Gives the predicted and the reported cached tokens."""
    text = document(name, 2000) + document(f"question {number}", 300)
    reply = await cluster.client.chat(text, stream=False)
    await cluster.settled()
    return reply.predicted_tokens, reply.cached_tokens


async def shown(cluster):
    workers = (await cluster.admin.get("/workers")).json["workers"]
    return {(each["status"], each["checkpoints"]) for each in workers}


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_predictions_are_exact_through_evictions_and_a_restart(nursery, feed, layers):
    cluster = await start_cluster(
        nursery, feed, feed, engine=engine(layers, kv_capacity_tokens=8192)
    )
    for name in "abcdefgh":
        found = [await ask(cluster, name, number) for number in range(3)]
        assert found[:2] == [(0, 0), (0, 0)] and found[2][0] == found[2][1] > 1900
    await cluster.restart_router()
    await cluster.settled()
    assert await ask(cluster, "h", 3) == found[2]
    assert await ask(cluster, "a", 3) == (0, 0)
    assert await shown(cluster) == {("ready", "announced")}


@pytest.mark.parametrize("layers", LAYERS)
@pytest.mark.parametrize(
    ("feed", "framework"), [("none", "vllm"), ("none", "sglang"), ("bridge", "sglang")]
)
async def test_where_no_feed_shows_checkpoints_they_are_presumed(nursery, feed, framework, layers):
    cluster = await start_cluster(nursery, feed, feed, engine=engine(layers, framework=framework))
    assert await shown(cluster) == {("ready", "presumed")}
    found = [await ask(cluster, "a", number) for number in range(3)]
    assert found[:2] == [(0, 0), (0, 0)] and found[2][1] > 1900
    assert found[2][0] == pytest.approx(found[2][1], abs=100)


async def test_a_grpc_worker_is_known_for_a_hybrid_by_the_number_of_its_group(nursery):
    cluster = await start_cluster(nursery, "zmq", engine=engine("mamba", grpc=True))
    await ask(cluster, "first", 0)
    assert await shown(cluster) == {("ready", "presumed")}
    found = [await ask(cluster, "a", number) for number in range(3)]
    assert found[1] == (0, 0) and found[2][0] == pytest.approx(found[2][1], abs=100)
    assert found[2][1] > 1000


@pytest.mark.parametrize(("framework", "is_presumed"), [("vllm", False), ("sglang", True)])
async def test_check_says_what_it_can_follow(nursery, framework, is_presumed):
    worker = await start_worker(nursery, "bridge", **engine("mamba", framework=framework))
    findings = await check_fleet(replace(CONFIG, workers=(worker.spec,)), passive=False)
    assert {each.level for each in findings} == {"ok"} and "a hybrid model" in findings[0].detail
    assert any("does not show" in each.detail for each in findings) == is_presumed


async def test_a_remote_index_and_the_selection_api_heed_checkpoints(nursery):
    index = await start_cluster(nursery, "bridge", engine=engine("mamba"), **TOKENS)
    replica = await start_replica(nursery, index)

    async def serve(tokens):
        body = {"model": "sim", "prompt": tokens, "max_tokens": 1}
        reply = await replica.client.post("/v1/completions", body)
        await index.settled()
        return reply.predicted_tokens, reply.cached_tokens

    async def device_blocks(tokens):
        body = {"model_name": "sim", "token_ids": tokens}
        scores = await replica.admin.post("/overlap_scores", body)
        return scores.json["workers"][0]["device_blocks"]

    index.admin.headers = {"authorization": "Bearer all"}
    shared = list(range(160))
    await serve([*shared, *[1] * 40])
    await in_use(replica)
    await eventually(lambda: replica.registered(index.workers[0]).facts.checkpoints == "announced")
    assert await device_blocks([*shared, 2]) == 0
    assert await serve([*shared, *[2] * 40]) == (0, 0)
    assert await device_blocks([*shared, 3]) == 10
    assert await serve([*shared, *[3] * 40]) == (160, 160)
    assert await serve(shared) == (0, 0)  # its last token must be computed
