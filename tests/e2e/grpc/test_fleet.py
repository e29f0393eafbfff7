"""gRPC workers as members of a fleet: discovery, feeds, pairs, and HTTP beside them."""

import json

import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey
from tests.support.client import Client, document
from tests.support.cluster import Cluster, start_worker
from tests.support.grpc import either_service, last_request, route, shown, start_grpc_worker
from tests.support.transfers import P2P, complete
from tests.support.waiting import eventually

IMAGE = [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]
NOT_CARRIED = {
    "cache_salt": ("/v1/completions", {"prompt": "a", "cache_salt": "s"}),
    "echo": ("/v1/completions", {"prompt": "a", "echo": True}),
    "adapter": ("/v1/completions", {"prompt": "a", "lora_path": "tuned"}),
    "image_url": ("/v1/chat/completions", {"messages": [{"role": "user", "content": IMAGE}]}),
    "/v1/responses": ("/v1/responses", {"input": "a"}),
    "/tokenize": ("/tokenize", {"prompt": "a"}),
}


@either_service
async def test_discovery_and_events_make_predictions_exact_on_each_rank(nursery, framework):
    engine = {"framework": framework, "ranks": 2, "rust": True}
    workers = [await start_grpc_worker(nursery, **engine) for _ in range(2)]
    cluster = await route(nursery, *workers)
    facts = cluster.registered(workers[0]).facts
    assert (facts.framework, facts.models, facts.ranks) == (framework, ("sim",), 2)
    assert (facts.block_size, facts.kv_capacity_tokens) == (16, 131072)
    assert (await cluster.client.get("/v1/models")).json["data"][0]["max_model_len"] == 131072

    places = {}
    for turn in range(2):
        for name in "abcdef":
            reply = await cluster.client.chat(document(name, 500))
            await cluster.settled()
            place = reply.worker, cluster.served(reply).engine.received[-1].rank
            assert places.setdefault(name, place) == place
            assert reply.predicted_tokens == reply.cached_tokens >= turn * 2000
    assert {rank for _, rank in places.values()} == {0, 1}
    assert {each["status"] for each in await shown(cluster)} == {"ready"}


async def test_a_worker_stays_pending_until_it_answers_and_rejoins_after_a_restart(nursery):
    worker = await start_grpc_worker(nursery, api_key="secret")
    await worker.server.stop()
    cluster = Cluster(nursery, [worker])
    await cluster.start_router()

    async def is_pending():
        [view] = await shown(cluster)
        return view["status"] == "pending" and "cannot connect" in str(view)

    await eventually(is_pending)
    for _ in range(2):
        await worker.server.start()
        await cluster.settled()
        assert (await cluster.client.chat(document("a", 100))).predicted_tokens == 0
        await cluster.settled()
        await worker.server.stop()
        await cluster.feed_lost(worker)


async def test_lost_events_clear_the_worker_and_a_late_start_is_a_finding(nursery):
    worker = await start_grpc_worker(nursery)
    cluster = await route(nursery, worker)
    await cluster.client.chat(document("a", 100))
    await cluster.settled()
    worker.engine.lose_events()

    async def is_shown():
        await cluster.client.chat(document(f"{trio.current_time()}", 50))
        return "feed_joined_late" in str(await shown(cluster))

    await eventually(is_shown)
    worker.engine.ranks[0].reset_cache()
    await cluster.settled()


@either_service
async def test_an_engine_that_warms_up_is_joined_in_time_and_starts_sound(nursery, framework):
    worker = await start_grpc_worker(nursery, framework=framework)
    worker.engine.serving = False
    await worker.engine.warm_up()  # its first events are gone before any router can listen
    cluster = Cluster(nursery, [worker])
    await cluster.start_router()

    async def listens():
        [view] = await shown(cluster)
        assert not view["available"]
        return (view["feed"] or {}).get("state") == "live"

    await eventually(listens)
    worker.engine.serving = True
    await cluster.settled()
    for _ in range(2):
        reply = await cluster.client.chat(document("a", 100))
        await cluster.settled()
    assert reply.predicted_tokens == reply.cached_tokens > 0

    async def has_heard():
        return (view := (await shown(cluster))[0])["feed"]["heard_ranks"] and view

    assert (await eventually(has_heard))["status"] == "ready"


async def test_sglangs_context_length_is_not_the_size_of_its_cache(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    worker.engine.context_tokens = 1000
    worker.engine.flags = {"page_size": None}
    cluster = await route(nursery, worker)
    assert (await cluster.client.get("/v1/models")).json["data"][0]["max_model_len"] == 1000
    for length, status in ((999, 200), (1000, 400)):
        body = {"prompt": [7] * length, "max_tokens": 1}
        assert (await cluster.client.post("/v1/completions", body)).status == status
    await eventually(lambda: cluster.registered(worker).facts.block_size == 16)


@pytest.mark.parametrize("parser", ["qwen3", ""])
async def test_sglang_thinks_before_structured_output_if_it_has_a_parser(nursery, parser):
    worker = await start_grpc_worker(nursery, framework="sglang")
    worker.engine.reasoning_parser = parser
    client = (await route(nursery, worker)).client
    worker.engine.says.append("<think>Hm.</think>{}" if parser else "{}")
    reply = await client.chat("Hi", response_format={"type": "json_object"}, max_tokens=None)
    assert reply.text == "{}"
    assert last_request(worker).get("require_reasoning", False) == bool(parser)


async def test_a_worker_without_events_has_no_feed(nursery):
    worker = await start_grpc_worker(nursery, feed="none")
    cluster = await route(nursery, worker)
    assert cluster.registered(worker).subscriber is None
    await cluster.client.chat(document("a", 500))
    assert (await cluster.client.chat(document("a", 500))).predicted_tokens > 1500


async def test_what_grpc_cannot_carry_is_refused_by_name_or_goes_to_http(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    cluster = await route(nursery, worker)
    cases = NOT_CARRIED | {"seed": ("/v1/completions", {"prompt": "a", "seed": 1})}
    for cause, request in cases.items():
        error = (await cluster.client.post(*request)).json["error"]
        assert error["code"] == "not_supported_over_grpc" and cause in error["message"]
    assert not worker.engine.received

    http = await start_worker(nursery, "none", adapters=("tuned",))
    mixed = await route(nursery, worker, http, policy="round_robin")
    for request in [*cases.values()] * 2:
        reply = await mixed.client.post(*request)
        assert (reply.status, reply.worker) == (200, http.url)

    async def both_serve():
        fields = {"echo": False, "user": "me", "best_of": None}
        return len({(await mixed.client.chat("Hi", **fields)).worker for _ in range(2)}) == 2

    await eventually(both_serve)


async def test_an_isolated_key_never_reaches_a_worker_that_would_drop_its_salt(nursery):
    worker = await start_grpc_worker(nursery)
    keys = (ClientKey(name="a", key="secret-a", isolate_cache=True),)
    over_http = await start_worker(nursery, model="other")  # or the router would not start
    client = (await route(nursery, worker, over_http, client_keys=keys)).client
    body = {"model": "sim", "prompt": "a"}
    reply = await client.post("/v1/completions", body, {"x-api-key": "secret-a"})
    assert reply.status == 400 and "isolate_cache" in reply.json["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    "engine",
    [{}, {"kv_connector": "mooncake"}, {"framework": "sglang"}],
    ids=["nixl", "mooncake", "sglang"],
)
async def test_pairs_hand_over_within_one_transport(nursery, engine, stream):
    prefill = await start_grpc_worker(nursery, role="prefill", ranks=2, **engine)
    decode = await start_grpc_worker(nursery, "none", role="decode", ranks=2, **engine)
    partnerless = await start_worker(nursery, "none", role="decode", **engine)
    cluster = await route(nursery, partnerless, prefill, decode)

    async def is_served():  # once the tokenizer is in
        body = cluster.client.chat_body("Hi")
        reply = await cluster.client.post("/v1/chat/completions", body)
        return reply.headers.get("x-warmroute-worker") == decode.url

    await eventually(is_served)
    for name in "abcd":
        reply = await cluster.client.chat(document(name, 100), stream=stream, stop="x")
        assert (reply.worker, reply.text) == (decode.url, " sim" * 4)
        assert reply.headers["x-warmroute-prefill-worker"] == prefill.url
        assert reply.cached_tokens == reply.usage["prompt_tokens"] - 1  # it was handed over
        assert b"kv_transfer_params" not in reply.body


async def test_a_transfer_hint_reaches_the_worker(nursery):
    holder, other = await start_worker(nursery, **P2P), await start_grpc_worker(nursery, **P2P)
    cluster = await route(nursery, holder, other, allow_pin_headers=True)

    async def has_its_tokenizer():
        return (await complete(cluster, other, prompt="a")).status == 200

    await eventually(has_its_tokenizer)
    await complete(cluster, holder)
    await complete(cluster, other)
    sent = json.loads(last_request(other)["kv_transfer_params_json"])
    assert sent["remote_kv_source"]["remote_port"] == holder.engine.settings.p2p_port


async def test_a_worker_that_does_not_tell_is_taken_for_sglang(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    answer = worker.engine._answer

    async def reticent(call):
        call.method = call.method.replace("Info", "Unknown")
        await answer(call)

    await worker.server.stop()
    worker.engine._answer = reticent
    await worker.server.start()
    cluster = await route(nursery, worker, workers=(replace(worker.spec, models=("sim",)),))
    assert cluster.registered(worker).facts.framework == "sglang"
    assert (await cluster.client.chat("Hi")).text == " sim" * 4


async def test_gateway_processes_serve_grpc_workers(nursery):
    workers = [await start_grpc_worker(nursery) for _ in range(2)]
    cluster = await route(nursery, *workers, gateway_processes=2)
    first = await cluster.client.chat(document("a", 500))
    await cluster.settled()
    for _ in range(4):  # each on a new connection, which either process may get
        again = await Client(nursery, cluster.daemon.url).chat(document("a", 500))
        assert (again.worker, again.text) == (first.worker, " sim" * 4)
        assert again.predicted_tokens == again.cached_tokens > 1900
