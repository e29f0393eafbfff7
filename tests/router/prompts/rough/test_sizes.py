"""Wherever the bulk of a request's text is put, its prompt's size shows it."""

import json
import random

import pytest

from router.apis import find_endpoint
from router.gateway.accept.decode import decode_body
from router.prompts import Prompts
from tests.router.prompts.builders import CHAT, COMPLETIONS, chat, pools, reader, shared, worker

MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
BILLING = "x-anthropic-billing-header: cch=1;"
TEXT = "A bicycle has two wheels and a chain. " * 400
HI = [{"role": "user", "content": "Hi"}]


async def read(path, body, framework="vllm", **options):
    """From its bytes, as the gateway does."""
    prompts, raw = reader(), json.dumps(body, ensure_ascii=False).encode()
    decoded = await decode_body(find_endpoint("POST", path)[0], {}, raw, 10**7, prompts.turn_cache)
    return await Prompts.read(prompts, decoded, pools(worker(framework=framework)), **options)


def said(*parts, **fields):
    return {"messages": [*HI, {"role": "user", "content": list(parts), **fields}]}


def text(words):
    return {"type": "text", "text": words}


def lines(words):
    return [words[at : at + 200] for at in range(0, len(words), 200)]


def ids(words):
    return [7] * (len(words.encode()) // 4)


def deep(value):
    for _ in range(12):
        value = [{"type": "tool_result", "content": value}]
    return value


def item(**fields):
    return {"input": [*HI, fields]}


PLACES = {
    CHAT: [
        lambda t: chat(t),
        lambda t: chat("Hi", tools=[{"function": {"parameters": {"data": t}}}]),
        lambda t: chat("Hi", functions=[{"description": t}]),
        lambda t: chat("Hi", documents=[{"title": "a", "text": t}]),
        lambda t: chat("Hi", chat_template=t),
        lambda t: chat("Hi", chat_template_kwargs={"documents": [{"image": t}]}),
        lambda t: chat("Hi", response_format={"json_schema": {"description": t}}),
        lambda t: chat("Hi", invented=t),
        lambda t: said(reasoning_content=t),
        lambda t: said(tool_call_id=t),
        lambda t: said(tools=[{"function": {"description": t}}]),
        lambda t: said(function_call={"arguments": t}),
        lambda t: said(tool_calls=[{"function": {"arguments": t}}]),
        lambda t: said(t, text=BILLING),
        lambda t: said(text(BILLING + t)),
        lambda t: said(text(f"{BILLING}\n{t}")),
        lambda t: said(*(text(BILLING + line) for line in lines(t))),
        lambda t: said({"type": "invented", "text": t}),
        lambda t: said({"text": t, "uuid": None}),
        lambda t: said({"type": "image_url", "image_url": "a", "text": t}),
        lambda t: said({"type": "invented", "table": {t: 1}}),
        lambda t: said(*deep(t)),
        lambda t: said(text(t), *[{}] * 5000),
    ],
    MESSAGES: [
        lambda t: chat("Hi", system=t),
        lambda t: chat("Hi", system=[text(BILLING + t)]),
        lambda t: said({"type": "document", "source": {"type": "text", "data": t}}),
        lambda t: said({"type": "search_result", "content": [text(t)]}),
        lambda t: said({"type": "thinking", "thinking": t}),
        lambda t: said({"type": "tool_use", "input": {"data": t}}),
    ],
    RESPONSES: [
        lambda t: {"input": t},
        lambda t: {"input": "Hi", "instructions": t},
        lambda t: {"input": "Hi", "previous_input_messages": [{"content": t}]},
        lambda t: item(type="reasoning", summary=[{"type": "summary_text", "text": t}]),
        lambda t: item(type="mcp_call", output=t),
        lambda t: item(type="local_shell_call", action={"command": lines(t)}),
    ],
    COMPLETIONS: [
        lambda t: {"prompt": ["Hi", t]},
        lambda t: {"prompt": ["", *lines(t)]},
        lambda t: {"prompt": [[1], ids(t)]},
        lambda t: {"prompt": ["Hi", ids(t)]},
        lambda t: {"prompt": ids(t), "truncate_prompt_tokens": 10**6},
        lambda t: {"prompt": "Hi", "suffix": t},
        lambda t: {"prompt": t, "messages": HI},
        lambda t: {"prompt": t, "query": "Hi"},
    ],
    "/completion": [
        lambda t: {"prompt": [1, t]},
        lambda t: {"prompt": ["Hi", *ids(t)]},
        lambda t: {"prompt": ["Hi", ["Hi", t]]},
        lambda t: {"prompt": ["Hi", {"prompt_string": t}]},
    ],
    "/infill": [lambda t: {"input_prefix": "a", "input_extra": [{"text": t}]}],
    "/generate": [lambda t: {"text": ["Hi", t]}, lambda t: {"text": "Hi", "input_ids": ids(t)}],
    "/inference/v1/generate": [lambda t: {"token_ids": ids(t)}],
    "/api/generate": [lambda t: {"prompt": "Hi", "system": t}],
    "/v1/chat/completions/batch": [lambda t: {"messages": [HI, chat(t)["messages"]]}],
    "/cohere/v2/chat": [lambda t: chat("Hi", documents=[{"data": {"snippet": t}}])],
    "/v1/embeddings": [lambda t: {"input": lines(t)}, lambda t: {"input": "a", "instruction": t}],
    "/v1/rerank": [
        lambda t: {"query": "Hi", "documents": [{"title": "a", "text": t}]},
        lambda t: {"query": lines(t)[0], "documents": ["a"] * len(lines(t))},
    ],
    "/score": [lambda t: {"text_1": "Hi", "text_2": ["a", t]}],
}


def bulk(chance):
    words = chance.choice([["wheel ", "chain ", "gear, "], ["世界", "自行车"]])
    body = "".join(chance.choices(words, k=chance.choice([4000, 15_000, 60_000])))
    # Routing abridges what starts as base64 does.
    return chance.choice(["", "", "data:a/b;base64,"]) + chance.choice(["", "A" * 66_000]) + body


@pytest.mark.parametrize(
    ("path", "number"), [(path, n) for path in PLACES for n in range(len(PLACES[path]))]
)
async def test_no_place_hides_a_long_prompt(path, number):
    chance = random.Random(f"{path} {number}")
    for _ in range(4):
        words, stated = bulk(chance), chance.choice([None, 1, 500])
        framework = chance.choice(["vllm", "sglang", "llamacpp"])
        prompt = await read(path, PLACES[path][number](words), framework, stated_tokens=stated)
        assert prompt.tokens >= 0.24 * len(words)
        assert prompt.counted or prompt.characters >= 0.95 * len(words)
        assert len(prompt.rough) * prompt.tokens_per_rough_block <= prompt.tokens + 1e-6


@pytest.mark.parametrize(
    "extra",
    [
        said({"type": "thinking", "thinking": "Hm.", "signature": TEXT}),
        said({"type": "redacted_thinking", "data": TEXT}),
        said({"type": "reasoning", "encrypted_content": TEXT}),
        said({"type": "image", "source": {"type": "base64", "data": "A" * 99_999}}),
        said({"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 99_999}}),
        chat("Hi", metadata={"note": TEXT}, structured_outputs={"regex": TEXT}),
    ],
    ids=range(6),
)
async def test_what_no_model_reads_as_text_is_not_counted(extra):
    assert (await read(CHAT, extra)).tokens < 600


async def test_a_billing_line_costs_nothing_and_an_imitated_abridgement_no_more_than_its_body():
    plain = await read(MESSAGES, chat(TEXT, system=[text("Hi")]))
    assert await read(MESSAGES, chat(TEXT, system=[text(BILLING), text("Hi")])) == plain
    assert (await read(CHAT, chat(f"~abridged:{10**11}:{'a' * 32}"))).tokens < 100


@pytest.mark.parametrize(
    "body",
    [
        lambda t: chat("Hi", documents=[{"text": t}]),
        lambda t: said({"type": "document", "source": {"type": "text", "data": t}}),
    ],
    ids=range(2),
)
async def test_a_document_that_comes_again_is_known_and_another_is_not(body):
    first, again, other = [await read(CHAT, body(each)) for each in (TEXT, TEXT, "Oh" + TEXT)]
    assert shared(first, again) * first.tokens_per_rough_block > 0.95 * first.tokens
    assert shared(first, other) == 0


async def test_keys_stand_only_for_what_they_cover():
    alone = await read(COMPLETIONS, {"prompt": TEXT})
    for body in ({"prompt": [TEXT, TEXT * 9]}, {"prompt": TEXT, "suffix": TEXT * 9}):
        prompt = await read(COMPLETIONS, body)
        assert prompt.rough == alone.rough
        assert prompt.tokens_per_rough_block == pytest.approx(alone.tokens_per_rough_block)
        assert prompt.tokens == pytest.approx(10 * alone.tokens, 0.01)


@pytest.mark.parametrize(
    ("path", "body", "longest"),
    [
        (COMPLETIONS, {"prompt": TEXT}, None),
        (COMPLETIONS, {"prompt": ["a" * 400, "b" * 800, "c" * 40]}, 200),
        (COMPLETIONS, {"prompt": [[1] * 300, [2] * 200]}, 300),
        ("/v1/chat/completions/batch", {"messages": [HI, chat("a" * 396)["messages"], HI]}, 100),
        ("/v1/rerank", {"query": "q" * 40, "documents": ["a" * 400, {"text": "b" * 800}]}, 210),
    ],
    ids=range(5),
)
async def test_a_batch_knows_its_longest_prompt(path, body, longest):
    assert (await read(path, body)).longest == longest
