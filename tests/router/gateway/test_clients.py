"""What SDKs, coding agents and browsers expect, and models that change."""

import gzip
import json
import random
import zlib

import anthropic
import openai
import pytest
import trio
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from router.engines import engine_for
from router.http.compression import zstd
from tests.router.gateway.rig import CHAT, Worker, error_code, replies, running, streams
from tests.router.gateway.scripts import event, pair
from tests.router.http.sockets import until

CODINGS = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}


@pytest.mark.parametrize("coding", CODINGS)
async def test_a_compressed_body_is_sent_on_plain_within_the_limit(coding):
    worker, compress = Worker(), CODINGS[coding]
    body = json.dumps({"input": random.Random(0).randbytes(200_000).hex() + "a" * 2**20}).encode()
    async with running(worker, max_payload_size=2**21) as rig:

        async def post(data, coding=coding):
            return await rig.fetch("POST", "/v1/responses", data, {"content-encoding": coding})

        assert (await post(compress(body))).status == 200
        assert error_code(await post(compress(body * 2))) == (413, "payload_too_large")
        for damaged in (compress(body)[:-9], compress(body) + b"x", body, b""):
            assert error_code(await post(damaged)) == (400, "malformed_request")
        assert error_code(await post(body, "br")) == (415, "unsupported_encoding")
        await until(lambda: rig.metric("request_bytes_held") == 0)
    [seen] = worker.requests
    assert seen.body == body and "content-encoding" not in seen.headers


async def test_an_inflated_body_takes_its_room():
    worker, body = Worker(streams(trio.Event())), gzip.compress(b"{%200000s}" % b"")
    async with running(worker, max_total_payload_size=300_000) as rig:
        rig.nursery.start_soon(rig.fetch, "POST", CHAT, body, {"content-encoding": "gzip"})
        await until(lambda: worker.running)
        refused = await rig.fetch("POST", CHAT, body, {"content-encoding": "gzip"})
        assert error_code(refused) == (503, "too_many_large_requests")


async def test_a_websocket_is_told_to_fall_back():
    async with running(Worker()) as rig:
        offer = {"connection": "Upgrade", "upgrade": "websocket"}
        response = await rig.fetch("GET", "/v1/responses", headers=offer)
        assert error_code(response) == (426, "websocket_not_supported")
        assert (await rig.post()).status == 200


@pytest.mark.parametrize(
    ("origin", "allowed"),
    [
        ("http://localhost:5173", True),
        ("http://[::1]", True),
        ("https://app.example", True),
        ("http://localhost.example", False),
        ("null", False),
    ],
)
async def test_only_allowed_origins_can_read_answers(origin, allowed):
    worker = Worker(replies(headers={"access-control-allow-origin": "*"}))
    settings = {"api_key": "k", "cors_origins": ("https://app.example/",), "max_payload_size": 99}
    async with running(worker, **settings) as rig:
        page = {"origin": origin}
        asks = {"access-control-request-headers": "authorization", **page}
        preflight = await rig.fetch("OPTIONS", CHAT, headers=asks)
        assert preflight.status == (204 if allowed else 403)
        assert not allowed or preflight.headers["access-control-allow-headers"] == "authorization"
        responses = [
            await rig.post(headers=page | {"x-api-key": "k"}),
            await rig.post(headers=page),
            await rig.post(headers=page, prompt="a" * 99),
        ]
    assert [response.status for response in responses] == [200, 401, 413]
    told = {each.headers.get("access-control-allow-origin") for each in (preflight, *responses)}
    assert told == {origin if allowed else None}


async def test_anthropics_sdk_gets_its_own_envelope():
    def call(model="m", key="k", text="a"):
        with (
            anthropic.Anthropic(base_url=rig.url, api_key=key, max_retries=0) as client,
            pytest.raises(anthropic.APIStatusError) as caught,
        ):
            messages = [{"role": "user", "content": text}]
            client.messages.create(model=model, max_tokens=1, messages=messages)
        body = caught.value.body
        assert body["type"] == "error" and body["error"]["message"]
        return body["error"]["type"], body["error"]["code"]

    async with running(Worker(), api_key="k", max_payload_size=999) as rig:
        for args, expected in [
            (("other",), ("not_found_error", "model_not_found")),
            (("m", "wrong"), ("authentication_error", "invalid_api_key")),
            (("m", "k", "a" * 999), ("request_too_large", "payload_too_large")),
        ]:
            assert await trio.to_thread.run_sync(call, *args) == expected


async def test_a_broken_responses_stream_ends_in_response_failed():
    sent = event("response.created", response={"id": "resp_1"}, sequence_number=0)
    sent += event("response.output_text.delta", delta="a", sequence_number=1)
    async with running(Worker(streams(sent, end=False))) as rig:
        body = (await rig.post("/v1/responses", stream=True)).body
    *_, error, failed = (json.loads(line[6:]) for line in body.splitlines() if b"{" in line)
    assert (error["type"], error["error"]["code"]) == ("error", "worker_failed")
    assert (failed["type"], failed["sequence_number"]) == ("response.failed", 3)
    assert failed["response"]["id"] == "resp_1"
    assert failed["response"]["error"] == {"code": "worker_failed", "message": error["message"]}


async def test_openais_sdk_reaches_speech_token_counts_input_items_and_a_card():
    audio = random.Random(0).randbytes(100_000)

    async def script(exchange):
        if exchange.path == "/v1/audio/speech":
            exchange.start(200, {"content-type": "audio/mpeg"})
            await exchange.end(audio)
        else:
            reply = {"id": "resp_1", "input_tokens": 7, "data": [{"id": "i"}], "has_more": False}
            await replies(body=json.dumps(reply).encode())(exchange)

    def call():
        with openai.OpenAI(base_url=f"{rig.url}/v1", api_key="k", max_retries=0) as client:
            stored = client.responses.create(model="org/m", input="a").id
            count = client.responses.input_tokens.count(model="org/m", previous_response_id=stored)
            assert count.input_tokens == 7
            assert [item.id for item in client.responses.input_items.list(stored).data] == ["i"]
            assert sorted(len(worker.requests) for worker in workers) == [0, 0, 3]
            assert client.audio.speech.create(model="org/m", input="a", voice="v").content == audio
            assert client.models.retrieve("org/m").id == "org/m"
            with pytest.raises(openai.NotFoundError):
                client.models.retrieve("other")

    workers = [Worker(script, facts=WorkerFacts(models=("org/m",))) for _ in range(3)]
    async with running(*workers) as rig:
        await trio.to_thread.run_sync(call)


async def test_an_alias_is_served_and_listed():
    card = {"id": "m", "meta": {"n_ctx": 8}}
    facts = WorkerFacts(models=("m",), aliases={"quick": "m"}, model_cards=(card,))
    async with running(Worker(facts=facts)) as rig:
        assert (await rig.post(model="quick")).status == 200
        cards = json.loads((await rig.fetch("GET", "/v1/models")).body)["data"]
    assert [(each["id"], each["meta"]["n_ctx"]) for each in cards] == [("m", 8), ("quick", 8)]


async def test_a_new_adapter_is_served_at_once_and_typos_share_a_round(monkeypatch):
    plain, loaded, asked = Worker(), Worker(), []
    async with running(plain, loaded, health_check_interval_secs=1000) as rig:
        loaded.facts = replace(loaded.facts, adapters={"tuned": "m"})
        assert (await rig.post(model="tuned")).headers["x-warmroute-worker"] == loaded.url

        async def discover():
            asked.append(plain)
            return plain.facts

        async def mistype(number):
            assert (await rig.post(model=f"typo{number}")).status == 404

        monkeypatch.setattr(plain, "discover", discover)
        async with trio.open_nursery() as clients:
            for number in range(20):
                clients.start_soon(mistype, number)
        await mistype(0)
        assert 1 <= len(asked) <= 2


async def test_a_dropped_adapter_is_tried_elsewhere_and_forgotten():
    facts = WorkerFacts(models=("m",), adapters={"tuned": "m"})
    dropped, other = Worker(replies(404), facts=facts), Worker(facts=facts)
    async with running(dropped, other, health_check_interval_secs=1000) as rig:
        dropped.facts = WorkerFacts(models=("m",))
        assert {(await rig.post(model="tuned")).status for _ in range(2)} == {200}
        await until(lambda: not rig.core.fleet.value.workers[1].facts.adapters)
        other.script, before = replies(404), len(other.requests)
        assert (await rig.post(model="tuned")).status == 404
        assert (len(other.requests), rig.blamed) == (before + 1, [])


def sglang_pair(version):
    workers = pair("sglang")
    for worker in workers:
        worker.facts = replace(worker.facts, version=version)
    return workers


async def test_workers_too_old_to_pair_on_a_route_are_passed_over():
    old, new, regular = sglang_pair("0.5.21"), sglang_pair("0.5.22"), Worker()
    async with running(*old) as rig:
        refused = await rig.post("/v1/messages")
        assert error_code(refused) == (400, "handoff_not_supported")
        reason = engine_for("sglang").cannot_hand_over("/v1/messages", old[1].facts)
        assert reason in json.loads(refused.body)["error"]["message"]
        assert (await rig.post("/v1/responses")).status == 200
    for others in (new, [regular]):
        old = sglang_pair("0.5.21")
        async with running(*old, *others) as rig:
            assert {(await rig.post("/v1/messages")).status for _ in range(4)} == {200}
        assert [len(worker.requests) for worker in (*old, *others)] == [0, 0, *[4] * len(others)]
