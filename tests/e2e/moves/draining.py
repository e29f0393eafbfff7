"""A slow worker with open streams, and a fast one for them to move to."""

from tests.support.cluster import Cluster, start_worker
from tests.support.status import command
from tests.support.streams import body_for

SLOW, FAST = {"decode_cost": 100}, {"speed": 100}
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
