"""Counting tokens, on replies in the shapes that engines give."""

import json
import random

import pytest
import trio

from messages.requests import FinishedRequest
from router.process.token_counts import MAX_ROWS, TokenCounts
from tests.router.gateway.rig import CHAT, DONE, SSE, TOKEN, Worker, replies, running, streams
from tests.router.gateway.scripts import AUTH, COUNTS, KEYS, USAGE, counted, engine
from tests.support.client import Client
from tests.support.waiting import eventually


@pytest.mark.parametrize("blank", [b"\n\n", b"\r\n\r\n"])
async def test_the_chunk_that_the_router_asked_for_is_hidden_however_it_arrives(blank):
    quoted = json.dumps({"choices": [{"delta": {"content": USAGE.decode()}}]}).encode()
    shown = (TOKEN + b"data: %b\n\n" % quoted).replace(b"\n\n", blank)
    last, chance = DONE.replace(b"\n\n", blank), random.Random(1)
    stream = shown + USAGE.replace(b"\n\n", blank) + last

    async def in_pieces(exchange):
        exchange.start(200, SSE)
        cuts = sorted(chance.sample(range(len(stream)), chance.randrange(6)))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            await exchange.send(stream[start:end])
            await trio.sleep(0.001)
        await exchange.end()

    async with running(worker := engine("vllm", in_pieces), client_keys=KEYS) as rig:
        for _ in range(50):
            assert (await rig.post(headers=AUTH, stream=True)).body == shown + last
        await counted(rig, 450, 400, 100)
    sent = b'{"model": "m", "stream": true,"stream_options":{"include_usage":true}}'
    assert {seen.body for seen in worker.requests} == {sent}


async def test_an_engine_that_marks_every_chunk_has_the_marks_removed():
    marked = TOKEN.replace(b"]}", b'],"usage":null}')
    leading = TOKEN.replace(b'{"choices"', b'{"usage":%b,"choices"' % COUNTS)
    async with running(Worker(streams(marked, leading, DONE)), client_keys=KEYS) as rig:
        assert (await rig.post(headers=AUTH, stream=True)).body == TOKEN * 2 + DONE
        await counted(rig, 9, 8, 2)


@pytest.mark.parametrize(
    ("settings", "fields"),
    [
        ({"client_keys": KEYS}, {"stream": True, "stream_options": {"include_usage": True}}),
        ({"client_keys": KEYS}, {"stream": True, "stream_options": "odd"}),
        ({"client_keys": KEYS}, {}),
        ({"client_keys": KEYS, "count_usage": False}, {"stream": True}),
        ({"api_key": "k"}, {"stream": True}),
        ({"access_log": "/dev/null"}, {"stream": True}),
    ],
)
async def test_otherwise_both_bodies_pass_unchanged(settings, fields):
    async with running(worker := Worker(streams(TOKEN, USAGE, DONE)), **settings) as rig:
        assert (await rig.post(headers=AUTH, **fields)).body == TOKEN + USAGE + DONE
        is_on = settings == {"client_keys": KEYS}
        assert bool(rig.metric("tokens_total", key="team", model="m", kind="prompt")) == is_on
    assert worker.requests[0].body == json.dumps({"model": "m", **fields}).encode()


async def test_a_clients_other_stream_options_are_kept():
    options = {"include_usage": False, "include_obfuscation": False}
    async with running(worker := Worker(streams(TOKEN, USAGE, DONE)), client_keys=KEYS) as rig:
        reply = await rig.post(headers=AUTH, stream=True, stream_options=options)
    assert reply.body == TOKEN + DONE
    sent = json.loads(worker.requests[0].body)["stream_options"]
    assert sent == options | {"include_usage": True}


async def test_an_engine_that_counts_unasked_is_not_asked():
    end = b'data: {"choices":[{"finish_reason":"stop","delta":{}}],'
    end += b'"timings":{"cache_n":8,"prompt_n":1,"prompt_ms":1.5,"predicted_n":2}}\n\n'
    worker = engine("llamacpp", streams(TOKEN, end, DONE))
    async with running(worker, client_keys=KEYS) as rig:
        assert (await rig.post(headers=AUTH, stream=True)).body == TOKEN + end + DONE
        await counted(rig, 9, 8, 2)
    assert b"stream_options" not in worker.requests[0].body


@pytest.mark.parametrize("padding", [10_000, 3_000_000])
async def test_counts_are_found_far_from_the_end_and_echoed_ones_lower_nothing(padding):
    echoed = b'"tools":[{"usage":{"prompt_tokens":0,"completion_tokens":0}}],"user":"usage"'
    body = b'{"usage":%b,"data":"%b",%b}' % (COUNTS, b"x" * padding, echoed)
    async with running(Worker(replies(body=body)), client_keys=KEYS) as rig:
        await rig.post(headers=AUTH)
        await counted(rig, 9, 8, 2)


@pytest.mark.parametrize(("text", "tokens"), [("word", 7), ("several tokens at once...", 35)])
async def test_an_abandoned_stream_is_estimated(nursery, text, tokens):
    chunk = TOKEN.replace(b'"a"', json.dumps(text).encode())
    async with running(Worker(streams(chunk * 7, trio.Event())), client_keys=KEYS) as rig:
        async with Client(nursery, rig.url).open("POST", CHAT, {"stream": True}, AUTH) as reply:
            await reply.read(events=7)
        await counted(rig, 10, 0, tokens, estimated=True)


async def test_errors_and_routes_that_compute_nothing_are_not_counted():
    statuses = [400, 200, 200]
    body = b'{"usage":%b}' % COUNTS
    worker = Worker(lambda exchange: replies(statuses.pop(0), body)(exchange))
    async with running(worker, client_keys=KEYS) as rig:
        for path in (CHAT, "/v1/messages/count_tokens", CHAT):
            await rig.post(path, AUTH)
        await counted(rig, 9, 8, 2)


def test_the_series_are_bounded_and_no_token_is_lost():
    counts, rest = TokenCounts(), {"time": None, "id": "", "method": "", "route": "", "status": 200}
    for n in range(5 * MAX_ROWS):
        counts.add(FinishedRequest(key=f"{n}", model="m", prompt_tokens=1, duration_secs=0, **rest))
    samples = [
        tokens for labels, tokens in next(counts.series())[2].items() if labels[2] == "prompt"
    ]
    assert len(samples) == 2 * MAX_ROWS + 1
    assert sum(samples) == 5 * MAX_ROWS


def sequence(prompt_tokens, text):
    return {"text": text, "meta_info": {"prompt_tokens": prompt_tokens, "completion_tokens": 1}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"text": ["long", "a"], "sampling_params": {"max_new_tokens": 50}}, (10, 0, 625, True)),
        ({"text": "a", "sampling_params": {"max_new_tokens": 50, "n": 3}}, (9, 0, 625, True)),
        ({"text": ["a"]}, (9, 0, 1, False)),
    ],
)
async def test_a_batch_with_counts_for_each_sequence_is_not_counted_as_its_last(fields, expected):
    body = json.dumps([sequence(9, "word " * 500), sequence(9, "a")]).encode()
    async with running(Worker(replies(body=body)), client_keys=KEYS) as rig:
        await rig.post("/generate", AUTH, **fields)
        await counted(rig, *expected)


async def test_a_stream_of_token_ids_without_counts_is_estimated():
    ids = b'data: {"choices":[{"finish_reason":null,"token_ids":[7]}]}\n\n'
    async with running(Worker(streams(ids * 6, DONE)), client_keys=KEYS) as rig:
        await rig.post("/inference/v1/generate", AUTH, stream=True)
        await counted(rig, 10, 0, 6, estimated=True)


def response_event(name, usage=b"null"):
    """An engine repeats the request's tools, which may hold any JSON."""
    made_up = b'{"input_tokens":1,"output_tokens":0,"d":{"cached_tokens":9}}'
    tools = b'"tools":[{"type":"response.completed","usage":%b}]' % made_up
    data = b'{"type":"response.%b","response":{"usage":%b,%b}}' % (name, usage, tools)
    return b"event: response.%b\ndata: %b\n\n" % (name, data)


async def test_counts_that_a_response_repeats_from_its_request_are_not_the_engines(nursery):
    real = b'{"input_tokens":9,"output_tokens":2,"d":{"cached_tokens":3}}'
    opening = response_event(b"created") + b'data: {"type":"response.a.delta","delta":"a"}\n\n'
    scripts = [streams(opening, trio.Event()), streams(opening, response_event(b"completed", real))]
    async with running(Worker(lambda each: scripts.pop(0)(each)), client_keys=KEYS) as rig:
        client = Client(nursery, rig.url)
        async with client.open("POST", "/v1/responses", {"stream": True}, AUTH) as reply:
            await reply.read(events=2)
        await counted(rig, 10, 0, 1, estimated=True)
        await rig.post("/v1/responses", AUTH, stream=True)
        await eventually(lambda: rig.metric("tokens_total", key="team", model="m", kind="cached"))
        for kind, tokens in (("prompt", 10 + 9), ("cached", 3), ("completion", 1 + 2)):
            assert rig.metric("tokens_total", key="team", model="m", kind=kind) == tokens
