"""An operator ends a request by its id."""

from contextlib import AsyncExitStack

import pytest
import trio
from msgspec.structs import replace

from tests.e2e.moves.draining import LONG, begun, patch, two_workers
from tests.support.sim.engine import Fault
from tests.support.streams import CHAT, PATHS, body_for
from tests.support.waiting import eventually


async def end(cluster, query, headers=None):
    return await cluster.admin.request("DELETE", f"/requests?request_id={query}", b"", headers)


@pytest.mark.parametrize("processes", [1, 2])
async def test_it_ends_whether_it_waits_prefills_or_streams(nursery, processes):
    config = {"gateway_processes": processes, "max_concurrent_requests": 2}
    cluster, worker, _ = await two_workers(nursery, **config)
    replies = {}

    async def ask(name, **fields):
        body = body_for(CHAT, LONG, **fields)
        replies[name] = await cluster.client.post(CHAT, body, {"x-request-id": name})

    async def is_waiting():
        return (await cluster.selector_status()).queued

    async with AsyncExitStack() as stack:
        streams = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "streams"})
        nursery.start_soon(lambda: ask("prefills", prompt="Long. " * 60_000))
        await eventually(lambda: worker.engine.in_flight == 2)
        nursery.start_soon(ask, "waits")
        await eventually(is_waiting)
        listed = (await cluster.admin.get("/requests")).json["requests"]
        assert [each["request_id"] for each in listed] == ["streams", "prefills", "waits"]
        for name in ("waits", "prefills", "streams"):
            assert (await end(cluster, name)).json["total"] == 1
        await streams.read()
    await eventually(lambda: len(replies) == 2 and worker.engine.in_flight == 0)
    assert streams.events[-1]["error"]["code"] == "ended_by_operator"
    for reply in replies.values():
        assert (reply.status, reply.json["error"]["code"]) == (410, "ended_by_operator")
    assert len(worker.engine.received) == 2
    assert (await end(cluster, "streams")).json["error"]["code"] == "request_not_found"
    await cluster.settled([worker])


@pytest.mark.parametrize("processes", [1, 2])
async def test_an_id_that_repeats_ends_no_request_by_accident(nursery, processes):
    cluster, worker, _ = await two_workers(nursery, gateway_processes=processes)
    async with AsyncExitStack() as stack:
        same = [await begun(stack, cluster, path, LONG, {"x-request-id": "a/b"}) for path in PATHS]
        await begun(stack, cluster, CHAT, LONG)
        assert (await end(cluster, "a/b")).status == 409
        assert (await end(cluster, "&all=true")).status == 400
        handle = (await cluster.admin.get("/requests?request_id=a/b")).json["requests"][0]["handle"]
        assert (await end(cluster, f"a/b&handle={handle}")).json["total"] == 1
        await same[0].read()
        assert (await end(cluster, "a/b&all=true")).json["total"] == len(PATHS) - 1
        for reply in same:
            assert b"operator ended this request" in (await reply.read()).body
        await eventually(lambda: worker.engine.in_flight == 1)


async def test_the_read_token_ends_nothing(nursery):
    cluster, *_ = await two_workers(nursery)
    cluster.core.config.publish(
        replace(cluster.core.config.value, admin_token="sesame", admin_read_token="look")
    )
    async with AsyncExitStack() as stack:
        await begun(stack, cluster, CHAT, LONG, {"x-request-id": "a"})
        assert (await end(cluster, "a", {"authorization": "Bearer look"})).status == 403
        assert (await end(cluster, "a", {"authorization": "Bearer sesame"})).status == 200


async def test_it_ends_in_the_middle_of_a_move(nursery):
    cluster, first, second = await two_workers(nursery)
    second.engine.faults.append(Fault(hold=(never := trio.Event())))
    async with AsyncExitStack() as stack:
        reply = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "a"})
        await patch(cluster, second, draining=False)
        await patch(cluster, first, moving=True)
        await eventually(lambda: second.engine.received)
        assert (await end(cluster, "a")).status == 200
        assert (await reply.read()).events[-1]["error"]["code"] == "ended_by_operator"
    never.set()
    await cluster.settled([second])
    await eventually(lambda: first.engine.in_flight == 0)
