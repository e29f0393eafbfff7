"""Prefill, decode and encode workers behind the daemon. The simulated engines enforce the rules."""

import pytest
import trio

from tests.support.client import document
from tests.support.cluster import Cluster, start_worker
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
SGLANG, NIXL, MOONCAKE = {"framework": "sglang"}, {}, {"kv_connector": "mooncake"}

each_protocol = pytest.mark.parametrize(
    "engine", [SGLANG, NIXL, MOONCAKE], ids=["sglang", "nixl", "mooncake"]
)


async def start(nursery, engine, *roles, **config):
    workers = [await start_worker(nursery, "zmq", role=role, **engine) for role in roles]
    return await serve(nursery, workers, **config)


async def serve(nursery, workers, **config):
    cluster = Cluster(nursery, workers, retry_initial_backoff_ms=1, **config)
    await cluster.start_router()
    await cluster.settled()
    return cluster, *workers


def last(worker):
    return worker.engine.received[-1]


def skipped_prefill(worker):
    return {job.received for job in last(worker).jobs} == {True}


@each_protocol
async def test_one_worker_prefills_and_another_answers(nursery, engine):
    cluster, prefill, decode = await start(nursery, engine, "prefill", "decode")
    for stream in (True, False):
        reply = await cluster.client.chat(
            document("a"), stream=stream, max_completion_tokens=5, min_tokens=3
        )
        assert (reply.text, reply.worker) == (" sim" * 5, decode.url)
        assert reply.headers["x-warmroute-prefill-worker"] == prefill.url
        assert [job.generated for job in last(prefill).jobs] == [1]
        assert skipped_prefill(decode)
        assert reply.predicted_tokens == last(prefill).jobs[0].cached_tokens
        await cluster.settled()
    assert reply.predicted_tokens > 3900
    for path, body in [
        ("/v1/completions", {"prompt": "hello"}),
        ("/v1/messages", {"messages": [{"role": "user", "content": "hi"}], "stream": True}),
    ]:
        assert (await cluster.client.post(path, body)).status == 200
        assert skipped_prefill(decode)


@each_protocol
async def test_every_prefill_rank_can_hand_over(nursery, engine):
    cluster, prefill, decode = await start(
        nursery, engine | {"ranks": 3}, "prefill", "decode", policy="round_robin"
    )
    for name in "abc":
        await cluster.client.chat(name)
        assert skipped_prefill(decode)
    assert sorted(seen.rank for seen in prefill.engine.received) == [0, 1, 2]


async def test_each_prompt_of_an_sglang_batch_has_a_room(nursery):
    cluster, prefill, decode = await start(nursery, SGLANG | {"ranks": 2}, "prefill", "decode")
    for body in ({"text": ["a", "b", "c"]}, {"input_ids": [[1], [2], [3]]}):
        assert len((await cluster.client.post("/generate", body)).json) == 3
        rooms = last(decode).body["bootstrap_room"]
        assert len(set(rooms)) == 3
        assert {room % 2 for room in rooms} == {last(prefill).rank}


async def test_several_sequences_get_no_single_use_handoff(nursery):
    cluster, prefill, decode = await start(nursery, NIXL, "prefill", "decode")
    assert (await cluster.client.chat("a", n=2)).worker == decode.url
    assert (await cluster.client.post("/v1/completions", {"prompt": ["a", "b"]})).status == 200
    assert not prefill.engine.received


@each_protocol
@pytest.mark.parametrize("failing", ["prefill", "decode"])
async def test_a_retry_avoids_the_leg_that_failed_and_meets_anew(nursery, engine, failing):
    cluster, *workers = await start(nursery, engine, "prefill", "decode", failing)
    candidates = [worker for worker in workers if worker.engine.settings.role == failing]
    candidates[1].engine.faults = candidates[0].engine.faults
    candidates[0].engine.faults.append(Fault(status=500))
    reply = await cluster.client.chat("a")
    assert skipped_prefill(cluster.served(reply))
    assert [len(worker.engine.received) for worker in candidates] == [1, 1]
    await cluster.settled()


@each_protocol
async def test_a_killed_and_restarted_prefill_worker_loses_no_request(nursery, engine):
    cluster, prefill, decode, regular = await start(nursery, engine, "prefill", "decode", "regular")
    assert (await cluster.client.chat("a")).worker == decode.url
    await prefill.server.stop()
    assert (await cluster.client.chat("b")).worker == regular.url
    await prefill.server.start()
    await cluster.settled()
    assert (await cluster.client.chat("c")).worker == decode.url
    assert skipped_prefill(decode)


@pytest.mark.parametrize(("engine", "status"), [(NIXL, 200), (SGLANG, 503)])
async def test_only_vllm_decodes_without_any_prefill_worker(nursery, engine, status):
    cluster, _ = await start(nursery, engine, "decode")
    reply = await cluster.client.post(CHAT, cluster.client.chat_body("a"))
    assert reply.status == status
    assert status == 200 or "No prefill worker" in reply.json["error"]["message"]


async def test_legs_pair_within_a_framework(nursery):
    kinds = [(SGLANG, "prefill"), (SGLANG, "decode"), (NIXL, "prefill"), (NIXL, "decode")]
    workers = [await start_worker(nursery, "none", role=role, **kind) for kind, role in kinds]
    cluster, *_ = await serve(nursery, workers, policy="round_robin")

    async def pairs():
        replies = [await cluster.client.chat("a") for _ in range(4)]
        return {(reply.headers["x-warmroute-prefill-worker"], reply.worker) for reply in replies}

    urls = [worker.url for worker in workers]
    assert await pairs() == {(urls[0], urls[1]), (urls[2], urls[3])}
    workers[0].engine.healthy = False

    async def ejected():
        return (await cluster.selector_status()).available_workers == 3

    await eventually(ejected)
    assert await pairs() == {(urls[2], urls[3])}


@each_protocol
@pytest.mark.parametrize("limit", ["max_concurrent_requests", "worker_max_concurrent_requests"])
async def test_a_limit_of_one_request_blocks_no_pair(nursery, engine, limit):
    cluster, _, decode = await start(nursery, engine, "prefill", "decode", **{limit: 1})
    async with trio.open_nursery() as clients:
        for number in range(8):
            clients.start_soon(cluster.client.chat, f"request {number}")
    assert len(decode.engine.received) == 8
    await cluster.settled()


@pytest.mark.parametrize("conditional", [False, True])
async def test_a_warm_decode_worker_prefills_a_short_remainder_if_allowed(nursery, conditional):
    cluster, prefill, *_ = await start(
        nursery, NIXL, "prefill", "decode", "decode", conditional_disaggregation=conditional
    )
    warm = (await cluster.client.chat(document("a"))).worker
    await cluster.settled()
    reply = await cluster.client.chat(document("a") + " And a question.")
    assert len(prefill.engine.received) == (1 if conditional else 2)
    assert not conditional or (reply.worker, reply.cached_tokens) == (warm, reply.predicted_tokens)
    await cluster.settled()
    for text in (document("a") + document("b", 3000), "short but cold"):
        assert "x-warmroute-prefill-worker" in (await cluster.client.chat(text)).headers


async def test_media_is_encoded_once_whatever_the_retries(nursery):
    cluster, encode, prefill, decode = await start(nursery, NIXL, "encode", "prefill", "decode")
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 70_000}}
    messages = [{"role": "user", "content": [{"type": "text", "text": "What is it?"}, image]}]
    await cluster.client.chat("no media")
    decode.engine.faults.extend([Fault(status=503)] * 2)
    await cluster.client.chat(messages)
    assert len(decode.engine.received) == 4
    assert last(prefill).body["messages"] == last(decode).body["messages"] == messages
    assert [seen.body for seen in encode.engine.received] == [
        {
            "model": "sim",
            "messages": [{"role": "user", "content": [image]}],
            "max_tokens": 1,
            "stream": False,
        }
    ]
    await encode.server.stop()
    await cluster.client.chat(messages)
    await cluster.settled([prefill, decode])


async def test_other_routes_and_stored_responses_need_no_regular_worker(nursery):
    cluster, prefill, *_ = await start(nursery, NIXL, "prefill", "decode", "decode")
    client = cluster.client
    for path, body in [("/v1/embeddings", {"input": "a"}), ("/tokenize", {"prompt": "a"})]:
        reply = await client.post(path, body)
        assert (reply.status, reply.worker) == (200, prefill.url)
    first = await client.post("/v1/responses", {"input": "a", "max_output_tokens": 3})
    assert skipped_prefill(cluster.served(first))
    stored = first.json["id"]
    for reply in (
        await client.get(f"/v1/responses/{stored}"),
        await client.post("/v1/responses", {"input": "b", "previous_response_id": stored}),
        await client.post(f"/v1/responses/{stored}/cancel"),
    ):
        assert (reply.status, reply.worker) == (200, first.worker)
