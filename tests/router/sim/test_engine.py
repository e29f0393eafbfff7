import msgspec
import pytest
import trio
import zmq

from router.http.client import HttpError
from tests.support.client import Client, document
from tests.support.sim.engine import Fault, RiggedEngine, RiggedSettings
from tests.support.waiting import eventually

TEXT = document("a", 100)
CHAT = "/v1/chat/completions"


async def start(nursery, **settings):
    engine = RiggedEngine(RiggedSettings(block_size=16, speed=20, **settings))
    await nursery.start(engine.serve)
    return engine, Client(nursery, engine.url)


async def test_the_next_turn_finds_the_prompt_and_the_reply_cached(nursery):
    _, client = await start(nursery)
    messages = [{"role": "user", "content": TEXT}]
    first = await client.chat(messages, max_tokens=40)
    assert (first.text, first.cached_tokens) == (" sim" * 40, 0)
    assert first.body.endswith(b"data: [DONE]\n\n")
    assert first.events[-2]["choices"][0]["finish_reason"] == "length"
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "More"}]
    second = await client.chat(messages, stream=False)
    assert second.cached_tokens == (first.usage["total_tokens"] - 1) // 16 * 16


async def test_tokenize_gives_the_ids_that_inference_uses_until_a_reset(nursery):
    _, client = await start(nursery)
    await client.chat(TEXT)
    tokens = (await client.post("/tokenize", client.chat_body(TEXT))).json["tokens"]
    assert (await client.post("/v1/completions", {"prompt": tokens})).cached_tokens == 96
    assert (await client.post("/reset_prefix_cache")).json == {"success": True}
    assert (await client.post("/v1/completions", {"prompt": tokens})).cached_tokens == 0


async def test_stored_responses_are_followed_fetched_and_cancelled(nursery):
    _, client = await start(nursery)
    streamed = await client.post("/v1/responses", {"input": TEXT, "stream": True})
    first = streamed.events[-1]["response"]
    assert (await client.get(f"/v1/responses/{first['id']}")).json == first
    follow = {"input": "More", "previous_response_id": first["id"]}
    second = await client.post("/v1/responses", follow)
    assert second.usage["input_tokens_details"]["cached_tokens"] == 112
    assert (await client.post(f"/v1/responses/{first['id']}/cancel")).json["status"] == "cancelled"
    assert (await client.get("/v1/responses/resp_other")).status == 404


@pytest.mark.parametrize(
    ("path", "body", "field", "length"),
    [
        ("/v1/completions", {"prompt": ["a", "b"], "n": 2}, "choices", 4),
        ("/v1/messages", {"messages": [{"role": "user", "content": "a"}]}, "content", 1),
        ("/v1/embeddings", {"input": ["a", "b"]}, "data", 2),
        ("/v1/rerank", {"query": "a", "documents": ["b", "c"]}, "results", 2),
        ("/v1/score", {"text_1": "a", "text_2": ["b", "c"]}, "data", 2),
        ("/classify", {"input": "a"}, "data", 1),
    ],
)
async def test_other_routes(nursery, path, body, field, length):
    _, client = await start(nursery)
    assert len((await client.post(path, body)).json[field]) == length


async def test_bad_requests_are_refused_with_the_cause(nursery):
    engine, client = await start(nursery, kv_capacity_tokens=64, api_key="k")
    assert (await client.post(CHAT, client.chat_body("a"))).status == 401
    assert (await client.get("/health")).status == 200
    for body, status, cause in [
        (b"{", 400, "JSON"),
        ({}, 400, "'messages' is required"),
        (client.chat_body(TEXT), 400, "maximum context length"),
        (client.chat_body("a", model="other"), 404, "`other` does not exist"),
    ]:
        reply = await client.post(CHAT, body, {"authorization": "Bearer k"})
        assert reply.status == status and cause in reply.json["error"]["message"]
    assert engine.in_flight == 0


async def test_metrics_show_a_stream_on_its_rank_until_the_client_leaves(nursery):
    engine, client = await start(nursery, ranks=2)
    endless = client.chat_body(TEXT, max_tokens=10**6)
    async with client.open("POST", CHAT, endless, {"x-data-parallel-rank": "1"}) as reply:
        await reply.read(events=2)
        metrics = (await client.get("/metrics")).body.decode()
        assert 'vllm:num_requests_running{engine="1",model_name="sim"} 1.0' in metrics
    await eventually(lambda: engine.in_flight == 0)


async def test_each_fault_spoils_one_request(nursery):
    engine, client = await start(nursery)
    engine.faults += [
        Fault(status=503),
        Fault(cut_after_tokens=2),
        Fault(hold=(go := trio.Event())),
    ]
    assert (await client.post(CHAT, client.chat_body("a"))).status == 503
    with pytest.raises(HttpError):
        await client.chat("b", max_tokens=10**6)
    async with trio.open_nursery() as held:
        held.start_soon(client.chat, "c")
        await eventually(lambda: len(engine.received) == 3)
        assert engine.received[2].jobs == []
        go.set()
    assert engine.received[2].jobs[0].finished


async def test_replay_gives_events_in_the_engine_format(nursery):
    _, client = await start(nursery, adapters=("tuned",))
    await client.post("/v1/completions", {"model": "tuned", "prompt": [7] * 33, "cache_salt": "s"})
    source = (await client.get("/kv_event_sources")).json["0"]
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger, dealer.rcvtimeo = 0, 30_000
        dealer.connect(source["replay_endpoint"].replace("*", "127.0.0.1"))
        dealer.send_multipart([b"", bytes(8)])
        frames = [await trio.to_thread.run_sync(dealer.recv_multipart) for _ in range(3)]
    assert [each[2] for each in frames] == [bytes(8), (1).to_bytes(8), b"\xff" * 8]
    [prompt], [output] = (msgspec.msgpack.decode(each[3])[1] for each in frames[:2])
    assert (prompt["token_ids"], prompt["lora_name"]) == ([7] * 32, "tuned")
    assert prompt["extra_keys"] == [["tuned", "s"], ["tuned"]]
    assert output["parent_block_hash"] == prompt["block_hashes"][-1]


async def test_sglang_has_its_own_routes(nursery):
    engine, client = await start(nursery, framework="sglang", ranks=2)
    body = {"text": TEXT, "routed_dp_rank": 1, "sampling_params": {"max_new_tokens": 3}}
    assert (await client.post("/generate", body)).json["text"] == " sim" * 3
    again = await client.post("/generate", body | {"stream": True})
    assert (again.events[-1]["meta_info"]["cached_tokens"], engine.received[1].rank) == (96, 1)
    events = (await client.get("/server_info")).json["kv_events"]
    assert engine.publishers[1].port == events["endpoint_port_base"] + 1
    assert [load["dp_rank"] for load in (await client.get("/v1/loads")).json["loads"]] == [0, 1]


async def test_sglang_counts_a_message_as_the_real_one_does(nursery):
    _, client = await start(nursery, framework="sglang")
    body = {"messages": [{"role": "user", "content": TEXT}], "max_tokens": 2}
    cold = (await client.post("/v1/messages", body)).json["usage"]
    assert cold.keys() == {"input_tokens", "output_tokens"}
    first, *_, last, _ = (await client.post("/v1/messages", body | {"stream": True})).events
    assert first["message"]["usage"]["cache_read_input_tokens"] == 96
    assert last["usage"] == {"output_tokens": 2}
    streamed = await client.post("/v1/responses", {"input": TEXT, "stream": True})
    assert streamed.events[-1]["type"] == "response.incomplete"
