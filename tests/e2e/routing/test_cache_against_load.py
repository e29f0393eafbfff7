"""Where requests go, with the default policy, when cache and load pull different ways."""

import pytest

from tests.support.client import document
from tests.support.cluster import start_cluster, start_worker
from tests.support.faults import holding, pin, received
from tests.support.waiting import eventually

FAST = {"speed": 200, "kv_capacity_tokens": 2**21}


async def test_a_burst_spreads_before_any_first_byte(nursery):
    cluster = await start_cluster(nursery, *["none"] * 4, engine=FAST)
    async with holding(cluster) as send:
        await send([document(f"burst {number}", 200) for number in range(40)], stream=False)
        assert min(received(cluster)) >= 6, received(cluster)
    await cluster.settled()


@pytest.mark.parametrize("feed", ["zmq", "none"])
async def test_chats_that_share_a_system_prompt_keep_their_workers_and_spread(nursery, feed):
    cluster = await start_cluster(nursery, *[feed] * 4, engine=FAST)
    system = {"role": "system", "content": document("system", 500)}
    chats = [[system] for _ in range(20)]
    for number, chat in enumerate(chats):
        chat.append({"role": "user", "content": document(f"chat {number}", 2000)})
    async with holding(cluster) as send:
        await send(chats, stream=False)
    assert min(received(cluster)) >= 3
    homes = {
        request.body["messages"][1]["content"]: worker.url
        for worker in cluster.workers
        for request in worker.engine.received
    }
    for turn in range(4):
        await cluster.settled()
        for chat in chats:
            call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
            chat.append({"role": "assistant", "tool_calls": [call]})
            chat.append({"role": "tool", "tool_call_id": "1", "content": document(turn, 200)})
            reply = await cluster.client.chat(chat, stream=False)
            assert reply.worker == homes[chat[1]["content"]]
            assert reply.cached_tokens > 2450 + 200 * turn


async def test_a_hot_prefix_spreads_and_reaches_a_newcomer(nursery):
    engine = FAST | {"kv_capacity_tokens": 600_000}  # some 70 of these requests
    cluster = await start_cluster(nursery, "none", "none", engine=engine)
    prefix = document("hot", 8000)
    await cluster.client.chat(prefix, stream=False)
    async with holding(cluster) as send:
        await send([prefix + document(number, 200) for number in range(100)], stream=False)
        cluster.workers.append(newcomer := await start_worker(nursery, "none", **engine))
        assert (await cluster.admin.post("/workers", {"url": newcomer.url})).status == 201

        async def has_joined():
            return (await cluster.selector_status()).available_workers == 3

        await eventually(has_joined)
        await send([prefix + document(number, 200) for number in range(100, 200)], stream=False)
        assert min(received(cluster)) >= 20, received(cluster)
    await cluster.settled()


async def test_a_light_holder_beats_an_overloaded_holder_and_an_idle_stranger(nursery):
    cluster = await start_cluster(nursery, *["zmq"] * 3, engine=FAST, allow_pin_headers=True)
    overloaded, light, _ = cluster.workers
    for worker in (overloaded, light):
        await cluster.client.chat(document("a"), pin(cluster, worker), stream=False)
    await cluster.settled()
    async with holding(cluster) as send:
        await send([document(n) for n in range(30)], pin(cluster, overloaded), stream=False)
        await send(["Hello"], pin(cluster, light), stream=False)
        assert (await cluster.client.chat(document("a"))).worker == light.url


async def test_siblings_stay_together_while_their_events_are_late(nursery):
    cluster = await start_cluster(nursery, *["zmq"] * 3, engine=FAST)
    async with holding(cluster) as send:
        await send([document("new", 8000) + question for question in "abcd"], stream=False)
        assert sorted(received(cluster)) == [0, 0, 4]


async def test_another_image_earns_no_credit(nursery):
    cluster = await start_cluster(nursery, "none", engine=FAST)

    async def predicted(image):
        picture = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}}
        content = [picture, {"type": "text", "text": document("a")}]
        return (await cluster.client.chat([{"role": "user", "content": content}])).predicted_tokens

    assert [await predicted(image) > 0 for image in ("AAAA", "BBBB", "AAAA")] == [0, 0, 1]


async def test_a_cold_prompt_avoids_two_huge_prompts_rather_than_five_tiny_ones(nursery):
    cluster = await start_cluster(nursery, "none", "none", engine=FAST, allow_pin_headers=True)
    huge, tiny = cluster.workers
    async with holding(cluster) as send:
        await send([document(name, 100_000) for name in "ab"], pin(cluster, huge))
        await send(list("abcde"), pin(cluster, tiny))
        assert (await cluster.client.chat(document("cold"))).worker == tiny.url
