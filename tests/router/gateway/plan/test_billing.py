"""No way of writing a request makes it cheaper than the work that it asks for."""

import json
from functools import partial

import pytest
import trio

from messages.config import ClientKey, WorkerSpec
from messages.fleet import WorkerFacts
from router.gateway.plan import contents
from tests.router.gateway.rig import CHAT, DONE, TOKEN, Worker, hangs, replies, running, streams
from tests.router.gateway.scripts import AUTH, KEYS, USAGE, counted, engine
from tests.support.client import Client
from tests.support.cluster import Cluster, start_cluster, start_worker
from tests.support.waiting import eventually

TEXT = "word" * 50_000  # it also passes for base64
BLOB = f"data:text/plain;base64,{TEXT}"
PICTURE = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{TEXT}"}}
LIMITED = (ClientKey(name="team", key="k", tokens_per_minute=60),)


def tokens(rig, kind):
    return rig.metric("tokens_total", key="team", model="m", kind=kind)


def says(content):
    return {"messages": [{"role": "user", "content": content}]}


async def hang_up(nursery, rig, path, fields, events=1):
    async with Client(nursery, rig.url).open("POST", path, fields, AUTH) as reply:
        await reply.read(events=events)


async def abandoned_prompt_tokens(nursery, folder, fields, headers=AUTH):
    """Through the daemon, since the rig reads no prompts."""
    log, worker = folder / "log", Worker(streams(TOKEN, trio.Event()))
    await worker.start(nursery)
    spec = WorkerSpec(url=worker.url, models=("m",), framework="vllm", kv_events="off")
    chat, health = worker.script, replies()
    worker.script = lambda exchange: (chat if exchange.path == CHAT else health)(exchange)
    cluster = Cluster(nursery, [], workers=(spec,), client_keys=KEYS, access_log=str(log))
    await cluster.start_router()

    async def is_ready():
        return (await cluster.selector_status()).available_workers

    await eventually(is_ready)
    async with cluster.client.open("POST", CHAT, fields | {"stream": True}, headers) as reply:
        await reply.read(events=1)
    return json.loads(await eventually(lambda: log.exists() and log.read_text()))["prompt_tokens"]


@pytest.mark.parametrize(
    "fields",
    [
        says(TEXT),
        says(BLOB),
        says([{"type": "text", "text": f"x-anthropic-billing-header {TEXT}"}]),
        says([{"type": "unheard_of", "text": TEXT}]),
        says(
            [{"type": "text", "text": BLOB}, PICTURE | {"image_url": "data:a;base64," + "0" * 32}]
        ),
        says("a") | {"tools": [{"parameters": {"data": TEXT}}]},
        says("a") | {"tools": [{"parameters": {BLOB: 1}}]},
        says("a") | {"tools": [{"parameters": {"content": [PICTURE]}}]},
        says([{"type": "tool_use", "input": {"image": TEXT}}]),
        says("a") | {"chat_template_kwargs": {"notes": TEXT}},
        says([{"type": "document", "source": {"media_type": "text/plain", "data": TEXT}}]),
        {"messages": says([PICTURE | {"image_url": "a"}])["messages"] + says(BLOB)["messages"]},
        {"prompt": [1], "text": TEXT},
    ],
    ids=range(13),
)
async def test_text_that_routing_leaves_out_is_paid_for(nursery, tmp_path, fields):
    headers = AUTH | {"x-prompt-tokens": "1"}
    assert 49_900 <= await abandoned_prompt_tokens(nursery, tmp_path, fields, headers) < 52_000


@pytest.mark.parametrize(
    ("part", "least"),
    [
        (PICTURE, 1024),
        ({"type": "image", "source": {"type": "base64", "data": TEXT}}, 1024),
        ({"type": "image_embeds", "image_embeds": TEXT}, 1024),
        ({"images": [TEXT, TEXT]}, 2048),
        ({"content": [PICTURE, {"type": "tool_use", "input": {"data": "0f" * 16}}]}, 1024),
        ({"type": "document", "source": {"media_type": "application/pdf", "data": TEXT}}, 8192),
        ({"type": "input_file", "file_data": BLOB}, 8192),
        ({"type": "video_url", "video_url": {"url": "http://host.invalid/a"}}, 8192),
    ],
    ids=range(8),
)
async def test_media_cost_an_allowance_and_not_their_bytes(nursery, tmp_path, part, least):
    assert least <= await abandoned_prompt_tokens(nursery, tmp_path, says([part])) < least + 50


@pytest.mark.parametrize(
    "fields",
    [
        {"stream": 1},
        {"stream": 1.0},
        {"stream": "True"},
        {"stream": "yes"},
        {"stream": True, "stream_options": {"include_usage": "false"}},
    ],
)
async def test_a_stream_is_counted_however_it_is_spelt(fields):
    async with running(
        worker := engine("vllm", streams(TOKEN, USAGE, DONE)), client_keys=KEYS
    ) as rig:
        assert (await rig.post(headers=AUTH, **fields)).body == TOKEN + DONE
        await counted(rig, 9, 8, 2)
    assert json.loads(worker.requests[0].body)["stream_options"] == {"include_usage": True}


def holding(stored, script):
    """A worker that holds resp_1 from before the router started."""

    async def answer(exchange):
        is_held = exchange.path == "/v1/responses/resp_1"
        reading = replies(body=stored) if is_held else replies(404)
        await (reading if exchange.method == "GET" else script)(exchange)

    return Worker(answer, facts=WorkerFacts(models=("m",), context_tokens=8000))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("previous", "usage", "least"),
    [
        ("resp_1", b'{"input_tokens":4000,"output_tokens":1000}', 5000),
        ("resp_1", b'{"prompt_tokens":4000,"completion_tokens":1000}', 5000),
        ("resp_1", b'{"input_tokens":0,"output_tokens":0}', 8000),
        ("resp_1", b"null", 8000),
        ("resp_1?", b'{"input_tokens":1,"output_tokens":1}', 8000),
    ],
)
async def test_an_unseen_turn_pays_for_the_response_that_it_continues(
    nursery, background, previous, usage, least
):
    stored = b'{"usage":%b,"metadata":{"usage":{"input_tokens":1,"output_tokens":1}}}' % usage
    delta = b'data: {"type":"response.a.delta","delta":"a"}\n\n'
    script = replies(body=b'{"id":"resp_2"}') if background else streams(delta, trio.Event())
    async with running(holding(stored, script), client_keys=KEYS) as rig:
        if background:
            await rig.post("/v1/responses", AUTH, background=True, previous_response_id=previous)
        else:
            fields = {"stream": True, "previous_response_id": previous}
            await hang_up(nursery, rig, "/v1/responses", fields)
        assert least <= await eventually(lambda: tokens(rig, "prompt")) < least + 50


async def test_an_open_turn_reserves_the_response_that_it_continues(nursery):
    worker = holding(b'{"usage":{"input_tokens":4000,"output_tokens":1000}}', hangs)
    keys = (ClientKey(name="team", key="k", tokens_per_minute=1000),)
    async with running(worker, client_keys=keys) as rig:
        fields = {"previous_response_id": "resp_1", "max_output_tokens": 1}
        rig.nursery.start_soon(partial(rig.post, "/v1/responses", AUTH, **fields))
        await eventually(lambda: len(worker.requests) == 2)
        assert (await rig.post(headers=AUTH)).status == 429


@pytest.mark.parametrize(
    ("choice", "each"),
    [
        (b'"delta":{"content":""},"finish_reason":null', 1),
        (b'"delta":{"content":""},"token_ids":[5,6,7]', 3),
        (b'"delta":{},"logprobs":{"content":[{"top_logprobs":[]},{"top_logprobs":[]}]}', 2),
        (b'"text":"","logprobs":{"token_logprobs":[-1.5,-2.0],"top_logprobs":[{},{}]}', 2),
    ],
)
async def test_tokens_whose_text_is_held_back_are_paid_for(nursery, choice, each):
    opening = b'data: {"choices":[{"delta":{"role":"assistant"},"finish_reason":null}]}\n\n'
    events = opening + b'data: {"choices":[{%b}]}\n\n' % choice * 100 + TOKEN
    async with running(engine("vllm", streams(events, trio.Event())), client_keys=KEYS) as rig:
        await hang_up(nursery, rig, CHAT, {"stream": True}, events=102)
        assert await eventually(lambda: tokens(rig, "completion")) == 100 * each + 1


@pytest.mark.parametrize(
    ("path", "fields", "windows"),
    [
        (CHAT, {"messages": says(TEXT)["messages"] * 2}, 1),
        ("/v1/embeddings", {"input": [TEXT] * 3}, 3),
        ("/v1/chat/completions/batch", {"messages": [says(TEXT)["messages"]] * 2}, 2),
    ],
)
async def test_no_prompt_is_estimated_at_more_than_the_context_window(path, fields, windows):
    worker = Worker(facts=WorkerFacts(models=("m",), context_tokens=8000))
    async with running(worker, client_keys=KEYS) as rig:
        await rig.post(path, AUTH, **fields)
        assert await eventually(lambda: tokens(rig, "prompt")) == 8000 * windows


async def test_an_agents_turn_needs_no_thread_and_decodes_no_earlier_message(nursery, monkeypatch):
    cluster = await start_cluster(
        nursery, "none", client_keys=(*KEYS, ClientKey(name="b", key="b"))
    )
    fields = {"base_url": {"type": "string"}, "uuid": {"type": "string"}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}]
    turns = [{"role": "user", "content": f"{n} " + "word " * 1000} for n in range(20)]
    body = {"messages": turns, "tools": tools, "max_tokens": 1}
    monkeypatch.setattr(contents, "in_body_thread", None)
    monkeypatch.setattr(contents, "_text_bytes", None)  # routing has seen all of its text
    assert (await cluster.client.post(CHAT, body, AUTH)).status == 200
    seen, look = [], contents._prompt_parts
    monkeypatch.setattr(
        contents, "_prompt_parts", lambda *args: seen.append(args[0]) or look(*args)
    )
    assert (await cluster.client.post(CHAT, body, AUTH)).status == 200
    assert [each["messages"] for each in seen] == [[]]


@pytest.mark.parametrize(
    ("path", "fields", "least"),
    [
        ("/completion", {"prompt": ["a"] + [7] * 20_000}, 20_000),
        ("/completion", {"prompt": ["a"] + [1_000_000] * 20_000}, 20_000),
        ("/completion", {"prompt": 'é"\n' * 400_000}, 400_000),
        (CHAT, says([PICTURE] + [{"type": "text", "text": '"\n' * 12}] * 500), 1024 + 5000),
        (CHAT, says("~abridged:999999:" * 4000), 17_000),
    ],
    ids=range(5),
)
async def test_an_estimate_counts_the_bytes_of_strings_and_a_token_a_number(path, fields, least):
    async with running(Worker(), client_keys=KEYS) as rig:
        await rig.post(path, AUTH, **fields)
        assert least <= await eventually(lambda: tokens(rig, "prompt")) < least + 50


async def test_ollamas_counts_are_read(nursery):
    body = b'{"message":{"content":"a"},"done":true,"prompt_eval_count":900,"eval_count":70}'
    async with running(engine("sglang", replies(body=body)), client_keys=KEYS) as rig:
        await rig.post("/api/chat", AUTH)
        assert await eventually(lambda: tokens(rig, "prompt")) == 900
        assert tokens(rig, "completion") == 70


@pytest.mark.parametrize(
    ("usage", "prompt", "completion"),
    [({}, 1000, 0), ({"usage": {"input_tokens": 50, "output_tokens": 272}}, 50, 272)],
)
async def test_an_image_costs_its_engines_counts_or_its_prompt_and_never_its_bytes(
    usage, prompt, completion
):
    body = json.dumps({"data": [{"b64_json": TEXT}]} | usage).encode()
    async with running(Worker(replies(body=body)), client_keys=KEYS) as rig:
        await rig.post("/v1/images/generations", AUTH, prompt="word" * 1000)
        assert prompt <= await eventually(lambda: tokens(rig, "prompt")) < prompt + 10
        assert (tokens(rig, "completion") or 0) == completion


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"prompt": "a", "n": 2, "max_new_tokens": 1}, range(9, 10)),
        ({"prompt": ["a", "word" * 1000]}, range(1000, 1050)),
        ({"prompt": [{"prompt_string": "a"}, "word" * 1000]}, range(1000, 1050)),
    ],
)
async def test_llamacpps_count_of_one_sequence_is_not_taken_for_all(fields, prompt):
    usage = {"prompt_tokens": 9, "completion_tokens": 1}
    body = json.dumps({"choices": [{"text": "word"}, {"text": "word" * 2999}], "usage": usage})
    async with running(engine("llamacpp", replies(body=body.encode())), client_keys=KEYS) as rig:
        await rig.post("/v1/completions", AUTH, **fields)
        assert await eventually(lambda: tokens(rig, "prompt")) in prompt
        assert tokens(rig, "completion") == 3000


async def test_a_reply_that_was_asked_to_leave_out_its_counts_is_measured():
    body = json.dumps({"content": "word" * 3000}).encode()
    async with running(engine("llamacpp", replies(body=body)), client_keys=KEYS) as rig:
        await rig.post("/completion", AUTH, response_fields=["content"], max_new_tokens=1)
        assert await eventually(lambda: tokens(rig, "completion")) == 3000


async def test_an_abandoned_stream_that_hides_its_reasoning_costs_what_it_reserved(nursery):
    async with running(Worker(streams(TOKEN, trio.Event())), client_keys=LIMITED) as rig:
        await hang_up(nursery, rig, CHAT, {"stream": True, "include_reasoning": False})
        await eventually(lambda: tokens(rig, "prompt"))
        assert (await rig.post(headers=AUTH)).status == 429


async def test_a_key_in_debt_can_read_cancel_and_delete_its_response():
    stored = b'{"id":"resp_1","usage":{"input_tokens":4000,"output_tokens":1000}}'
    async with running(Worker(replies(body=stored)), client_keys=LIMITED) as rig:
        assert [(await rig.post("/v1/responses", AUTH)).status for _ in range(2)] == [200, 429]
        for method, end in (
            ("GET", ""),
            ("GET", "/input_items"),
            ("POST", "/cancel"),
            ("DELETE", ""),
        ):
            assert (await rig.fetch(method, f"/v1/responses/resp_1{end}", b"", AUTH)).status == 200


@pytest.mark.parametrize(
    ("keys", "passes"), [(KEYS, True), ((*KEYS, ClientKey(name="b", key="b")), False)]
)
async def test_among_several_keys_none_chooses_its_responses_id(keys, passes):
    async with running(worker := Worker(), client_keys=keys) as rig:
        await rig.post("/v1/responses", AUTH, request_id="resp_of_another")
    assert (b"resp_of_another" in worker.requests[0].body) == passes


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_a_pair_counts_what_its_prefill_worker_had_cached(
    nursery, tmp_path, framework, streamed
):
    roles, log = ("prefill", "decode"), tmp_path / "log"
    workers = [await start_worker(nursery, framework=framework, role=role) for role in roles]
    cluster = Cluster(nursery, workers, client_keys=KEYS, access_log=str(log))
    await cluster.start_router()
    for _ in range(2):
        await cluster.settled()
        await cluster.client.chat("word " * 2000, AUTH, stream=streamed)
    await eventually(lambda: log.read_text().count("\n") == 2)
    new, again = map(json.loads, log.read_text().splitlines())
    assert new["cached_tokens"] == 0 and again["cached_tokens"] > 0.95 * again["prompt_tokens"]
