"""Coding agents' requests: exact where they can be restated, and cheap where they cannot."""

import json

import pytest

from tests.router.engines.canned import CAPTURES, Canned, captured
from tests.router.prompts.agents import REQUESTS, messages_agent, responses_agent, text
from tests.router.prompts.builders import (
    CHAT,
    COMPLETIONS,
    chat,
    configured,
    loaded,
    pools,
    reader,
    shared,
    worker,
)

# The prompt tokens that vLLM 0.32.0 and SGLang 1.0.1 reported for each of `REQUESTS`, by their
# --chat-template. None stands for a refusal.
COUNTED = {
    ("vllm", "tools-template"): [209, 299, 358, 427, 299, 296, 378, 424, 444, 143, 184],
    ("vllm", "strict-template"): [198, 272, 313, 384, 273, 291, 354, 385, 408, 135, 168],
    ("sglang", "tools-template"): [246, 347, None, None, 347, 249, 329, 375, 403, 164, 204],
    ("sglang", "strict-template"): [240, 310, None, None, 310, 241, 300, 331, 356, 152, 184],
}


@pytest.mark.parametrize(("framework", "template"), COUNTED)
async def test_counts_equal_the_real_engines(nursery, folder, framework, template):
    prompts = await loaded(nursery, configured(folder, CAPTURES / "vllm" / f"{template}.jinja"))
    pool = pools(worker(framework=framework), block_sizes=(32,))
    untouched = json.dumps(REQUESTS)
    for (path, body), count in zip(REQUESTS, COUNTED[framework, template], strict=True):
        if count:
            prompt = await prompts.read(path, body, pool)
            assert prompt.tokens == count and prompt.chains[32]
    assert prompts.approximated.total() == 0
    assert json.dumps(REQUESTS) == untouched


async def test_what_cannot_be_restated_is_counted_by_cause(nursery):
    server = await Canned({}).start(nursery)
    prompts, pool = reader(), pools(worker(1, server.url), block_sizes=(32,))
    words = "How often should I oil my chain? " * 20
    cases = [
        ("unknown_shape", "/v1/responses", responses_agent(tools=[{"type": "invented"}])[0]),
        ("unknown_shape", "/v1/messages", messages_agent(tools=[{"name": "no schema"}])[0]),
        ("opaque", CHAT, chat([text(words), {"type": "image_url", "image_url": {"url": "a"}}])),
        ("extra_key", CHAT, chat(words, extra_key="t")),
        ("extra_key", "/generate", {"input_ids": list(range(300)), "extra_key": ["t"]}),
        ("too_large", CHAT, chat("a" * 3 * 2**20)),
        ("tokenize_failed", CHAT, chat(words)),
    ]
    for cause, path, body in cases:
        before = prompts.approximated.copy()
        prompt = await prompts.read(path, body, pool)
        assert prompt.rough and not prompt.chains
        assert prompts.approximated - before == {cause: 1}
    assert server.paths == ["/tokenize", "/v1/chat/completions/render"]


async def test_a_shape_follows_features_and_not_turns_or_text(nursery):
    server = await Canned({"/tokenize": captured("vllm", "tokenize-chat")}).start(nursery)
    prompts, pool = reader(), pools(worker(1, server.url), block_sizes=(32,))

    async def shapes(path, *bodies):
        return {(await prompts.read(path, body, pool)).feature_set for body in bodies}

    briefed = {"messages": [{"role": "system", "content": "s"}, *chat("a")["messages"]]}
    assert await shapes(CHAT, chat("a"), chat("a", "b", "c", temperature=1), briefed) == {0}
    assert await shapes(COMPLETIONS, {"prompt": "a"}, {"prompt": [1, 2]}) == {0}
    tool = {"type": "function", "function": {"name": "f"}}
    groups = [
        await shapes("/v1/messages", *messages_agent()[:3], messages_agent(system="Other.")[0]),
        await shapes("/v1/messages", chat("a")),
        await shapes("/v1/responses", *responses_agent()),
        await shapes("/v1/responses", {"input": "a"}),
        await shapes(CHAT, chat("a", tools=[tool]), chat("b", tools=[tool | {"invented": 1}] * 2)),
        await shapes(CHAT, chat("a", tools=[tool | {"defer_loading": True}])),
        await shapes(CHAT, *(chat("a", chat_template_kwargs={key: 1}) for key in "xy")),
        await shapes(CHAT, chat([text("a")])),
        await shapes(CHAT, chat("a", "b")),
    ]
    assert [len(group) for group in groups] == [1] * len(groups)
    assert len(set().union(*groups) - {0}) == len(groups)


@pytest.mark.parametrize(
    ("framework", "ignores_hash", "ignores_all"),
    [
        ("vllm", True, True),
        ("llamacpp", True, False),
        ("sglang", False, False),
        ("anonymous", False, False),
    ],
)
async def test_billing_is_ignored_where_the_engine_ignores_it(framework, ignores_hash, ignores_all):
    async def read(version, digest):
        line = f"x-anthropic-billing-header: cc_version={version}; cch={digest};"
        body = chat("a", system=[text(line), text("Be brief. " * 100)])
        return await reader().read("/v1/messages", body, pools(worker(framework=framework)))

    first = await read(1, "aaaaa")
    assert bool(shared(first, await read(1, "bbbbb"))) == ignores_hash
    assert bool(shared(first, await read(2, "aaaaa"))) == ignores_all
