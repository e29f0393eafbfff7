"""A router that knows less than its engines hold is not fooled by their quick answers."""

from collections import Counter

import pytest
import trio

from tests.support.client import Client, document
from tests.support.cluster import start_cluster


@pytest.mark.parametrize("surprise", ["cached", "misstated"])
async def test_one_quick_answer_does_not_draw_the_traffic(nursery, surprise):
    cluster = await start_cluster(nursery, "none", "none", engine={"speed": 4})
    long = document("long", 49_000)
    if surprise == "cached":
        for worker in cluster.workers:
            await Client(nursery, worker.url).chat(long)
        await cluster.restart_router()
        await cluster.settled()
        await cluster.client.chat(long)
    else:
        await cluster.client.chat("Hi.", {"x-prompt-tokens": "1000000"})
    served = Counter()

    async def user(name):
        for turn in range(8):
            served[(await cluster.client.chat(document(f"{name}{turn}", 4000))).worker] += 1

    async with trio.open_nursery() as users:
        for name in "abcdef":
            users.start_soon(user, name)
    assert len(served) == 2 and min(served.values()) >= 12, served
