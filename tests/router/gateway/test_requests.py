"""What is admitted, and what the selector and the worker learn of it."""

import json
import threading

import pytest
import trio

from messages.config import ModelSettings, QueueClass
from messages.fleet import WorkerFacts
from messages.routing import Constraints, ResponseStored, Route
from router.gateway.accept import multipart
from tests.router.gateway.rig import (
    CHAT,
    DONE,
    TOKEN,
    Worker,
    error_code,
    hangs,
    replies,
    running,
    streams,
)
from tests.router.http.sockets import until

FORM = {"content-type": "multipart/form-data; boundary=b"}


async def test_a_request_and_its_response_pass_unchanged():
    body = b'{ "model":"m", "priority":3, "rid":"r", "x":{"y":[1.0, NaN, "\\ud800"]} }\n'
    worker = Worker(replies(201, b"made", {"x-engine": "1", "keep-alive": "timeout=5"}))
    sent = {
        "traceparent": "00-1-2-01",
        "x-request-id": "mine",
        "accept-encoding": "gzip",
        "connection": "x-hop",
        "x-hop": "1",
        "x-override-rid": "1",
        "x-data-parallel-rank": "1",
    }
    async with running(worker) as rig:
        response = await rig.fetch("POST", CHAT + "?v=1", body, sent)
        labels = {"route": CHAT, "model": "m", "status": "201", "key": ""}
        await until(lambda: rig.metric("requests_total", **labels) == 1)
    [seen] = worker.requests
    assert (seen.path, seen.query, seen.body) == (CHAT, "v=1", body)
    assert seen.headers == {
        "traceparent": "00-1-2-01",
        "x-request-id": "mine",
        "accept-encoding": "identity",
        "content-type": "application/json",
        "content-length": str(len(body)),
        "host": worker.url.removeprefix("http://"),
    }
    assert (response.status, response.body) == (201, b"made")
    assert response.headers == {
        "x-engine": "1",
        "x-request-id": "mine",
        "x-warmroute-worker": worker.url,
        "x-warmroute-cached-tokens": "0",
        "content-length": "4",
    }


async def test_bad_requests_are_refused_before_any_worker():
    def nested(depth):
        return b'{"model":"m","a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"

    worker = Worker()
    async with running(worker) as rig:
        for method, path, body, expected in [
            ("POST", "/flush_cache", b"{}", (404, "route_not_found")),
            ("GET", "/v1/responses/..", b"", (404, "route_not_found")),
            ("GET", CHAT, b"", (405, "method_not_allowed")),
            ("POST", CHAT, b"{", (400, "invalid_json")),
            ("POST", CHAT, b'{"a":"\xff"}', (400, "invalid_json")),
            ("POST", CHAT, b"[]", (400, "invalid_json")),
            ("POST", CHAT, b'{"model":[]}', (400, "invalid_model")),
            ("POST", CHAT, b'{"model":"\\ud800"}', (404, "model_not_found")),
            ("POST", CHAT, nested(129), (400, "json_too_deep")),
            ("POST", CHAT, nested(100_000), (400, "json_too_deep")),
        ]:
            response = await rig.fetch(method, path, body, {"x-request-id": "<b> c"})
            assert error_code(response) == expected
            assert response.headers["x-request-id"].isalnum()
        assert not worker.requests
        assert (await rig.fetch("POST", CHAT, nested(128))).status == 200


async def test_models_and_adapters_find_their_workers():
    card = {"id": "m", "max_model_len": 7}
    first = Worker(facts=WorkerFacts(models=("m",), adapters={"tuned": "m"}, model_cards=(card,)))
    second = Worker(facts=WorkerFacts(models=("n",)))
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nn\r\n--b--\r\n'
    async with running(first, second) as rig:
        for response, worker in [
            (await rig.post(model="n"), second),
            (await rig.fetch("POST", "/v1/audio/transcriptions", form, FORM), second),
            (await rig.post(model="tuned"), first),
            (await rig.post("/generate", model=None, lora_path="tuned"), first),
        ]:
            assert response.headers["x-warmroute-worker"] == worker.url
        assert [route.request.adapter for route in rig.told(Route)[2:]] == ["tuned", "tuned"]
        assert error_code(await rig.post("/generate", model=None)) == (400, "model_required")
        cards = json.loads((await rig.fetch("GET", "/v1/models")).body)["data"]
    assert [each["id"] for each in cards] == ["m", "n", "tuned"]
    assert cards[0]["max_model_len"] == 7


async def test_readiness_and_configured_models_wait_for_late_workers():
    early, late = Worker(), Worker()
    late.up = False
    settings = {"min_initial_workers": 2, "models": {"expected": ModelSettings()}}
    async with running(early, late, health_check_interval_secs=0.02, **settings) as rig:
        assert (await rig.fetch("GET", "/health")).status == 200
        assert error_code(await rig.fetch("GET", "/readiness")) == (503, "not_ready")
        assert error_code(await rig.post(model="expected")) == (503, "no_available_workers")
        assert error_code(unknown := await rig.post(model="other")) == (404, "model_not_found")
        assert b"have not reported" in unknown.body
        assert (await rig.fetch("POST", "/generate", b"{}")).status == 200
        late.up = True
        await rig.until_selector(lambda status: status.available_workers == 2)
        assert (await rig.fetch("GET", "/readiness")).status == 200
        assert error_code(unknown := await rig.post(model="other")) == (404, "model_not_found")
        assert b"have not reported" not in unknown.body
        late.up = False
        await rig.until_selector(lambda status: status.available_workers == 1)
        assert (await rig.fetch("GET", "/readiness")).status == 200
        rig.prompts.ready = False
        assert (await rig.fetch("GET", "/readiness")).status == 503


@pytest.mark.parametrize("allowed", [False, True])
async def test_headers_steer_routing_as_far_as_settings_allow(allowed):
    headers = {
        "x-session-id": "s",
        "x-prompt-tokens": "77",
        "x-warmroute-require-labels": "pool=a",
        "x-warmroute-prefer-labels": "fast, zone=b;weight=0.5",
        "x-warmroute-pin-worker": "1",
        "x-warmroute-priority": "2.5",
    }
    settings = {"allow_pin_headers": allowed, "allow_priority_headers": allowed}
    async with running(Worker(labels={"pool": "a"}), **settings) as rig:
        assert (await rig.post(headers=headers, max_tokens=9)).status == 200
        for name in ("x-prompt-tokens", "x-warmroute-max-wait-secs", "x-warmroute-prefer-labels"):
            response = await rig.post(headers={name: "nan;"})
            assert error_code(response) == (400, "invalid_header")
            assert name.encode() in response.body
        [route] = rig.told(Route)
    request = route.request
    assert (request.session, request.prompt.tokens, request.expected_output_tokens) == ("s", 77, 9)
    assert request.priority_jump == (2.5 if allowed else 0)
    assert request.constraints == Constraints(
        required_labels=("pool=a",),
        preferred_labels={"fast": 1, "zone=b": 0.5},
        pinned_worker=1 if allowed else None,
    )


async def test_headers_confine_a_request_to_workers_and_a_rank():
    facts = WorkerFacts(models=("m",), ranks=2)
    workers = [Worker(facts=facts) for _ in range(3)]
    async with running(*workers, allow_pin_headers=True) as rig:
        for _ in range(8):
            await rig.post(headers={"x-warmroute-allow-workers": "1, 3"})
        assert [len(worker.requests) for worker in workers] == [4, 0, 4]
        pin = {"x-warmroute-pin-worker": "2", "x-warmroute-pin-rank": "1"}
        for _ in range(3):
            await rig.post(headers=pin)
        assert [seen.headers["x-data-parallel-rank"] for seen in workers[1].requests] == ["1"] * 3
        barred = await rig.post(headers=pin | {"x-warmroute-allow-workers": "1"})
        assert error_code(barred) == (400, "pinned_worker_not_allowed")


@pytest.mark.parametrize(("allowed", "order"), [(False, [0, 1, 2]), (True, [0, 2, 1])])
async def test_a_strict_priority_overtakes_in_the_queue(allowed, order):
    release = trio.Event()
    worker = Worker(streams(release, TOKEN, DONE))
    async with running(worker, max_concurrent_requests=1, allow_priority_headers=allowed) as rig:
        for tier in range(3):
            headers = {"x-warmroute-strict-priority": str(tier), "x-request-id": str(tier)}
            rig.nursery.start_soon(rig.post, CHAT, headers)
            await rig.until_selector(lambda status, n=tier: status.in_flight + status.queued > n)
        release.set()
        await rig.until_idle()
    assert [int(seen.headers["x-request-id"]) for seen in worker.requests] == order


async def test_a_header_names_the_queue_class():
    settings = {"queue_classes": {"batch": QueueClass(queue_size=1)}, "max_concurrent_requests": 1}
    batch = {"x-warmroute-class": "batch"}
    async with running(Worker(hangs), allow_priority_headers=True, **settings) as rig:
        for _ in range(2):
            rig.nursery.start_soon(rig.post, CHAT, batch)
        await rig.until_selector(lambda status: status.queued == 1)
        assert error_code(await rig.post(headers=batch)) == (429, "queue_full")
        rig.nursery.start_soon(rig.post)
        await rig.until_selector(lambda status: status.queued == 2)
        unknown = await rig.post(headers={"x-warmroute-class": "other"})
        assert error_code(unknown) == (400, "request_rejected")


@pytest.mark.parametrize("router_key", [None, "client"])
async def test_keys_reach_only_those_they_are_for(router_key):
    keyed, keyless = Worker(replies(503), api_key="secret"), Worker(replies(503))
    async with running(keyed, keyless, api_key=router_key, retry_max_retries=2) as rig:
        await rig.post(headers={"authorization": "Bearer client", "x-api-key": "client"})

    def keys(worker):
        return [worker.requests[0].headers.get(name) for name in ("authorization", "x-api-key")]

    assert keys(keyed) == ["Bearer secret", None]
    assert keys(keyless) == ([None, None] if router_key else ["Bearer client", "client"])


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_the_rank_is_named_as_the_engine_expects(framework):
    worker = Worker(facts=WorkerFacts(models=("m",), ranks=2, framework=framework))
    async with running(worker) as rig:
        for _ in range(2):
            await rig.fetch("POST", "/generate", b"{ } ")
    ranks = [int(seen.headers["x-data-parallel-rank"]) for seen in worker.requests]
    assert sorted(ranks) == [0, 1]
    in_bodies = [json.loads(seen.body).get("routed_dp_rank") for seen in worker.requests]
    assert in_bodies == (ranks if framework == "sglang" else [None, None])


async def test_a_stored_response_is_followed_to_its_worker():
    async with running(*(Worker(replies(body=b'{"id":"resp_1"}')) for _ in range(3))) as rig:
        owner = (await rig.post("/v1/responses")).headers["x-warmroute-worker"]
        assert [stored.response_id for stored in rig.told(ResponseStored)] == ["resp_1"]
        for response in (
            await rig.fetch("GET", "/v1/responses/resp_1"),
            await rig.fetch("POST", "/v1/responses/resp_1/cancel"),
            await rig.post("/v1/responses", previous_response_id="resp_1"),
            await rig.fetch("DELETE", "/v1/responses/resp_1"),
        ):
            assert response.headers["x-warmroute-worker"] == owner
        assert (await rig.fetch("GET", "/v1/responses/resp_2")).status == 404


async def test_a_model_that_the_router_infers_is_no_alias():
    async with running(Worker(), aliases={"m": "other"}) as rig:
        assert [(await rig.post(model=name)).status for name in (None, "m")] == [200, 503]


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
async def test_an_alias_is_replaced_in_a_form_and_in_a_large_body(encoding, monkeypatch):
    threads, parts = set(), multipart._parts

    def watched(*args, **options):
        threads.add(threading.current_thread())
        return parts(*args, **options)

    monkeypatch.setattr(multipart, "_parts", watched)
    worker = Worker(facts=WorkerFacts(models=("m",), adapters={"tuned": "m"}))
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    sound = part % ('file"; filename="é.wav'.encode(encoding), b"\r\n-whisper-1\xff\n" * 9000)
    form = part % (b"prompt", b"whisper-1") + part % (b"model", b"%b") + sound + b"--b--\r\n"
    async with running(worker, aliases={"whisper-1": "m", "ours": "tuned"}) as rig:
        await rig.fetch("POST", "/v1/audio/transcriptions", form % b"whisper-1", FORM)
        await rig.post(model="ours", user="x" * 2**21)
        assert rig.told(Route)[-1].request.adapter == "tuned"
    assert worker.requests[0].body == form % b"m"
    assert threads and threading.current_thread() not in threads
    sent = json.loads(worker.requests[1].body)
    assert (sent["model"], len(sent["user"])) == ("tuned", 2**21)
