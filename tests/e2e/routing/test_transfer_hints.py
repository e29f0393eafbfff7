"""A worker copies a long prefix from a peer's host tier."""

import pytest
from msgspec.structs import replace

from tests.support.client import Client
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.remote_index import TOKENS as ADMIN_TOKENS
from tests.support.remote_index import in_use, start_replica
from tests.support.transfers import P2P, TOKENS, complete, prompt
from tests.support.waiting import eventually


def source_told_to(worker):
    return worker.engine.received[-1].body.get("kv_transfer_params", {}).get("remote_kv_source")


@pytest.mark.parametrize("processes", [1, 2])
async def test_the_prefix_is_copied_and_that_is_shown(nursery, processes):
    cluster = await start_cluster(
        nursery, "bridge", "zmq", engine=P2P, allow_pin_headers=True, gateway_processes=processes
    )
    holder, other = cluster.workers
    assert (await complete(cluster, holder)).cached_tokens == 0
    assert source_told_to(holder) is None

    reply = await complete(cluster, other)
    assert reply.cached_tokens == TOKENS
    source = source_told_to(other)
    assert source.pop("kv_request_id")
    assert source == {"remote_host": "127.0.0.1", "remote_port": holder.engine.settings.p2p_port}

    async def is_shown():
        explained = await cluster.admin.get(f"/explanations/{reply.headers['x-request-id']}")
        assert explained.status == 200
        hint = explained.json["attempts"][0]["transfer_hint"]
        assert (hint["url"], hint["tokens"]) == (holder.url, TOKENS)
        metrics = (await cluster.admin.get("/metrics")).body.decode()
        return f"warmroute_transfer_hint_tokens_total {TOKENS}" in metrics

    await eventually(is_shown)


async def test_the_selection_api_returns_a_hint_that_the_engine_takes(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge", engine=P2P, allow_pin_headers=True)
    holder, other = cluster.workers
    await complete(cluster, holder)
    pin = {"worker_id": cluster.registered(other).id}
    chosen = (
        await cluster.admin.post("/select", {"token_ids": prompt(), "pinned_worker": pin})
    ).json
    assert chosen["transfer_hint"]["worker_id"] == cluster.registered(holder).id
    assert chosen["effective_prefill_tokens"] == 1
    body = {"prompt": prompt(), "max_tokens": 1, **chosen["request_fields"]}
    assert (await Client(nursery, other.url).post("/v1/completions", body)).cached_tokens == TOKENS


async def test_a_client_cannot_write_a_hint(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge", engine=P2P, allow_pin_headers=True)
    port = cluster.workers[0].engine.settings.p2p_port
    source = {"remote_host": "127.0.0.1", "remote_port": port, "kv_request_id": "a"}
    forged = {"kv_transfer_params": {"remote_kv_source": source}}
    for fields in (forged, {"vllm_xargs": forged}):
        reply = await complete(cluster, None, **fields)
        assert (reply.status, reply.json["error"]["code"]) == (400, "kv_transfer_not_allowed")
    assert not any(worker.engine.received for worker in cluster.workers)


async def test_several_answers_get_no_hint(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge", engine=P2P, allow_pin_headers=True)
    holder, other = cluster.workers
    await complete(cluster, holder)
    assert (await complete(cluster, other, n=2)).status == 200
    assert source_told_to(other) is None


async def test_a_prefill_leg_keeps_its_hand_off_beside_the_hint(nursery):
    roles = ("prefill", "prefill", "decode")
    workers = [await start_worker(nursery, role=role, **P2P) for role in roles]
    cluster = Cluster(nursery, workers, allow_pin_headers=True)
    await cluster.start_router()
    await cluster.settled()
    await complete(cluster, None)
    [holder] = [worker for worker in workers[:2] if worker.engine.received]
    others = ",".join(str(cluster.registered(each).id) for each in workers if each is not holder)
    body = {"prompt": prompt(), "max_tokens": 1}
    await cluster.client.post("/v1/completions", body, {"x-warmroute-allow-workers": others})
    [copier] = [worker for worker in workers if source_told_to(worker)]
    assert copier.engine.received[-1].body["kv_transfer_params"]["do_remote_decode"]


@pytest.mark.parametrize(("peers", "noticed"), [(1, True), (7, False)])
async def test_lost_copies_are_a_finding_unless_each_may_be_the_first_from_a_peer(
    nursery, peers, noticed
):
    other, *holders = workers = [await start_worker(nursery, **P2P) for _ in range(1 + peers)]
    respelled = [
        replace(each.spec, kv_p2p=each.spec.kv_p2p.replace("127.0.0.1", "localhost"))
        for each in workers
    ]
    cluster = Cluster(nursery, workers, allow_pin_headers=True, workers=tuple(respelled))
    await cluster.start_router()
    await cluster.settled()
    for topic in range(7):
        await complete(cluster, holders[topic % peers], topic)
        assert (await complete(cluster, other, topic)).cached_tokens == 0
        assert source_told_to(other)
    await complete(cluster, other, 0)

    async def load_after_the_last():
        load = (await cluster.selector_status()).workers[cluster.registered(other).id].load
        return load.reported_cached_tokens and load

    load = await eventually(load_after_the_last)
    assert (load.transfers_fail, load.feed_trusted) == (noticed, True)


async def test_a_hint_names_the_port_of_the_rank_in_its_whole_group(nursery):
    holder, other = (
        await start_worker(nursery, first_rank=2, **P2P),
        await start_worker(nursery, **P2P),
    )
    base = replace(holder.spec, kv_p2p=f"tcp://127.0.0.1:{holder.engine.settings.p2p_port - 2}")
    cluster = Cluster(nursery, [holder, other], allow_pin_headers=True, workers=(base, other.spec))
    await cluster.start_router()
    await cluster.settled()
    await complete(cluster, holder)
    assert (await complete(cluster, other)).cached_tokens == TOKENS


async def test_a_replica_with_a_remote_index_gives_hints(nursery):
    index = await start_cluster(nursery, "bridge", "bridge", engine=P2P, **ADMIN_TOKENS)
    holder = index.served(await complete(index, None))
    [other] = [worker for worker in index.workers if worker is not holder]
    replica = await start_replica(nursery, index, allow_pin_headers=True)
    await in_use(replica)
    pin = {"x-warmroute-pin-worker": str(replica.registered(other).id)}
    reply = await replica.client.post("/v1/completions", {"prompt": prompt(), "max_tokens": 1}, pin)
    assert (reply.worker, reply.cached_tokens) == (other.url, TOKENS)
