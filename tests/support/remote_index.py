"""A replica that takes its overlaps from another router."""

from msgspec.structs import replace

from tests.support.cluster import Cluster
from tests.support.waiting import eventually

TOKENS = {"admin_token": "all", "admin_read_token": "read"}


async def start_replica(nursery, index, **config):
    """Its workers are in the opposite order, so their ids differ, and it is told of no feed."""
    specs = [replace(w.spec, kv_events=None, kv_replay=None) for w in reversed(index.workers)]
    given = {
        "workers": tuple(specs),
        "indexer_url": index.daemon.admin_url,
        "indexer_token": "read",
        "indexer_timeout_secs": 10,
    }
    replica = Cluster(nursery, index.workers, **given | config)
    await replica.start_router()

    async def is_ready():
        return (await replica.client.get("/readiness")).status == 200

    await eventually(is_ready)
    return replica


async def in_use(replica):
    async def trusts_every_feed():
        workers = (await replica.admin.get("/workers")).json["workers"]
        return all(each["feed_trusted"] and each["block_size"] for each in workers)

    await eventually(trusts_every_feed)
