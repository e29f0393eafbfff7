"""Dynamo's bodies for workers, queue classes and direct bookings; and who holds a lineage."""

import pytest

from actors.blockkeys import chain, pack_tokens
from messages.config import QueueClass
from tests.router.admin.selections import TOKENS, free, loads, post
from tests.support.client import document
from tests.support.cluster import start_cluster, start_worker
from tests.support.waiting import eventually


async def test_a_queue_class_is_named_in_the_body_or_in_dynamos_header(nursery):
    cluster = await start_cluster(nursery, "none", queue_classes={"batch": QueueClass()})
    await post(cluster, "/select_and_reserve", token_ids=TOKENS, queue_class="batch")
    refusal = await post(cluster, "/select_and_reserve", 400, token_ids=TOKENS, queue_class="no")
    assert refusal == "request_rejected"
    for name, status in (("batch", 200), ("no", 400)):
        header = {"x-dynamo-meta-policy-class": name}
        assert (await cluster.admin.post("/select", {"token_ids": TOKENS}, header)).status == status


async def test_a_direct_booking_takes_the_callers_cached_tokens(nursery):
    cluster = await start_cluster(nursery, "zmq")
    body = {"selection_id": "r", "worker_id": 1, "token_ids": TOKENS}
    for stated, booked in ((48, 48), (0, 0), (9999, 160)):
        await post(cluster, "/reservations", 201, **body, effective_prefill_tokens=stated)
        assert (await loads(cluster))[0][0] == booked
        assert await free(cluster, "r") == 200


async def test_a_running_requests_blocks_stay_in_the_approximate_index(nursery):
    cluster = await start_cluster(nursery, "none", engine={"kv_capacity_tokens": 512})

    async def crowd_out():
        for first in range(2000, 7000, 1000):
            body = {"token_ids": list(range(first, first + 256)), "selection_id": "other"}
            await post(cluster, "/select_and_reserve", **body)
            await free(cluster, "other")
        return (await post(cluster, "/select", token_ids=TOKENS))["overlap"]["gpu"]

    await post(cluster, "/select_and_reserve", token_ids=TOKENS, selection_id="long")
    await post(cluster, "/reservations/long/prefill_complete")
    await crowd_out()
    (dump,) = (await cluster.admin.get("/dump")).json.values()
    assert set(chain(pack_tokens(TOKENS), 256, 0)) <= set(dump["events"][0]["keys"])
    await free(cluster, "long")
    assert await crowd_out() == 0


async def test_a_worker_is_added_changed_listed_and_removed_in_dynamos_words(nursery):
    cluster, worker = await start_cluster(nursery), await start_worker(nursery, "zmq")
    body = {
        "endpoint": worker.url,
        "block_size": 16,
        "total_kv_blocks": 100,
        "kv_events_endpoints": {"0": worker.spec.kv_events},
        "routing_group": "blue",
        "taints": ["zone=a"],
        "max_num_batched_tokens": 8192,
    }
    added = await post(cluster, "/workers", 201, **body)
    assert (added["worker_id"], added["lifecycle"]) == (1, "incomplete")
    await cluster.settled([worker])
    await post(cluster, "/workers", 201, endpoint=worker.url + "/", worker_id=1, taints=["spot"])
    await cluster.admin.request("PATCH", "/workers/1", {"total_kv_blocks": 200})
    (listed,) = (await cluster.admin.get("/workers?routing_group=blue")).json["workers"]
    assert (listed["lifecycle"], listed["not_schedulable_reasons"]) == ("schedulable", [])
    assert listed["labels"] == {"routing_group": "blue", "spot": ""}
    assert (listed["kv_capacity_tokens"], listed["model_name"]) == (3200, "sim")
    chosen = await post(cluster, "/select", token_ids=TOKENS, routing_group="blue")
    assert chosen["endpoint"] == worker.url
    for query in ("routing_group=default", "model_name=other"):
        assert (await cluster.admin.get(f"/workers?{query}")).json["workers"] == []
    assert (await cluster.admin.request("DELETE", "/workers/1")).status == 200


async def test_what_cannot_be_honoured_is_refused_by_name(nursery):
    cluster = await start_cluster(nursery)
    for fields in (
        {"worker_id": 77},
        {"data_parallel_start_rank": 4},
        {"total_kv_blocks": 5},
        {"kv_events_endpoints": {"0": "tcp://127.0.0.1:7001", "1": "tcp://127.0.0.1:7009"}},
        {"labels": {}},
    ):
        reply = await cluster.admin.post("/workers", {"endpoint": "http://127.0.0.1:9", **fields})
        assert reply.status == 400 and next(iter(fields)) in reply.json["error"]["message"]
    assert not cluster.core.fleet.value.workers


@pytest.mark.parametrize("feed", ["none", "bridge"])
async def test_a_lineage_names_its_worker_and_drops_what_was_evicted(nursery, feed):
    engine = {"kv_capacity_tokens": 4096}
    cluster = await start_cluster(nursery, feed, engine=engine, session_lineage=True)
    await cluster.client.chat(document("a", 1000), {"x-session-id": "s"})
    await cluster.settled()
    lineage = (await cluster.admin.get("/sessions/s/lineage")).json
    (holder,) = lineage["holders"]
    assert (holder["worker_id"], holder["endpoint"]) == (1, cluster.workers[0].url)
    assert holder["cached_tokens"] > 900 and len(lineage["branches"][0]) >= 15
    for name in "bcdef":
        await cluster.client.chat(document(name, 1000))

    async def is_gone():
        lineage = (await cluster.admin.get("/sessions/s/lineage")).json
        return (lineage["branches"], lineage["holders"]) == ([], [])

    await eventually(is_gone)
