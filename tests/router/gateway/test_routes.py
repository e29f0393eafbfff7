"""Every inference route of the engines is relayed, and models may change under the router."""

import json

import openai
import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey, ModelSettings
from messages.fleet import WorkerFacts
from router.engines.model_cards import read_cards
from router.gateway.plan import allowance
from router.http.wire import JSON
from tests.router.gateway.rig import Worker, error_code, replies, running
from tests.support.client import Client
from tests.support.cluster import start_cluster

OWN = (
    *("/v1/images/generations", "/v1/chat/completions/batch", "/cohere/v2/chat"),
    *("/generative_scoring", "/v1/systemone", "/v1/decisions", "/api/chat", "/api/generate"),
    *("/tts", "/v1/chat/completions/input_tokens"),
)
ALIASES = {
    "/chat/completions": "/v1/chat/completions",
    "/responses": "/v1/responses",
    "/completions": "/completion",
    "/embeddings": "/embedding",
    "/v1/reranking": "/reranking",
    "/v1/tokenize": "/tokenize",
    "/audio/speech": "/v1/audio/speech",
}


async def test_each_route_reaches_a_worker_under_its_usual_name():
    async with running(worker := Worker(replies(body=b"\0bytes"))) as rig:
        for path in (*OWN, *ALIASES):
            reply = await rig.post(path)
            assert (reply.status, reply.body) == (200, b"\0bytes")
    assert [seen.path for seen in worker.requests] == [*OWN, *ALIASES.values()]


async def test_openais_sdk_makes_and_edits_an_image_with_any_key():
    body = b'{"created":1,"data":[{"b64_json":"AAAA"}]}'
    worker = Worker(replies(body=body), facts=WorkerFacts(models=("m",), framework="vllm"))
    other = Worker(facts=WorkerFacts(models=("other",)))
    keys = tuple(ClientKey(name=name, key=name, models=("m",)) for name in "ab")

    def ask(url):
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=f"{url}/v1", api_key="a", http_client=direct) as sdk:
            made = sdk.images.generate(model="m", prompt="a cat")
            return made, sdk.images.edit(model="m", prompt="a hat", image=b"picture")

    async with running(worker, other, client_keys=keys) as rig:
        answers = await trio.to_thread.run_sync(ask, rig.url)
    assert [each.data[0].b64_json for each in answers] == ["AAAA"] * 2


async def test_a_stream_of_json_lines_is_not_held_back(nursery):
    async def never_ends(exchange):
        exchange.start(200, {"content-type": "application/x-ndjson"})
        await exchange.send(b'{"response":"a"}\n')
        await trio.sleep_forever()

    async with running(Worker(never_ends)) as rig:
        with trio.fail_after(10):
            async with Client(nursery, rig.url).open("POST", "/api/generate", {}) as reply:
                assert reply.status == 200


async def test_the_warm_worker_comes_back_with_another_model(nursery):
    rarely = {"health_check_interval_secs": 1000, "load_monitor_interval": 1000}
    cluster = await start_cluster(nursery, "none", "none", **rarely)
    client, text = cluster.client, "word " * 2000
    warm = cluster.served(await client.chat(text))
    await warm.server.stop()
    warm.engine.settings = replace(warm.engine.settings, model="new")
    await warm.server.start()

    reply = await client.chat(text)
    assert reply.status == 200 and reply.worker != warm.url
    assert (await client.chat(text, model="new")).worker == warm.url


async def test_a_route_that_the_engine_lacks_is_not_sought_elsewhere():
    workers = [Worker(replies(404, b'{"detail":"Not Found"}', JSON)) for _ in range(2)]
    async with running(*workers) as rig:
        assert (await rig.post("/v1/images/generations")).status == 404
    assert sum(len(worker.requests) for worker in workers) == 1


async def test_the_list_keeps_every_field_of_a_card():
    own = {
        "context_length": 8192,
        "description": "Two\nlines. " * 100,
        "pricing": {"prompt": "0.1", "tiers": [{"above": 1000, "price": 0.5}]},
        "expires": None,
        "root": None,
    }
    cards = read_cards({"data": [{"id": "m", "owned_by": "them", **own}]})
    async with running(Worker(facts=WorkerFacts(models=("m",), model_cards=tuple(cards)))) as rig:
        [card] = json.loads((await rig.fetch("GET", "/v1/models")).body)["data"]
    assert card == {"id": "m", "object": "model", "created": 0, "owned_by": "them", **own}


@pytest.mark.parametrize(
    "odd", [10**30, "a" * 2**14, json.loads("[" * 20 + "]" * 20)], ids=range(3)
)
def test_a_field_that_could_not_be_passed_on_is_left_out_alone(odd):
    [card] = read_cards({"data": [{"id": "m", "odd": odd, "plain": 1}]})
    assert "odd" not in card and card["plain"] == 1


async def test_listing_a_keys_models_resolves_each_name_twice_at_most(monkeypatch):
    names, resolved = tuple(f"model{n}" for n in range(50)), []
    monkeypatch.setattr(allowance, "resolve_name", lambda name, *_: resolved.append(name) or name)
    worker = Worker(facts=WorkerFacts(models=(*names, "other")))
    async with running(worker, client_keys=(ClientKey(name="a", key="a", models=names),)) as rig:
        reply = await rig.fetch("GET", "/v1/models", headers={"x-api-key": "a"})
    assert {card["id"] for card in json.loads(reply.body)["data"]} == set(names)
    assert max(map(resolved.count, names)) == 2


@pytest.mark.parametrize("field", ["encoder_urls", "encoder_handoff", "http_worker_ipc"])
async def test_a_client_cannot_name_an_engines_encoders_or_sockets(field):
    async with running(worker := Worker()) as rig:
        reply = await rig.post("/generate", **{field: [worker.url]})
    assert error_code(reply) == (400, "kv_transfer_not_allowed") and not worker.requests


async def test_a_client_cannot_have_vllm_announce_blocks_that_it_lacks():
    async with running(worker := Worker()) as rig:
        reply = await rig.post("/v1/completions", vllm_xargs={"kv_cache_report_mode": "full"})
    assert error_code(reply) == (400, "kv_transfer_not_allowed") and not worker.requests


@pytest.mark.parametrize("may_pin", [False, True])
async def test_workers_with_a_share_of_zero_are_only_for_clients_that_may_pin(may_pin):
    canary, models = Worker(labels={"v": "2"}), {"m": ModelSettings(shares={"v=2": 0})}
    async with running(Worker(), canary, models=models, allow_pin_headers=may_pin) as rig:
        reply = await rig.post(headers={"x-warmroute-require-labels": "v=2"})
        assert may_pin or error_code(reply) == (403, "label_not_allowed")
        await rig.post(headers={"x-warmroute-require-labels": "v"})
    assert len(canary.requests) == may_pin
