"""A long chat's tokens, asked of a worker in part, are those of the whole."""

import json
import random

import pytest

from actors.blockkeys import pack_tokens
from router.prompts.exact.local import LocalTokenizer
from router.prompts.exact.splicing import Splicer
from router.prompts.turn_cache import TurnCache
from tests.router.engines.canned import Canned, reply
from tests.router.prompts.builders import CHAT, chat, keys, pools, reader, worker

LOOP = """{% set ns = namespace(asked=0) %}
{% for m in messages %}
{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}
{{ tools }}{% for m in messages %}<|im_start|>{{ m.role }}
MORE{{ m.content }}{{ m.tool_calls }}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>"""
# What each adds to a message, and whether a tool call then only lengthens the text.
TEMPLATES = {
    "": True,
    "{{ m.reasoning if loop.index0 > ns.asked }}": True,
    "{{ m.reasoning if loop.revindex < 9 }}": False,
    "{{ loop.index }}": False,
    "{{ messages | length if loop.first }}": False,
    "{{ tools is none }}": False,
}


def step(chance):
    calls = [{"id": "c", "function": {"name": "f", "arguments": "{}"}}]
    answer = {"role": "assistant", "reasoning": f"{chance.random()}", "tool_calls": calls}
    results = [{"role": "tool", "content": "line\n" * chance.randrange(1, 300)}]
    return [answer, *results * chance.randrange(1, 3)]


@pytest.mark.parametrize(("more", "only_grows"), TEMPLATES.items())
async def test_spliced_tokens_equal_the_whole_chats(folder, tmp_path, more, only_grows):
    (template := tmp_path / "chat.jinja").write_text(LOOP.replace("MORE", more))
    engine, chance, cache = LocalTokenizer(folder, template), random.Random(more), TurnCache()
    messages = chat("Begin.")["messages"] + [each for _ in range(10) for each in step(chance)]
    sent_whole = 0

    def tokens_of(request):
        return engine.encode(engine.render(request, "vllm"), False)

    async def tokenize(request):
        nonlocal sent_whole
        sent_whole += request["messages"] == messages
        return tokens_of(request)

    for turn in range(50):
        for _ in range(chance.randrange(1, 3)):  # another process may have had a turn
            messages += step(chance)
        if turn == 25:
            messages += [{"role": "assistant", "content": "Done."}, *chat("More.")["messages"]]
        if turn == 35:
            messages[2] = messages[2] | {"content": "cleared"}
        request = {"messages": messages, "tools": [{"function": {"name": f"f{turn > 45}"}}]}
        with cache.memo() as memo:
            assert b"".join(await Splicer(request, memo, 0).pieces(tokenize)) == tokens_of(request)
    assert sent_whole == (9 if only_grows else 50)


async def test_a_turn_that_is_sent_again_or_forked_is_spliced_too():
    cache, sent_whole = TurnCache(), []

    def steps(*names):
        call = {"role": "assistant", "tool_calls": [1]}
        answers = ({"role": "tool", "content": name * 99} for name in names)
        return chat("x" * 70_000)["messages"] + [each for one in answers for each in (call, one)]

    def tokens_of(request):
        return pack_tokens(list(b"".join(json.dumps(m).encode() for m in request["messages"])))

    async def tokenize(asked):
        sent_whole.extend([names] * (asked == request))
        return tokens_of(asked)

    for names in ("1", "12", "123", "1234", "1234", "12345", "1234b", "123456", "12c"):
        request = {"messages": steps(*names)}
        with cache.memo() as memo:
            assert b"".join(await Splicer(request, memo, 0).pieces(tokenize)) == tokens_of(request)
    assert sent_whole == ["1", "12"]
    assert cache.bytes < 2 * len(tokens_of(request))


async def test_a_worker_is_spared_only_what_the_same_tenant_and_salt_sent(nursery, local):
    def ids(request):
        return list(memoryview(local.encode(local.render(request, "vllm"), False)).cast("I"))

    class Tokenizing:
        def get(self, path, default):
            return reply({"tokens": ids(server.bodies[-1])})

    server, prompts, chance = await Canned(Tokenizing()).start(nursery), reader(), random.Random(0)
    pool, body = pools(worker(1, server.url), block_sizes=(16,)), chat("word " * 20_000)

    async def share_sent(tenant="a", **fields):
        body["messages"] += step(chance)
        server.bodies.clear()
        prompt = await prompts.read(CHAT, body | fields, pool, tenant=tenant)
        assert fields or prompt.chains == {16: keys(ids(body), 16)}
        return len(json.dumps(server.bodies)) / len(json.dumps(body))

    assert await share_sent() > 0.99 and await share_sent() > 0.99
    assert await share_sent() < 0.1
    assert await share_sent("b") > 0.99 and await share_sent(cache_salt="s") > 0.99
    assert await share_sent() < 0.2
