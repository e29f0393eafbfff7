"""Tokens from workers' /tokenize, over real sockets."""

import json

import pytest
import trio
from msgspec.structs import replace

from messages.routing import Constraints
from tests.router.engines.canned import HANG, MODEL, Canned, captured, reply
from tests.router.prompts.builders import (
    CHAT,
    COMPLETIONS,
    chat,
    keep_up,
    keys,
    pools,
    reader,
    worker,
)

TOKENIZED = captured("vllm", "tokenize-chat")
IDS = json.loads(TOKENIZED.partition(b"\r\n\r\n")[2])["tokens"]
BODY = chat("How often should I oil my chain? " * 20)


async def fleet(nursery, *answers):
    servers = [await Canned({"/tokenize": answer}).start(nursery) for answer in answers]
    workers = [worker(n, server.url, api_key=f"key{n}") for n, server in enumerate(servers)]
    return servers, pools(*workers, block_sizes=(32,))


async def test_workers_take_turns_each_with_its_own_key(nursery):
    servers, pool = await fleet(nursery, TOKENIZED, TOKENIZED)
    prompts = reader()
    for _ in range(4):
        prompt = await prompts.read(CHAT, BODY | {"model": "lora", "stream": True}, pool)
        assert (prompt.tokens, prompt.counted, prompt.chains) == (131, True, {32: keys(IDS, 32)})
    for n, server in enumerate(servers):
        assert server.bodies == [BODY, BODY]
        assert all(f"Bearer key{n}" in head for head in server.heads)


@pytest.mark.parametrize(
    "bad",
    [reply(status=500), reply(status=404), reply({"tokens": []}), reply({"tokens": [[1], -1]})],
)
async def test_a_worker_that_failed_is_passed_over(nursery, bad):
    servers, pool = await fleet(nursery, bad, TOKENIZED)
    prompts = reader()
    for _ in range(6):
        assert (await prompts.read(CHAT, BODY, pool)).counted
    assert len(servers[0].paths) == (1 if bad == reply(status=404) else 2)


@pytest.mark.parametrize("bad", [captured("vllm", "error-missing-messages"), reply(status=500)])
async def test_one_clients_odd_body_costs_the_others_nothing(nursery, bad):
    [server], pool = await fleet(nursery, bad)
    prompts = reader()
    for answer in (bad, TOKENIZED) * 2:
        server.routes["/tokenize"] = answer
        assert (await prompts.read(CHAT, BODY, pool)).counted == (answer is TOKENIZED)


async def test_a_hung_worker_delays_two_requests(nursery):
    [server], pool = await fleet(nursery, HANG)
    prompts = reader(timeout=0.1)
    for _ in range(5):
        prompt = await prompts.read(CHAT, BODY, pool)
        assert prompt.rough and not prompt.chains
    assert len(server.paths) <= 2


async def test_nothing_is_asked_without_a_feed(nursery):
    [server], pool = await fleet(nursery, TOKENIZED)
    for body in (BODY, chat([{"type": "image_url", "image_url": {"url": "data:,"}}])):
        await reader().read(CHAT, body, pools(pool.targets[0].worker))
    assert server.paths == []


async def test_text_and_reasoning_effort_are_put_as_vllm_wants_them(nursery):
    [server], pool = await fleet(nursery, TOKENIZED)
    await reader().read(COMPLETIONS, {"prompt": "Hello"}, pool)
    await reader().read(CHAT, BODY | {"reasoning_effort": "none"}, pool)
    assert server.bodies[0] == {"model": MODEL, "prompt": "Hello", "add_special_tokens": True}
    assert server.bodies[1]["chat_template_kwargs"]["enable_thinking"] is False


async def test_llamacpp_applies_its_template_first(nursery):
    routes = {"/apply-template": captured("llamacpp", "apply-template"), "/tokenize": TOKENIZED}
    server = await Canned(routes).start(nursery)
    pool = pools(worker(1, server.url, "llamacpp"), block_sizes=(32,))
    assert (await reader().read(CHAT, BODY, pool)).tokens == 131
    assert server.bodies[1]["content"].startswith("<|im_start|>system")
    assert server.bodies[1]["add_special"] is True
    server.routes["/tokenize"] = captured("llamacpp", "tokenize-vllm-style-body")
    assert not (await reader().read(CHAT, BODY, pool)).counted


@pytest.mark.parametrize(
    ("constraints", "asked"),
    [
        (None, [1, 2]),
        (Constraints(preferred_labels={"zone=eu": 1}), [1, 2]),
        (Constraints(required_labels=("zone=eu",)), [1]),
        (Constraints(required_labels=("zone", "absent")), []),
        (Constraints(allowed_workers=frozenset({0, 2})), [2]),
        (Constraints(pinned_worker=2), [2]),
        (Constraints(pinned_worker=0), []),
    ],
)
async def test_only_workers_that_could_serve_a_prompt_see_it(nursery, constraints, asked):
    servers, _ = await fleet(nursery, *[TOKENIZED] * 3)
    zones = ("eu", "eu", "us")
    workers = [worker(n, each.url, labels={"zone": zones[n]}) for n, each in enumerate(servers)]
    pool = pools(replace(workers[0], draining=True), *workers[1:], block_sizes=(32,))
    prompts = reader()
    for _ in range(6):
        await prompts.read(CHAT, BODY, pool, constraints=constraints)
    assert [n for n, server in enumerate(servers) if server.paths] == asked


async def test_earlier_reasoning_reaches_vllms_tokenize(nursery):
    [server], pool = await fleet(nursery, TOKENIZED)
    turn = {"role": "assistant", "content": "a", "reasoning_content": "r"}
    await reader().read(CHAT, {"messages": [turn]}, pool)
    assert server.bodies[0]["messages"][0]["reasoning"] == "r"


async def test_a_templates_traits_are_learned_through_tokenize(nursery):
    [server], pool = await fleet(nursery, captured("vllm", "error-missing-messages"))
    prompts = reader()
    keep_up(nursery, prompts)
    body = chat("q", system="A", thinking={"type": "disabled"})
    body["messages"].append({"role": "system", "content": "B"})
    learned = [{"role": "system", "content": "AB"}, {"role": "user", "content": "q"}]
    with trio.fail_after(60):
        while not (merged := [each for each in server.bodies if each["messages"] == learned]):
            await prompts.read("/v1/messages", body, pool)
    assert merged[0]["chat_template_kwargs"]["reasoning_effort"] == "low"
