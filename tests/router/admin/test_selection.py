"""The selection API, on the admin port of a whole daemon."""

from functools import partial

import pytest
import trio

from actors.blockkeys import chain, pack_tokens
from actors.runtime.replies import ask
from messages.supervision import RestartChild
from tests.router.admin.selections import TOKENS, free, loads, post
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.waiting import eventually

KEYS = chain(pack_tokens(TOKENS), 64, 0)


async def warm(cluster):
    body = {"model": "sim", "prompt": TOKENS[:130], "max_tokens": 1}
    holder = cluster.served(await cluster.client.post("/v1/completions", body))
    await cluster.settled()
    return cluster.registered(holder)


@pytest.mark.parametrize(
    "prompt",
    [
        {"token_ids": TOKENS},
        {"sequence_hashes": KEYS, "isl_tokens": 160},
        {
            "block_hashes": [0] * 10,
            "sequence_hashes": [key - 2**64 if key >= 2**63 else key for key in KEYS],
            "isl_tokens": 160,
        },
    ],
)
async def test_questions_see_the_engines_caches_and_book_nothing(nursery, prompt):
    cluster = await start_cluster(nursery, "zmq", "bridge")
    holder = await warm(cluster)
    assert await post(cluster, "/select", **prompt) == {
        "model_name": "sim",
        "routing_group": "default",
        "worker_id": holder.id,
        "dp_rank": 0,
        "endpoint": holder.url,
        "block_size": 16,
        "effective_prefill_tokens": 32,
        "overlap": {"longest_matched": 128, "gpu": 128, "cpu": 128, "disk": 128, "dp": {"0": 128}},
    }
    scores = await post(cluster, "/overlap_scores", **prompt)
    assert (scores["block_size"], scores["num_blocks"]) == (16, 10)
    held = {
        row["worker_id"]: (row["device_blocks"], row["disk_blocks"]) for row in scores["workers"]
    }
    assert held == {holder.id: (8, 8), 3 - holder.id: (0, 0)}
    potential = await post(cluster, "/potential_loads", **prompt)
    owed = {row["worker_id"]: row["potential_prefill_tokens"] for row in potential}
    assert owed == {holder.id: 32, 3 - holder.id: 160}
    assert await loads(cluster) == [(0, 0, 0)] * 2
    salted = await post(cluster, "/select", token_ids=TOKENS, cache_salt="other")
    assert salted["effective_prefill_tokens"] == 160


@pytest.mark.parametrize("policy", ["fastest", "kv_cost", "round_robin"])
async def test_the_life_of_a_reservation(nursery, policy):
    cluster = await start_cluster(nursery, "zmq", policy=policy)
    reserved = await post(cluster, "/select_and_reserve", token_ids=TOKENS)
    name, path = reserved["selection_id"], f"/reservations/{reserved['selection_id']}"
    assert (reserved["isl_tokens"], reserved["overlap"]["gpu"]) == (160, 0)
    if policy != "round_robin":
        assert [key % 2**64 for key in reserved["sequence_hashes"]] == KEYS
    assert await loads(cluster) == [(160, 10, 1)]
    again = await post(cluster, "/select_and_reserve", 409, token_ids=TOKENS, selection_id=name)
    assert again == "reservation_exists"
    for _ in range(2):
        assert await post(cluster, f"{path}/prefill_complete") == {"status": "ok"}
        assert (await cluster.admin.post(f"{path}/output_block")).status == 200
    assert await loads(cluster) == [(0, 12, 1)]
    await post(cluster, f"{path}/output_block", decay_fraction=0)
    assert await loads(cluster) == [(0, 0 if policy == "kv_cost" else 10, 1)]
    assert [await free(cluster, name), await free(cluster, name)] == [200, 404]
    assert await loads(cluster) == [(0, 0, 0)]


async def test_a_remembered_selection_books_once_and_an_explicit_one_where_told(nursery):
    cluster = await start_cluster(nursery, "none", "none", policy="round_robin")
    chosen = await post(cluster, "/select", token_ids=TOKENS, selection_id="a")
    booked = await post(cluster, "/reservations", 201, selection_id="a")
    assert booked["worker_id"] == chosen["worker_id"]
    await free(cluster, "a")
    assert await post(cluster, "/reservations", 404, selection_id="a") == "selection_not_found"
    explicit = partial(post, cluster, "/reservations", selection_id="b", token_ids=TOKENS)
    assert await explicit(503, worker_id=9) == "no_available_workers"
    await explicit(201, worker_id=2, effective_prefill_tokens=0)
    assert await loads(cluster) == [(0, 0, 0), (0, 10, 1)]


async def test_a_stale_attempt_cannot_free_a_newer_one(nursery):
    cluster = await start_cluster(nursery, "none")
    reserve = partial(post, cluster, "/select_and_reserve", token_ids=TOKENS, selection_id="a")
    old = (await reserve())["attempt"]
    assert await free(cluster, f"a?attempt={old}") == 200
    new = (await reserve())["attempt"]
    assert await free(cluster, f"a?attempt={old}") == 409
    assert await free(cluster, "a?attempt=x") == 400
    assert (await cluster.selector_status()).in_flight == 1
    assert await free(cluster, f"a?attempt={new}") == 200


@pytest.mark.parametrize("ttl_secs", [0.05, 300])
async def test_expiry_or_a_restart_of_the_actor_frees_a_reservation(nursery, ttl_secs):
    cluster = await start_cluster(nursery, "none", reservation_ttl_secs=ttl_secs)
    await post(cluster, "/select_and_reserve", token_ids=TOKENS, selection_id="a")
    if ttl_secs == 300:
        assert await ask(cluster.core.supervisor, partial(RestartChild, "reservations", "drill"))
    await cluster.settled()
    assert await free(cluster, "a") == 404


async def test_a_queued_caller_is_served_in_time_and_one_that_hangs_up_leaks_nothing(nursery):
    cluster = await start_cluster(nursery, "none", worker_max_concurrent_requests=1)
    reserve = partial(post, cluster, "/select_and_reserve", token_ids=TOKENS)

    async def pending(count):
        (partition,) = (await cluster.admin.get("/loads")).json
        assert len(partition["loads"]) == 1  # overloaded, and still listed
        return (partition["pending_count"], partition["pending_isl_tokens"]) == (count, count * 160)

    await reserve(selection_id="a")
    assert await post(cluster, "/select", 429, token_ids=TOKENS) == "workers_overloaded"
    await post(cluster, "/reservations", 429, selection_id="c", worker_id=1, token_ids=TOKENS)
    async with trio.open_nursery() as callers:
        callers.start_soon(partial(reserve, selection_id="b"))
        await eventually(partial(pending, 1))
        callers.cancel_scope.cancel()
    await eventually(partial(pending, 0))
    async with trio.open_nursery() as callers:
        callers.start_soon(partial(reserve, selection_id="b"))
        await eventually(partial(pending, 1))
        await free(cluster, "a")
    assert await free(cluster, "b") == 200
    await cluster.settled()


async def test_constraints_groups_and_overrides(nursery):
    cluster = await start_cluster(nursery, "zmq", "zmq", policy="kv_cost")
    holder = (await warm(cluster)).id
    other = 3 - holder
    labels = {"zone": "b", "routing_group": "batch"}
    await cluster.admin.request("PATCH", f"/workers/{other}", {"labels": labels})
    await cluster.settled()
    select = partial(post, cluster, "/select", token_ids=TOKENS)
    for asked in (
        {"pinned_worker": {"worker_id": other, "dp_rank": 0}},
        {"allowed_worker_ids": [other]},
        {"routing_constraints": {"required_taints": ["zone=b"]}},
        {"routing_constraints": {"preferred_taints": {"zone": 5}}},
        {"routing_group": "batch"},
    ):
        assert (await select(**asked))["worker_id"] == other, asked
    blind = {"overlap_score_credit": 0}
    assert {(await select())["worker_id"] for _ in range(5)} == {holder}
    assert len({(await select(router_config_override=blind))["worker_id"] for _ in range(30)}) == 2
    pin = {"pinned_worker": {"worker_id": 1}, "allowed_worker_ids": [2]}
    assert await select(400, **pin) == "pinned_worker_not_allowed"
    assert await select(503, routing_group="nobody") == "workers_filtered_out"
    assert await select(503, routing_group="prefill") == "no_available_workers"
    assert await select(404, model_name="other") == "model_not_found"


async def test_bad_bodies_are_refused_with_the_cause(nursery):
    cluster = await start_cluster(nursery, "zmq")
    one = {"token_ids": [1]}
    for body, cause in (
        (b"{", "JSON"),
        (b"[]", "object"),
        (b'{"session_id": "\xff"}', "JSON"),
        ({}, "give token_ids"),
        ({"token_ids": []}, "token_ids"),
        ({"token_ids": [2**32]}, "token_ids[0]"),
        ({"sequence_hashes": [1]}, "isl_tokens"),
        ({"sequence_hashes": [2**64], "isl_tokens": 16}, "64-bit"),
        ({"sequence_hashes": [1, 2, 3], "isl_tokens": 16}, "do not fill"),
        ({"sequence_hashes": [1], "block_hashes": [], "isl_tokens": 16}, "same length"),
        (one | {"selection_id": "a/b"}, "selection_id"),
        (one | {"pined_worker": 1}, "pined_worker"),
        (one | {"router_config_override": {"router_temperature": -1}}, "router_temperature"),
    ):
        reply = await cluster.admin.post("/select_and_reserve", body)
        assert reply.status == 400 and cause in reply.json["error"]["message"], reply
    await post(cluster, "/reservations/a/output_block", 400, decay_fraction=2)
    await post(cluster, "/reservations", 400, selection_id="a", **one)
    await cluster.settled()


async def test_the_dump_lists_what_the_engine_holds(nursery):
    cluster = await start_cluster(nursery, "bridge")
    await warm(cluster)
    dump = (await cluster.admin.get("/dump")).json["sim:default"]
    (held,) = [event for event in dump["events"] if event["tier"] == "device"]
    assert set(held["keys"]) == set(KEYS[:8])
    assert (dump["block_size"], dump["truncated"]) == (16, False)
    cut = (await cluster.admin.get("/dump?max_blocks=3")).json["sim:default"]
    assert cut["truncated"] and sum(len(event["keys"]) for event in cut["events"]) == 3


async def test_readiness(nursery):
    empty = await start_cluster(nursery)
    reply = await empty.admin.get("/ready")
    assert (reply.status, reply.json["ready"]) == (503, False)
    assert await post(empty, "/select", 503, token_ids=TOKENS) == "no_available_workers"
    reply = await (await start_cluster(nursery, "none")).admin.get("/ready")
    assert (reply.status, reply.json["schedulable_workers"]) == (200, 1)


async def test_a_sessions_lineage(nursery):
    cluster = await start_cluster(nursery, "none", session_lineage=True)
    for text in (document("a", 300), document("a", 600), document("b", 300)):
        await cluster.client.chat(text, {"x-session-id": "team/7"})
    branches = (await cluster.admin.get("/sessions/team/7/lineage")).json["branches"]
    assert len(branches) == 2 and len(branches[0]) > len(branches[1])
    assert (await cluster.admin.get("/sessions/other/lineage")).status == 404


async def test_a_body_without_an_id_or_with_an_unknown_field_is_refused(nursery):
    cluster = await start_cluster(nursery, "none")
    prompt = {"token_ids": [1, 2], "is_eagle": False}
    assert await post(cluster, "/reservations", 400, worker_id=1, **prompt) == "invalid_request"
    assert await post(cluster, "/select", 400, advisory=True, **prompt) == "invalid_request"
