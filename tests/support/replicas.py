"""Starts replicas on a store, and waits for what they should see."""

from functools import partial

from messages.config import ClusterSettings
from tests.support import cluster as support
from tests.support.client import Client
from tests.support.cluster import Cluster
from tests.support.command import free_ports, running, warmroute
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"

start_worker = partial(support.start_worker, kv_capacity_tokens=2**22)  # room for long streams


async def replica(nursery, url, workers=(), settings=None, **config):
    cluster = ClusterSettings(url=url, **(settings or {}))
    started = Cluster(nursery, list(workers), cluster=cluster, **config)
    await started.start_router()
    await started.settled()
    return started


async def status(admin):
    return (await admin.get("/cluster")).json


async def sees(admin, *states):
    async def check():
        found = await status(admin)
        assert found["state"] == "live", found
        assert sorted(each["state"] for each in found["replicas"]) == sorted(states), found
        return found

    return await eventually(check)


async def store_down(admin, cause=""):
    async def check():
        found = await status(admin)
        assert found["state"] == "down" and cause in found["detail"], found
        return found

    return await eventually(check)


async def listed(admin, field, expected):
    """Wait until this is the field of each worker, by URL."""

    async def check():
        workers = (await admin.get("/workers")).json["workers"]
        assert {each["url"]: each[field] for each in workers} == expected
        return {each["url"]: each["id"] for each in workers} or True

    return await eventually(check)


async def running_in_all(admin, expected):
    async def check():
        workers = (await admin.get("/workers")).json["workers"]
        assert sum(each["in_flight"] for each in workers) == expected, workers
        assert expected or not any(w["active_tokens"] or w["backlog_secs"] for w in workers)
        return True

    await eventually(check)


def long_stream(client):
    return client.open("POST", CHAT, client.chat_body("Go on", max_tokens=50_000))


async def process(stack, nursery, store, workers, *flags, port=None):
    """A replica as a program, with clients for its two ports."""
    own_port, admin_port = free_ports(2)
    command = warmroute(
        *("serve", "--port", port or own_port, "--admin-port", admin_port, *flags),
        *("--cluster-url", store.url, "--worker-urls", *(worker.url for worker in workers)),
    )
    program = await stack.enter_async_context(running(command))
    program.client = Client(nursery, f"http://127.0.0.1:{port or own_port}", timeout=120)
    program.admin = Client(nursery, f"http://127.0.0.1:{admin_port}")
    return program
