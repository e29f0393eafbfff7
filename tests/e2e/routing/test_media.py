"""Prompts with images match a feed exactly, and only a turn with a new image is rendered."""

import json

import pytest
import trio

from messages.config import ClientKey
from router.prompts.media import tokens as media
from tests.support.client import Client, document
from tests.support.cluster import start_cluster
from tests.support.images import data_url

VISION = {"image_tokens": 300}
ANSWER = {"role": "assistant", "content": document("answer", 100)}
LINK = "http://127.0.0.1:9/cat.png"  # a simulated engine fetches nothing


def image(seed=1, url=None, **fields):
    return {"type": "image_url", "image_url": {"url": url or data_url(seed, 160)}, **fields}


def said(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}


def question(picture):
    return [said(document("opening", 100), picture, "What is it?")]


def rendered(cluster):
    """The URLs in each request to render."""
    return [
        [
            part["image_url"]["url"]
            for turn in chat["messages"]
            for part in turn["content"]
            if "image_url" in part and isinstance(part, dict)
        ]
        for worker in cluster.workers
        for chat in worker.engine.rendered
    ]


async def send(cluster, turns, **fields):
    reply = await cluster.client.chat(turns, **fields)
    await cluster.settled()
    return reply


async def approximated(cluster, cause):
    lines = (await cluster.admin.get("/metrics")).body.decode().splitlines()
    [line] = [each for each in lines if f'approximated_requests_total{{cause="{cause}"}}' in each]
    return float(line.split()[-1])


@pytest.mark.parametrize("feed", ["bridge", "zmq"])
async def test_predictions_are_exact_and_only_a_turn_with_a_new_image_is_rendered(nursery, feed):
    cluster = await start_cluster(nursery, feed, feed, engine=VISION)
    turns = question(image(1))
    earlier = await send(cluster, turns)
    for parts in (["Why?"], [image(2), image(3)], ["Which is darker?"], ["And", image(1), "?"]):
        turns += ANSWER, said(*parts)
        reply = await send(cluster, turns)
        assert reply.worker == earlier.worker
        assert reply.predicted_tokens == reply.cached_tokens > earlier.usage["prompt_tokens"] - 32
        earlier = reply
    urls = [[data_url(seed, 160) for seed in seeds] for seeds in ([1], [1, 2, 3], [1, 2, 3, 1])]
    assert sorted(rendered(cluster)) == sorted(urls)

    other = await send(cluster, question(image(4)))
    assert other.predicted_tokens == other.cached_tokens < 128


async def test_gateway_processes_find_what_another_router_sent(nursery):
    cluster = await start_cluster(nursery, *["bridge"] * 3, engine=VISION, gateway_processes=2)
    turns = question(image(uuid="cat"))
    await Client(nursery, cluster.workers[1].url).chat(turns, cache_salt="s")
    await cluster.settled()
    reply = await send(cluster, turns, cache_salt="s")
    assert reply.predicted_tokens == reply.cached_tokens >= 400
    assert (await send(cluster, turns)).predicted_tokens == 0


async def test_an_edited_conversation_is_not_given_the_old_tokens(nursery):
    cluster = await start_cluster(nursery, "bridge", engine=VISION)
    for tools in ([], [{"type": "function", "function": {"name": "look"}}]) * 2:
        reply = await send(cluster, question(image()), tools=tools)
        assert reply.predicted_tokens == reply.cached_tokens
    assert reply.cached_tokens >= 400


async def test_neither_keys_nor_salts_share_what_is_known(nursery):
    keys = tuple(ClientKey(name=name, key=name * 20) for name in "ab")
    cluster = await start_cluster(nursery, "bridge", engine=VISION, client_keys=keys)
    for name, salt, renders in (("a", None, 1), ("a", None, 1), ("b", None, 2), ("a", "s", 3)):
        headers = {"authorization": f"Bearer {name * 20}"}
        await send(cluster, question(image()), headers=headers, cache_salt=salt)
        assert len(rendered(cluster)) == renders


async def test_a_link_is_rendered_again_sooner_than_data(nursery, monkeypatch):
    monkeypatch.setattr(media, "_LINK_KEPT_SECS", 0)
    cluster = await start_cluster(nursery, "bridge", engine=VISION)
    for picture in [image(url=LINK), image(), image(url=LINK + "?", uuid="cat")] * 2:
        await send(cluster, question(picture))
    assert rendered(cluster) == [[LINK], [data_url(1, 160)], [LINK + "?"], [LINK]]


async def test_a_slow_link_costs_its_conversation_one_wait_and_others_nothing(nursery, monkeypatch):
    asked, render = [], media.render

    async def hang_on_links(client, route, body):
        if LINK.encode() in body:
            asked.append(body)
            await trio.sleep_forever()
        return await render(client, route, body)

    monkeypatch.setattr(media, "render", hang_on_links)
    cluster = await start_cluster(nursery, "bridge", engine=VISION, render_timeout_secs=0.3)
    for url in (LINK, LINK, LINK + "?", LINK + "??"):
        await send(cluster, question(image(url=url)))
    assert (len(asked), await approximated(cluster, "render_failed")) == (3, 4)
    await send(cluster, question(image()))
    assert len(rendered(cluster)) == 1


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"engine": VISION, "render_timeout_secs": 0},
        {"engine": {"framework": "sglang"}},
    ],
    ids=["not offered", "turned off", "sglang"],
)
async def test_without_rendering_images_are_routed_approximately(nursery, settings):
    cluster = await start_cluster(nursery, "bridge", "bridge", **settings)
    first, again = [await send(cluster, question(image(url=LINK))) for _ in range(2)]
    assert first.worker == again.worker
    assert (rendered(cluster), await approximated(cluster, "opaque")) == ([], 2)


@pytest.mark.parametrize("feed", ["bridge", "none"])
async def test_the_selection_api_tells_images_apart(nursery, feed):
    cluster = await start_cluster(nursery, feed, engine=VISION)
    engine = Client(nursery, cluster.workers[0].url)

    async def as_tokens(seed):
        chat = {"messages": question(image(seed))}
        return (await engine.post("/v1/chat/completions/render", chat)).json

    async def matched(body):
        reply = await cluster.admin.post("/select", body)
        assert reply.status == 200, reply
        return reply.json["overlap"]["longest_matched"]

    same, other = await as_tokens(1), await as_tokens(2)
    assert same["token_ids"] == other["token_ids"]
    if feed == "none":
        await cluster.admin.post("/select_and_reserve", same)
    else:
        await engine.chat(question(image(1)))
        await cluster.settled()
        assert await matched({"chat": {"messages": question(image(1))}}) == await matched(same)
    assert await matched(same) >= 384
    assert 0 < await matched(other) < 128


async def test_the_selection_api_names_what_is_wrong_with_media(nursery):
    cluster = await start_cluster(nursery, "none")

    def features(*places, hashes=("a",)):
        listed = [{"offset": offset, "length": length} for offset, length in places]
        return {"mm_hashes": {"image": hashes}, "mm_placeholders": {"image": listed}}

    tokens = {"token_ids": [1] * 8}
    for body, words in [
        (tokens | {"features": features((4, 5))}, "within the tokens"),
        (tokens | {"features": features((0, 4), (3, 2), hashes=("a", "b"))}, "overlap"),
        (tokens | {"features": features()}, "the same items"),
        ({"features": features((0, 1))}, "needs token_ids"),
        (tokens | {"chat": {"messages": question(image())}}, "without token_ids"),
        ({"token_ids": [2**62]}, "token_ids"),
    ]:
        reply = await cluster.admin.post("/select", body)
        assert (reply.status, words in json.dumps(reply.json)) == (400, True), reply
