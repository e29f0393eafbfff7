import pytest
from msgspec.structs import replace

from tests.support.client import document
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.sim.engine import Fault


async def test_a_request_is_explained_by_its_id(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge", "bridge")
    drained = cluster.registered(cluster.workers[2])
    await cluster.admin.request("PATCH", f"/workers/{drained.id}", {"draining": True})
    await cluster.client.chat(document("secret"))
    await cluster.settled(cluster.workers[:2])
    reply = await cluster.client.chat(document("secret"), {"x-request-id": "team/a:1"})

    explained = await cluster.admin.get("/explanations/team/a:1")
    [attempt] = explained.json["attempts"]
    winner, loser = attempt["candidates"]
    assert (winner["chosen"], loser["chosen"], attempt["basis"]) == (True, False, "fastest")
    assert winner["url"] == attempt["chosen"]["url"] == reply.worker
    assert winner["facts"]["cached_tokens"] >= reply.cached_tokens > loser["facts"]["cached_tokens"]
    assert winner["cost"] == pytest.approx(sum(winner["terms"].values()))
    assert winner["terms"]["prefill"] < loser["terms"]["prefill"]
    example = {"worker_id": drained.id, "url": drained.url, "rank": 0}
    assert attempt["excluded"] == [{"reason": "draining", "count": 1, "examples": [example]}]
    assert b"secret" not in explained.body

    listed = (await cluster.admin.get("/explanations")).json["decisions"]
    assert [each["request_id"] == "team/a:1" for each in listed] == [True, False]
    missing = await cluster.admin.get("/explanations/other")
    assert (missing.status, missing.json["error"]["code"]) == (404, "explanation_not_found")


async def test_retries_and_refusals_are_kept(nursery):
    cluster = await start_cluster(nursery, "none", "none", policy="round_robin")
    for worker in cluster.workers:
        worker.engine.faults.append(Fault(status=503))
    await cluster.client.chat("hello", {"x-request-id": "retried"})
    first, second, *_ = (await cluster.admin.get("/explanations/retried")).json["attempts"]
    [excluded] = second["excluded"]
    assert (excluded["reason"], excluded["examples"]) == ("failed_this_request", [first["chosen"]])
    assert first["candidates"][0]["cost"] is None

    headers = {"x-request-id": "refused", "x-warmroute-require-labels": "absent"}
    await cluster.client.post("/v1/chat/completions", cluster.client.chat_body("hello"), headers)
    [attempt] = (await cluster.admin.get("/explanations/refused")).json["attempts"]
    assert (attempt["basis"], attempt["chosen"]) == ("workers_filtered_out", None)


async def test_a_dry_run_foretells_the_choice_and_leaves_no_trace(nursery):
    cluster = await start_cluster(nursery, "bridge", "bridge")
    admin, body = cluster.admin, cluster.client.chat_body(document("a"))
    warm = await cluster.client.chat(document("a"))
    await cluster.settled()

    [attempt] = (await admin.post("/explain", body)).json["attempts"]
    assert attempt["chosen"]["url"] == warm.worker and attempt["cached_tokens"] > 3000
    assert attempt["prompt_tokens"] == warm.usage["prompt_tokens"]
    labelled = await admin.post("/explain", body, {"x-warmroute-require-labels": "absent"})
    assert "'absent'" in labelled.json["attempts"][0]["refusal"]
    tokens = await admin.post("/explain?route=/v1/completions", {"prompt": [1, 2, 3]})
    assert tokens.json["attempts"][0]["prompt_tokens"] == 3
    assert len((await admin.get("/explanations")).json["decisions"]) == 1
    assert (await cluster.selector_status()).in_flight == 0

    for path, bad, headers, code in (
        ("/explain", b"{", {}, "invalid_json"),
        ("/explain", {"model": "other"}, {}, "model_not_found"),
        ("/explain", body, {"x-prompt-tokens": "many"}, "invalid_header"),
        ("/explain?route=/nowhere", body, {}, "route_not_found"),
        ("/explain?route=/v1/responses/a/cancel", body, {}, "invalid_request"),
    ):
        assert (await admin.post(path, bad, headers)).json["error"]["code"] == code


async def test_a_dry_run_explains_both_legs_of_a_disaggregated_model(nursery):
    workers = {role: await start_worker(nursery, "none") for role in ("decode", "prefill")}
    specs = tuple(replace(worker.spec, role=role) for role, worker in workers.items())
    cluster = Cluster(nursery, list(workers.values()), workers=specs)
    await cluster.start_router()
    await cluster.settled()
    reply = await cluster.admin.post("/explain", cluster.client.chat_body("hello"))
    chosen = {leg["role"]: leg["chosen"]["url"] for leg in reply.json["attempts"]}
    assert chosen == {role: worker.url for role, worker in workers.items()}
