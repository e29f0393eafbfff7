import re

import trio
from prometheus_client.parser import text_string_to_metric_families

from messages.load import Load
from router.admin.metrics import FleetTotals
from tests.support.client import document
from tests.support.cluster import start_cluster, start_worker
from tests.support.waiting import eventually


async def scrape(cluster):
    families = list(
        text_string_to_metric_families((await cluster.admin.get("/metrics")).body.decode())
    )
    assert len({family.name for family in families}) == len(families)
    assert all(family.name.startswith("warmroute_") for family in families)
    return {
        (sample.name.removeprefix("warmroute_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def test_a_worker_is_added_changed_drained_and_removed(nursery):
    cluster = await start_cluster(nursery)
    admin, worker = cluster.admin, await start_worker(nursery, "none", api_key="${hunter2}")
    spec = {"url": worker.url + "/v1/", "api_key": "${hunter2}", "labels": {"pool": "long"}}
    added = await admin.post("/workers", spec)
    assert (added.status, added.json["url"], added.json["secrets"]) == (
        201,
        worker.url,
        ["api_key"],
    )
    assert (await admin.post("/workers", spec)).status == 409
    path = f"/workers/{added.json['id']}"
    await cluster.settled([worker])
    await cluster.client.chat("hello")

    listed = await admin.get("/workers")
    (shown,) = listed.json["workers"]
    assert (shown["status"], shown["models"], shown["origin"]) == ("ready", ["sim"], "api")
    drained = await admin.request("PATCH", path, {"draining": True, "labels": None, "ranks": 1})
    assert drained.json["status"] == "draining"
    assert drained.json["spec"] == {"url": worker.url, "ranks": 1}
    refused = await cluster.client.post("/v1/chat/completions", cluster.client.chat_body("hello"))
    assert refused.status == 503

    await admin.request("PATCH", path, {"draining": False})
    await cluster.settled([worker])
    await cluster.client.chat("the key survived both changes")
    removed = await admin.request("DELETE", path)
    assert removed.status == 200
    assert not any(b"hunter2" in reply.body for reply in (added, listed, drained, removed))
    for method in ("GET", "PATCH", "DELETE"):
        gone = await admin.request(method, path, {})
        assert (gone.status, gone.json["error"]["code"]) == (404, "worker_not_found")


async def test_bad_requests_get_errors_in_openais_shape(nursery):
    cluster = await start_cluster(nursery, "none", max_payload_size=20_000)
    url = cluster.workers[0].url
    for method, path, body, status, words in [
        ("POST", "/workers", b"{", 400, "JSON object"),
        ("POST", "/workers", [], 400, "JSON object"),
        ("POST", "/workers", b'{"url":' + b"[" * 15_000, 400, "JSON object"),
        ("POST", "/workers", b" " * 20_001, 413, ""),
        ("POST", "/workers", {}, 400, "url: is required"),
        ("POST", "/workers", {"url": "gpu:1"}, 400, "url: must start with http://"),
        ("POST", "/workers", {"url": url, "kv_events": "udp://a:1"}, 400, "kv_events: must start"),
        ("POST", "/workers", {"url": url, "api_key": "a\r\nb: c"}, 400, "api_key: must hold only"),
        ("PATCH", "/workers/1", {"drainng": None}, 400, "nearest known one is draining"),
        ("PATCH", "/workers/1", {"draining": "maybe"}, 400, "draining: must be true or false"),
        ("PATCH", "/workers/1", {"url": url + "/other"}, 400, "url cannot change"),
        ("PUT", "/workers", {}, 405, ""),
        ("GET", "/workers/x", b"", 404, ""),
        ("POST", "/supervisor/restart", {"name": "nobody"}, 404, "nobody"),
    ]:
        reply = await cluster.admin.request(method, path, body)
        assert reply.status == status, reply
        assert reply.json["error"].keys() == {"message", "type", "code"}
        assert words in reply.json["error"]["message"]


async def test_restarts_and_feed_failures_are_shown_and_counted(nursery):
    cluster = await start_cluster(nursery, "bridge")
    for _ in range(2):
        reply = await cluster.client.chat(document("a"))
        await cluster.settled()

    async def cache_is_counted():
        metrics = await scrape(cluster)
        assert metrics["reported_cached_tokens_total",] == reply.cached_tokens > 0
        assert metrics["workers", "ready"] == metrics["kv_event_feeds", "live"] == 1
        return any(key[0] == "index_blocks" and value for key, value in metrics.items())

    await eventually(cache_is_counted)
    assert (await cluster.admin.post("/supervisor/restart", {"name": "selector"})).status == 202
    await cluster.workers[0].bridge.stop()

    async def failures_are_counted():
        metrics = await scrape(cluster)
        assert metrics.get(("actor_restarts_total", "selector", "operator")) == 1
        return any(key[0] == "kv_event_subscription_failures_total" for key in metrics)

    await eventually(failures_are_counted)
    actors = {
        each["kind"]: each for each in (await cluster.admin.get("/supervisor")).json["actors"]
    }
    assert actors["selector"]["restarts"] == 1 and actors["subscriber"]["last_error"]


def test_totals_never_fall_when_workers_leave_or_trackers_restart():
    totals, seen = FleetTotals(), []
    for counts in ({1: 10, 2: 5}, {1: 12}, {1: 3}):
        totals.add([Load(worker_id=n, reported_cached_tokens=count) for n, count in counts.items()])
        seen.append(totals.totals["reported_cached_tokens"])
    assert seen == [15, 17, 20]


async def test_the_openapi_document_is_whole(nursery):
    reply = await (await start_cluster(nursery)).admin.get("/openapi.json")
    schemas = reply.json["components"]["schemas"]
    assert reply.json["paths"]["/workers/{id}"].keys() == {"get", "patch", "delete"}
    assert set(re.findall(r'"#/components/schemas/(\w+)"', reply.body.decode())) <= schemas.keys()
    assert schemas["WorkerSpec"]["required"] == ["url"]
    parameters = reply.json["paths"]["/reservations/{id}"]["delete"]["parameters"]
    assert [(p["name"], p["in"]) for p in parameters] == [("id", "path"), ("attempt", "query")]
    assert schemas["WorkerPatch"]["properties"].keys() == {
        *schemas["WorkerSpec"]["properties"],
        "draining",
        "moving",
    }


async def test_a_bad_value_in_a_query_is_refused_by_name(nursery):
    admin = (await start_cluster(nursery)).admin
    for path, name, value in (
        ("/dump", "max_blocks", "0"),
        ("/dump", "max_blocks", "5000001"),
        ("/explanations", "notable", "perhaps"),
        ("/workers", "url", "http://a&url=http://b"),
    ):
        reply = await admin.get(f"{path}?{name}={value}")
        assert reply.status == 400 and name in reply.json["error"]["message"]


async def patch_together(cluster, *bodies):
    statuses = []

    async def patch(body):
        statuses.append((await cluster.admin.request("PATCH", "/workers/1", body)).status)

    async with trio.open_nursery() as together:
        for body in bodies:
            together.start_soon(patch, body)
    return sorted(statuses), (await cluster.admin.get("/workers/1")).json["spec"]


async def test_concurrent_edits_of_one_worker_all_take_effect(nursery):
    cluster = await start_cluster(nursery, "none")
    for n in range(1, 6):
        edits = {"labels": {"n": str(n)}, "block_size": 16 * n, "bootstrap_port": n}
        statuses, spec = await patch_together(cluster, *({k: v} for k, v in edits.items()))
        assert statuses == [200] * 3 and edits.items() <= spec.items()


async def test_concurrent_edits_that_conflict_are_not_both_taken(nursery, tmp_path):
    cluster = await start_cluster(nursery, "none")
    edits = {"kv_events": f"ipc://{tmp_path}/none"}, {"kv_events_token": "t"}
    assert (await patch_together(cluster, *edits))[0] == [200, 400]


async def test_bodies_obey_the_limit_on_json_values(nursery):
    cluster = await start_cluster(nursery, "none", max_json_values=100)
    for method, path, body in (
        ("POST", "/select", {"token_ids": [1] * 101}),
        ("POST", "/overlap_scores", {"token_ids": [1] * 1_000_000}),
        ("POST", "/workers", {"url": "http://127.0.0.1:1", "models": ["m"] * 101}),
        ("PATCH", "/workers/1", {"sampling_defaults": {"x": [[]] * 400_000}}),
    ):
        reply = await cluster.admin.request(method, path, body)
        assert (reply.status, reply.json["error"]["code"]) == (413, "too_many_json_values"), path
    assert (await cluster.admin.post("/select", {"token_ids": [1000] * 90})).status == 200
