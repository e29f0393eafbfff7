"""Tokens and media from a worker's render route, and what is remembered of them."""

import json

import pytest

from actors.blockkeys import pack_tokens
from actors.subscriber.engine_events import block_keys, read_event
from router.apis import find_endpoint
from router.apis.body import decoded_body
from router.prompts import Prompts
from router.prompts.turn_cache import TurnCache
from tests.router.engines.canned import Canned, reply
from tests.router.prompts.builders import CHAT, chat, pools, reader, worker

RENDER = "/v1/chat/completions/render"
PLAIN = [1, 2, 50, 3, 4]  # with a word for the image
REAL = [1, 2, 9, 9, 9, 9, 3, 4]


def image(name):
    return {"type": "image_url", "image_url": {"url": f"data:,{name}"}}


def rendering(tokens, **places):
    listed = [{"offset": offset, "length": length} for offset, length in places.values()]
    features = {"mm_hashes": {"image": list(places)}, "mm_placeholders": {"image": listed}}
    return reply({"token_ids": tokens, "features": features})


async def serve(nursery, rendered):
    server = await Canned({"/tokenize": reply({"tokens": PLAIN}), RENDER: rendered}).start(nursery)
    return server, pools(worker(1, server.url), block_sizes=(4,))


async def test_keys_are_those_of_vllms_events(nursery):
    _, pool = await serve(nursery, rendering(REAL, a=(2, 3), b=(5, 1)))
    prompt = await reader().read(CHAT, chat([image("a"), image("b")], cache_salt="s"), pool)
    extra_keys = [[["a", 2], "s"], [["a", -2], ["b", 1]]]
    stored = ["BlockStored", [11, 12], None, REAL, 4, None, "GPU", None, extra_keys]
    assert prompt.chains == {4: block_keys(read_event(stored), None, 0)}
    assert (prompt.tokens, prompt.counted) == (8, True)


@pytest.mark.parametrize("text", [b"\xef\xbb\xbf{%b}", b'{"x":NaN,%b}', None])
async def test_any_accepted_body_is_rendered_with_the_salt_it_is_routed_by(nursery, text):
    server, pool = await serve(nursery, rendering(REAL, a=(2, 4)))
    fields = chat([image("a")], cache_salt="the client's")
    raw = text % json.dumps(fields)[1:-1].encode() if text else b""
    body = decoded_body(find_endpoint("POST", CHAT)[0], raw, fields | {"cache_salt": "ours"})
    assert (await Prompts.read(reader(), body, pool)).chains
    sent = server.bodies[-1]
    assert (sent["cache_salt"], sent["messages"]) == ("ours", fields["messages"])


@pytest.mark.parametrize(
    "bad",
    [
        reply(status=400),
        reply(status=500),
        reply({"token_ids": REAL, "features": None}),
        rendering(REAL),
        rendering(REAL, a=(2, 2**40)),
        rendering(REAL, a=(2, 4), b=(3, 1)),
        rendering([2**62, *REAL], a=(2, 4)),
    ],
    ids=["400", "500", "no features", "no media", "too long", "overlapping", "huge id"],
)
async def test_a_bad_answer_leaves_the_rough_blocks_and_is_not_asked_for_again(nursery, bad):
    server, pool = await serve(nursery, bad)
    prompts = reader()
    for _ in range(2):
        prompt = await prompts.read(CHAT, chat([image("a")]), pool)
        assert prompt.rough and not prompt.chains
    assert (server.paths.count(RENDER), prompts.approximated["render_failed"]) == (1, 2)


@pytest.mark.parametrize("status", [500, 501])
async def test_media_that_the_engine_cannot_read_cost_other_chats_nothing(nursery, status):
    server, pool = await serve(nursery, reply(status=status))
    prompts = reader()
    for name in "abc":
        await prompts.read(CHAT, chat([image(name)]), pool)
    server.routes[RENDER] = rendering(REAL, a=(2, 4))
    assert (await prompts.read(CHAT, chat([image("good")]), pool)).chains


def test_replaced_entries_stay_within_the_bound():
    cache = TurnCache(max_bytes=10_000)
    for number in range(100):
        with cache.memo() as memo:
            memo.put(number % 50, pack_tokens([number] * 100))
            memo.put("same", b"%03d" % number)
        assert 0 < cache.bytes <= 10_000
    assert (cache.memo().peek("same"), cache.memo().peek(0)) == (b"099", None)
