"""What a client gets from gRPC workers of either service, and what those are sent."""

import base64
import json
import re
import struct

import openai
import pytest
import trio
from msgspec.structs import replace

from messages.config import ModelSettings
from tests.support.grpc import (
    WEATHER,
    calls_of,
    last_request,
    message_of,
    route,
    start_grpc_worker,
)

streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'


@pytest.fixture(params=["vllm", "sglang"])
async def served(nursery, request):
    worker = await start_grpc_worker(nursery, framework=request.param)
    return (await route(nursery, worker)).client, worker


@pytest.fixture
async def vllm(nursery):
    worker = await start_grpc_worker(nursery)
    return (await route(nursery, worker)).client, worker


async def answer(served, text, **fields):
    client, worker = served
    worker.engine.says.append(text)
    return await client.chat("Hello", **{"max_tokens": None} | fields)


@streamed_or_not
async def test_a_chat_has_whole_characters_a_finish_reason_and_usage(served, stream):
    text = 'Grüße, 世界 🌍 "%s"\n'
    reply = await answer(served, text, stream=stream)
    assert message_of(reply) == ({"role": "assistant", "content": text}, "stop")
    prompt = len(last_request(served[1])["tokenized"]["input_ids"])
    output = len(text.encode()) + 1
    assert reply.usage == {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    again = await answer(served, text, stream=stream, max_tokens=3)
    assert message_of(again) == ({"role": "assistant", "content": "Gr\ufffd"}, "length")
    assert again.cached_tokens == 16


@streamed_or_not
async def test_a_stop_string_across_chunks_is_cut_and_ends_the_generation(served, stream):
    text = "one ST two STOP" + " and on" * 1000
    reply = await answer(served, text, stream=stream, stop=["STOP", "never"])
    assert message_of(reply) == ({"role": "assistant", "content": "one ST two "}, "stop")
    assert reply.usage["completion_tokens"] == len("one ST two STOP")
    shown = await answer(served, text, stream=stream, stop="STOP", include_stop_str_in_output=True)
    assert shown.text == "one ST two STOP"


@streamed_or_not
async def test_each_of_n_choices_has_its_own_text_and_logprobs(served, stream):
    reply = await answer(served, "é!", stream=stream, n=2, logprobs=True, top_logprobs=2)
    assert [message_of(reply, index)[0]["content"] for index in (0, 1)] == ["é!", "é!"]
    assert reply.usage["completion_tokens"] == 8
    choices = [c for each in (reply.events if stream else [reply.json]) for c in each["choices"]]
    entries = [e for c in choices if c["index"] and c["logprobs"] for e in c["logprobs"]["content"]]
    assert [entry["token"] for entry in entries] == ["\ufffd", "\ufffd", "!", "<|end|>"]
    said = {"token": "!", "logprob": -0.5, "bytes": [33]}
    other = {"token": "a", "logprob": -1.0, "bytes": [97]}
    assert entries[2] == said | {"top_logprobs": [said, other]}


async def test_unstreamed_choices_are_numbered_although_the_worker_does_not(served):
    reply = await served[0].chat("Hello", stream=False, n=3, max_tokens=2)
    found = [(each["index"], each["message"]["content"]) for each in reply.json["choices"]]
    assert found == [(index, " sim sim") for index in range(3)]


@streamed_or_not
async def test_a_batch_of_completions_is_a_call_for_each_prompt(served, stream):
    client, worker = served
    body = {"prompt": ["abc", "de"], "n": 2, "logprobs": 1, "stream": stream}
    usage = {"stream_options": {"include_usage": True}} if stream else {}
    reply = await client.post("/v1/completions", body | usage)
    texts, offsets = {}, []
    for choice in (
        c for each in (reply.events if stream else [reply.json]) for c in each["choices"]
    ):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
        if choice["index"] == 3 and choice["logprobs"]:
            offsets += choice["logprobs"]["text_offset"]
            assert choice["logprobs"]["top_logprobs"][0] == {" sim": -0.5}
    assert texts == dict.fromkeys(range(4), " sim" * 16)
    assert offsets == list(range(0, 64, 4))
    assert (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) == (5, 64)
    sent = [each.body for each in worker.engine.received]
    assert sorted(bytes(each["tokenized"]["input_ids"]) for each in sent) == [b"abc", b"de"]
    assert len({each["request_id"] for each in sent}) == 2


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_embeddings_keep_their_order_in_either_encoding(nursery, framework):
    worker = await start_grpc_worker(nursery, framework=framework)
    worker.engine.generates = False
    client = (await route(nursery, worker)).client
    assert b"generates no text" in (await client.post("/v1/completions", {"prompt": "a"})).body
    inputs = [[number + 1, 64] for number in range(20)]
    reply = (await client.post("/v1/embeddings", {"input": inputs})).json
    assert [each["embedding"] for each in reply["data"]] == [[a / 256, 0.25] for a, _ in inputs]
    assert reply["usage"] == {"prompt_tokens": 40, "total_tokens": 40}
    packed = await client.post("/v1/embeddings", {"input": "@", "encoding_format": "base64"})
    assert base64.b64decode(packed.json["data"][0]["embedding"]) == struct.pack("<f", 0.25)


@streamed_or_not
async def test_reasoning_and_tool_calls_are_parsed(vllm, stream):
    text = f"<think>Rain?</think>Let me look.{CALL % 'Oslo'}\n{CALL % 'Zürich'}"
    message, reason = message_of(await answer(vllm, text, stream=stream, tools=[WEATHER]))
    assert (message["content"], reason) == ("Let me look.", "tool_calls")
    assert message["reasoning"] == message["reasoning_content"] == "Rain?"
    assert calls_of(message) == [("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Zürich"}')]
    assert len({call["id"] for call in message["tool_calls"]}) == 2

    one = await answer(vllm, text, stream=stream, tools=[WEATHER], parallel_tool_calls=False)
    assert calls_of(message_of(one)[0]) == calls_of(message)[:1]
    none = await answer(vllm, text, stream=stream, tools=[WEATHER], tool_choice="none")
    assert calls_of(message_of(none)[0]) == []


@streamed_or_not
async def test_a_forced_tool_is_a_schema_for_the_engine(served, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    reply = await answer(served, '{"city": "A"}', stream=stream, tools=[WEATHER], tool_choice=named)
    assert calls_of(message_of(reply)[0]) == [("weather", '{"city": "A"}')]
    schema = json.loads(last_request(served[1])["sampling_params"]["json_schema"])
    assert schema == WEATHER["function"]["parameters"]

    text = '[{"name": "weather", "arguments": {}}, {"name": "weather", "arguments": {"city": "}"}}]'
    reply = await answer(served, text, stream=stream, tools=[WEATHER], tool_choice="required")
    message, reason = message_of(reply)
    assert calls_of(message) == [("weather", "{}"), ("weather", '{"city": "}"}')]
    assert reason == "tool_calls"


async def test_structured_output_becomes_the_services_constraint(served):
    client, worker = served
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "array"}}}
    for fields, of_vllm, of_sglang in (
        ({"response_format": schema}, *[{"json_schema": '{"type":"array"}'}] * 2),
        (
            {"response_format": {"type": "json_object"}},
            {"json_object": True},
            {"json_schema": '{"type":"object"}'},
        ),
        (
            {"structured_outputs": {"choice": ["a.", "b"]}},
            {"choice": {"choices": ["a.", "b"]}},
            {"regex": r"(a\.|b)"},
        ),
        ({"ebnf": "root ::= x"}, {"grammar": "root ::= x"}, {"ebnf_grammar": "root ::= x"}),
    ):
        await client.chat("Hello", **fields)
        expected = of_vllm if worker.engine.settings.framework == "vllm" else of_sglang
        assert expected.items() <= last_request(worker)["sampling_params"].items()


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_the_client_overrides_the_worker_and_that_the_model(nursery, framework):
    worker = await start_grpc_worker(nursery, framework=framework)
    worker.engine.model_defaults = {"top_k": 20, "top_p": 0.5, "min_p": 0.5, "temperature": "hot"}
    spec = replace(worker.spec, sampling_defaults={"top_p": 0.25, "min_p": 0.25})
    cluster = await route(nursery, worker, workers=(spec,))
    await cluster.client.chat("Hello", min_p=0.125, logit_bias={"7": -5})
    sent = last_request(worker)["sampling_params"]
    assert (sent["top_k"], sent["top_p"], sent["min_p"]) == (20, 0.25, 0.125)
    assert sent["logit_bias"] == {"7": -5}
    assert sent.get("temperature") == {"vllm": None, "sglang": 1}[framework]  # unset is 0 there


async def test_parsers_can_be_turned_off(nursery):
    worker = await start_grpc_worker(nursery)
    models = {"sim": ModelSettings(tool_parser="none", reasoning_parser="none")}
    client = (await route(nursery, worker, models=models)).client
    assert (await answer((client, worker), "<think>a</think>b")).text == "<think>a</think>b"
    refused = await client.post("/v1/chat/completions", client.chat_body("Hi", tools=[WEATHER]))
    assert (refused.status, refused.json["error"]["code"]) == (400, "not_supported_over_grpc")
    assert "tool_parser" in refused.json["error"]["message"]


async def test_bad_requests_are_refused_with_their_cause_and_reach_no_worker(vllm):
    client, worker = vllm
    for path, fields, cause in (
        ("completions", {"prompt": "a", "temperature": -1}, "temperature"),
        ("completions", {"prompt": "a", "stop": ["x"] * 33}, "stop"),
        ("completions", {"prompt": "a", "n": 0}, "$.n"),
        ("completions", {"prompt": ""}, "empty"),
        ("completions", {"prompt": {"a": 1}}, "a prompt is text"),
        ("completions", {}, "'prompt' is missing"),
        ("completions", {"prompt": [2**20]}, "vocabulary"),
        ("completions", {"prompt": "a", "logit_bias": {"9999999": 1}}, "vocabulary"),
        ("completions", {"prompt": "a", "max_tokens": 10**6}, "maximum context length"),
        ("completions", {"prompt": "a", "regex": "a", "ebnf": "b"}, "more than one"),
        ("completions", {"prompt": "a", "user": "a" * 2**24}, "a body of over"),
        ("completions", {"prompt": ["a"] * 256, "regex": "a" * 2**15}, "a schema or grammar"),
        ("completions", {"prompt": "a", "structured_outputs": {"choice": ["a"] * 4097}}, "4096"),
        ("completions", {"prompt": "a", "structured_outputs": {"choice": []}}, "length >= 1"),
        ("completions", {"prompt": "a", "structured_outputs": {"regex": ""}}, "length >= 1"),
        ("completions", {"prompt": "a", "min_tokens": 3, "max_tokens": 2}, "'min_tokens'"),
        ("chat/completions", client.chat_body("a", top_logprobs=2), "'top_logprobs' needs"),
        ("chat/completions", client.chat_body("a", logprobs=2), "true or false"),
        ("embeddings", {"input": "a"}, "gives no embeddings"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", client.chat_body("a", tool_choice="required"), "tool_choice"),
    ):
        reply = await client.post(f"/v1/{path}", fields)
        assert reply.status == 400 and cause in reply.json["error"]["message"], reply
    assert not worker.engine.received


async def test_a_long_chat_and_long_base64_text_reach_the_worker_whole(vllm):
    client, worker = vllm
    turns = [{"role": "user", "content": f"{number} " * 1000} for number in range(30)]
    for messages in (
        turns,
        turns,
        [{"role": "user", "content": "data:a/b;base64," + "A" * 70_000}],
    ):
        await client.chat(messages)
        sent = bytes(token % 256 for token in last_request(worker)["tokenized"]["input_ids"])
        assert (
            sent.decode()
            == "".join(f"\1user\n{m['content']}\0" for m in messages) + "\1assistant\n"
        )


async def test_the_official_client_reads_a_stream_without_usage(vllm):
    client, worker = vllm
    worker.engine.says.append(CALL % "Oslo")

    def converse():
        with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none") as official:
            messages = [{"role": "user", "content": "Rain?"}]
            chat = official.chat.completions
            with chat.stream(model="sim", messages=messages, tools=[WEATHER]) as stream:
                return stream.get_final_completion()

    completion = await trio.to_thread.run_sync(converse)
    [call] = completion.choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("weather", '{"city": "Oslo"}')
    assert completion.usage is None


async def test_a_choice_is_literal_text_for_an_engine_that_takes_a_pattern(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    choices = ["a.b", "\\d|[x]^$?*+(){}"]
    await (await route(nursery, worker)).client.chat("Hi", structured_outputs={"choice": choices})
    pattern = re.compile(last_request(worker)["sampling_params"]["regex"])
    assert list(filter(pattern.fullmatch, [*choices, "a-b", "1"])) == choices
