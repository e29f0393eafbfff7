"""Data-parallel groups that span servers, and engines that do not let the router choose a rank."""

import pytest
import trio
from msgspec.structs import replace

from router.commands.checks import check_fleet
from tests.support.client import document
from tests.support.cluster import CONFIG, start_worker
from tests.support.grpc import route, shown, start_grpc_worker
from tests.support.waiting import eventually


async def exact_places(cluster):
    """Each worker and rank that was used, with every prediction checked."""
    places = set()
    for turn in range(2):
        for name in "abcdefgh":
            reply = await cluster.client.chat(document(name, 500))
            await cluster.settled()
            places.add((reply.worker, cluster.served(reply).engine.received[-1].rank))
            assert reply.predicted_tokens == reply.cached_tokens >= turn * 400
    assert {each["status"] for each in await shown(cluster)} == {"ready"}
    return places


@pytest.mark.parametrize("ranks", [1, 2], ids=["external", "hybrid"])
@pytest.mark.parametrize("server", [{}, {"rust": True}, {"grpc": True}], ids=str)
async def test_a_vllm_group_on_two_hosts(nursery, server, ranks):
    group = {"ranks": ranks, "group_ranks": 2 * ranks, "speed": 100, **server}
    hosts = [await start_worker(nursery, "zmq", first_rank=at, **group) for at in (0, ranks)]
    cluster = await route(nursery, *hosts)
    assert await exact_places(cluster) == {(h.url, r) for h in hosts for r in range(ranks)}
    for view in await shown(cluster):
        assert [load["rank"] for load in view["reported_load"]] == list(range(ranks))


@pytest.mark.parametrize("first_rank", [0, 2])
async def test_vllm_without_statistics_lists_one_rank_and_all_are_used(nursery, first_rank):
    worker = await start_grpc_worker(nursery, ranks=2, group_ranks=4, first_rank=first_rank)
    worker.engine.has_statistics = False
    assert len(await exact_places(await route(nursery, worker))) == 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("server", [{}, {"rust": True}, {"grpc": True}], ids=str)
async def test_a_rank_that_the_engine_refuses_costs_no_request(nursery, server, stream):
    worker = await start_worker(nursery, "none", speed=100, **server)
    mistaken = replace(worker.spec, ranks=4)
    cluster = await route(nursery, worker, workers=(mistaken,), policy="round_robin")
    for _ in range(4):
        assert (await cluster.client.chat("Hi", stream=stream)).text == " sim" * 4
    await cluster.settled()


async def test_sglangs_attention_ranks_count_too(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang", ranks=2, rust=True)
    worker.engine.flags = {"dp_size": 1, "attn_dp_size": 2}
    assert len(await exact_places(await route(nursery, worker))) == 2


async def test_sglang_that_deals_requests_out_itself_is_one_target(nursery):
    worker = await start_grpc_worker(nursery, framework="sglang", ranks=4, speed=1)
    worker.feed = "none"  # it publishes events, but they cannot tell what a request will find
    cluster = await route(nursery, worker)
    record = cluster.registered(worker)
    assert (record.facts.ranks, record.subscriber) == (1, None)

    async def all_count():
        report = (await shown(cluster))[0]["reported_load"]
        return [(load["rank"], load["running"]) for load in report] == [(0, 3)]

    async with trio.open_nursery() as asking:
        for _ in range(3):
            asking.start_soon(lambda: cluster.client.chat("Hi", max_tokens=100_000))
        await eventually(all_count)
        asking.cancel_scope.cancel()
    findings = await check_fleet(replace(CONFIG, workers=(worker.spec,)), passive=False)
    assert [each.cause for each in findings if each.level != "ok"] == ["ranks_unpinnable"]
