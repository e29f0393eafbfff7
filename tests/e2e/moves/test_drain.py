"""`warmroute drain` and `resume`, and the admin API behind them, before simulated engines."""

from contextlib import AsyncExitStack

import pytest

from tests.support.cluster import Cluster, start_worker
from tests.support.status import command
from tests.support.streams import PATHS, body_for, heard
from tests.support.waiting import eventually

SLOW, FAST = {"decode_cost": 100}, {"speed": 100}
TOKEN = "sesame"
LONG = 500  # tokens; the slow worker needs longer for them than a test waits


async def patch(cluster, worker, **fields):
    return await cluster.admin.request("PATCH", f"/workers?url={worker.url}", fields)


async def two_workers(nursery, **config):
    """Only the first, which is slow, takes requests, until the second is resumed."""
    workers = [await start_worker(nursery, "none", **each) for each in (SLOW, FAST)]
    cluster = Cluster(nursery, workers, **config)
    await cluster.start_router()
    await cluster.settled()
    await patch(cluster, cluster.workers[1], draining=True)
    return cluster, *cluster.workers


async def begun(stack, cluster, path, limit, headers=None, **fields):
    body = body_for(path, limit) | fields
    reply = await stack.enter_async_context(cluster.client.open("POST", path, body, headers))
    return await reply.read(events=3)


async def run(cluster, *words):
    token = cluster.daemon.lifecycle.admin_token.made or ""
    return await command(*words, "--url", cluster.daemon.admin_url, token=token)


@pytest.mark.parametrize("processes", [1, 2])
async def test_many_streams_move_and_stay_whole(nursery, processes):
    cluster, first, second = await two_workers(nursery, gateway_processes=processes)
    async with AsyncExitStack() as stack:
        replies = [(path, await begun(stack, cluster, path, LONG)) for path in PATHS * 6]
        assert (await run(cluster, "resume", second.url))[0] == 0
        code, said = await run(cluster, "drain", first.url, "--move")
        assert code == 0 and said.endswith(f"{first.url} is idle.\n"), said
        await eventually(lambda: first.engine.in_flight == 0)
        assert len(second.engine.received) == len(replies)
        for path, reply in replies:
            assert heard(path, (await reply.read()).events).text == " sim" * LONG
