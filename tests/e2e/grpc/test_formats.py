"""Each family's way of writing an answer, from a gRPC worker to the official client."""

import json
import re
from io import BytesIO
from zipfile import ZipFile

import openai
import pytest
import trio
from tokenizers import Tokenizer

from tests.router.grpc.replies.reading import TEMPLATES, tool
from tests.support.cluster import start_worker
from tests.support.grpc import last_request, route, start_grpc_worker
from tests.support.sim import grpc_tokenizer
from tests.support.sim.grpc_tokenizer import EOS_TOKEN, tokenizer

streamed_or_not = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])
QUESTION = {"role": "user", "content": "Rain?"}
TOOLS = [tool("weather", zip={"type": "string"}, days={"type": "integer"})]
ARGUMENTS = {"zip": "8001", "days": 2}
JSON = json.dumps(ARGUMENTS)
ANALYSIS = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant"
SPECIAL = {  # by template. The first ends a turn
    "gptoss": "<|return|> <|start|> <|end|> <|channel|> <|message|> <|constrain|>",
    "gemma4_v5": '<turn|> <|turn> <|channel> <channel|> <|tool_call> <tool_call|> <|"|>',
    "qwen3_5_think": "<|im_end|> <|im_start|>",
    "mistral_nemo": "</s> [INST] [/INST] [TOOL_CALLS]",
    "mistral_medium_3_5": "</s> [THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    "inkling": "<|content_model_end_sampling|>",
}
SAYS = {  # a call, and then an answer
    "gptoss": (
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        f"{ANALYSIS}<|channel|>final<|message|>Sunny ☀",
    ),
    "gemma4_v5": (
        '<|channel>thought\nHm<channel|><|tool_call>call:weather{zip:<|"|>8001<|"|>,days:2}'
        "<tool_call|>",
        "Hm<channel|>Sunny ☀",
    ),
    "qwen3_5_think": (
        "Hm</think><tool_call>\n<function=weather>\n<parameter=zip>\n8001\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "Hm</think>Sunny ☀",
    ),
    "mistral_medium_3_5": (
        f"[THINK]Hm[/THINK][TOOL_CALLS]weather[ARGS]{JSON}",
        "[THINK]Hm[/THINK]Sunny ☀",
    ),
}


class Model:
    """A simulated engine with a real template, and a vocabulary that has its special tokens."""

    def __init__(self, nursery, monkeypatch):
        self._nursery, self._monkeypatch = nursery, monkeypatch

    async def start(self, name, *others, reasoning_parser="", **engine):
        self.worker = await start_grpc_worker(self._nursery, **engine)
        definition = json.loads(ZipFile(BytesIO(grpc_tokenizer.archive())).read("tokenizer.json"))
        special = {text: EOS_TOKEN + at for at, text in enumerate(SPECIAL[name].split())}
        like = definition["added_tokens"][0]
        definition["added_tokens"] = [like | {"id": i, "content": t} for t, i in special.items()]
        letters = {text: id for text, id in definition["model"]["vocab"].items() if id < EOS_TOKEN}
        definition["model"]["vocab"] = letters | special
        self.tokenizer = Tokenizer.from_str(json.dumps(definition)).compile()
        self._monkeypatch.setattr(grpc_tokenizer, "tokenizer", lambda: self.tokenizer)
        with ZipFile(archive := BytesIO(), "w") as files:
            files.writestr("tokenizer.json", json.dumps(definition))
            ends = {"bos_token": "", "eos_token": next(iter(special))}
            files.writestr("tokenizer_config.json", json.dumps(ends))
            files.write(TEMPLATES / f"{name}.jinja", "chat_template.jinja")
        self.worker.engine.archive = archive.getvalue()
        self.worker.engine.reasoning_parser = reasoning_parser
        self.client = (await route(self._nursery, self.worker, *others)).client

    async def says(self, text, stream=False, messages=(QUESTION,), **fields):
        """The choice, as the official client gives it."""

        def converse():
            with openai.OpenAI(base_url=f"{self.client.url}/v1", api_key="none") as official:
                chat, asked = official.chat.completions, {"model": "sim", "messages": messages}
                if not stream:
                    return chat.create(**asked, **fields).choices[0]
                with chat.stream(**asked, **fields) as events:
                    return events.get_final_completion().choices[0]

        self.worker.engine.says.append(text)
        return await trio.to_thread.run_sync(converse)

    @property
    def prompt(self):
        ids = last_request(self.worker)["tokenized"]["input_ids"]
        return self.tokenizer.decode(ids, skip_special_tokens=False)


@pytest.fixture
async def model(nursery, monkeypatch):
    return Model(nursery, monkeypatch)


def calls_in(choice):
    return [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]


def after(choice):
    """The chat with the call, and its result."""
    [call] = choice.message.tool_calls
    function = {"name": call.function.name, "arguments": call.function.arguments}
    turn = choice.message.model_dump(include={"role", "content", "reasoning_content"})
    turn["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
    return [QUESTION, turn, {"role": "tool", "tool_call_id": call.id, "content": "Dry"}]


@streamed_or_not
@pytest.mark.parametrize("name", SAYS)
async def test_a_model_reasons_calls_a_tool_and_answers(model, name, stream):
    await model.start(name)
    asked = {"tools": TOOLS, "reasoning_effort": "high"}
    first = await model.says(SAYS[name][0], stream, **asked)
    assert (first.message.reasoning, first.message.content or "") == ("Hm", "")
    assert (calls_in(first), first.finish_reason) == ([("weather", ARGUMENTS)], "tool_calls")

    second = await model.says(SAYS[name][1], stream, after(first), **asked)
    assert re.search("Hm.*weather.*8001.*Dry", model.prompt, re.DOTALL)
    assert (second.message.reasoning, second.message.content) == ("Hm", "Sunny ☀")
    assert (second.message.tool_calls, second.finish_reason) == (None, "stop")


@pytest.mark.parametrize(("choice", "start"), [("auto", "[TOOL_CALLS]"), ("required", "")])
async def test_mistrals_template_takes_back_the_id_of_a_call(model, choice, start):
    await model.start("mistral_nemo")
    call = json.dumps([{"name": "weather", "arguments": ARGUMENTS}])
    first = await model.says(start + call, tools=TOOLS, tool_choice=choice)
    assert (
        await model.says("Sunny", messages=after(first), tools=TOOLS)
    ).message.content == "Sunny"
    assert first.message.tool_calls[0].id in model.prompt


@streamed_or_not
@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_forced_calls_and_json_come_in_harmonys_final_channel(model, framework, stream):
    await model.start("gptoss", framework=framework, reasoning_parser="gpt-oss")
    final = f"{ANALYSIS}<|channel|>final <|constrain|>json<|message|>"
    named = {"type": "function", "function": {"name": "weather"}}
    required = json.dumps([{"name": "weather", "arguments": ARGUMENTS}])
    for choice, text in (("required", required), (named, JSON)):
        said = await model.says(final + text, stream, tools=TOOLS, tool_choice=choice)
        assert (said.message.reasoning, calls_in(said)) == ("Hm", [("weather", ARGUMENTS)])
    sent = last_request(model.worker)
    *_, header, body = json.loads(sent["sampling_params"]["structural_tag"])["format"]["elements"]
    assert final.endswith(header["value"]) and "require_reasoning" not in sent
    assert body["json_schema"] == TOOLS[0]["function"]["parameters"]

    said = await model.says(final + JSON, stream, response_format={"type": "json_object"})
    assert (said.message.reasoning, said.message.content) == ("Hm", JSON)


@streamed_or_not
async def test_json_follows_reasoning_only_if_the_engine_waits_for_it(model, stream):
    asked = {"response_format": {"type": "json_object"}}
    await model.start("qwen3_5_think")
    assert (await model.says(JSON, stream, **asked)).message.content == JSON
    await model.start("qwen3_5_think", reasoning_parser="qwen3")
    said = await model.says(f"Hm</think>{JSON}", stream, **asked)
    assert (said.message.reasoning, said.message.content) == ("Hm", JSON)


@pytest.mark.parametrize("framework", ["vllm", "sglang"])
async def test_continued_reasoning_is_reasoning(model, framework):
    await model.start("qwen3_5_think", framework=framework)
    begun = {"role": "assistant", "content": "<think>\nLet me see whether it will rain"}
    flags = {"continue_final_message": True, "add_generation_prompt": False}
    said = await model.says("Hm</think>No", messages=[QUESTION, begun], extra_body=flags)
    assert (said.message.reasoning, said.message.content) == ("Hm", "No")


async def test_held_text_comes_out_when_the_model_stops(model):
    await model.start("qwen3_5_think")
    said = await model.says("Hm</think>Write <function=weather", tools=TOOLS)
    assert (said.message.content, said.finish_reason) == ("Write <function=weather", "stop")


async def test_json_is_refused_where_vllm_would_wait_in_vain_to_enforce_it(model):
    asked = {"response_format": {"type": "json_object"}}
    await model.start("mistral_medium_3_5", reasoning_parser="mistral")
    said = await model.says(f"[THINK]Hm[/THINK]{JSON}", reasoning_effort="high", **asked)
    assert said.message.content == JSON
    with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
        await model.says(JSON, **asked)
    await model.start("mistral_medium_3_5", reasoning_parser="mistral", framework="sglang")
    assert (await model.says(JSON, **asked)).message.content == JSON


@pytest.mark.parametrize(("name", "parser"), [("inkling", ""), ("qwen3_5_think", "hunyuan_a13b")])
async def test_unknown_reasoning_is_refused_or_left_to_an_http_worker(nursery, model, name, parser):
    await model.start(name, reasoning_parser=parser)
    with pytest.raises(openai.BadRequestError, match="reasoning_parser"):
        await model.says("")
    await model.start(name, await start_worker(nursery), reasoning_parser=parser)
    for number in range(6):
        assert (await model.client.chat(f"Hello {number}")).status == 200
    assert not model.worker.engine.received


async def test_an_answer_has_no_end_token_whether_or_not_the_engine_names_it(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang")
    client = (await route(nursery, worker)).client
    worker.engine.says.append("a<|start|>b")
    reply = await client.chat("Hello", max_tokens=None, skip_special_tokens=False)
    assert reply.text == "a<|start|>b"


async def test_a_token_that_the_tokenizer_lacks_is_refused_whatever_the_engine_reports(nursery):
    client = (await route(nursery, await start_grpc_worker(nursery))).client
    highest = max(tokenizer().added_tokens)
    for token, status in ((highest, 200), (highest + 1, 400)):
        assert (await client.post("/v1/completions", {"prompt": [token]})).status == status
