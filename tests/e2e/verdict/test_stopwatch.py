"""The router's figures, beside the times that its clients took."""

from statistics import quantiles

import pytest
import trio
from msgspec.structs import replace

from messages.config import ClientKey, ModelSettings
from router.admin.dashboard.canaries import SideTrends
from tests.e2e.verdict.traffic import CHAT, ENGINE, Traffic, start_fleet
from tests.support.cluster import Cluster, start_worker
from tests.support.sim.engine import Fault


async def with_canary(nursery, **canary):
    workers = [await start_worker(nursery, "none", **ENGINE | each) for each in ({}, canary)]
    specs = workers[0].spec, replace(workers[1].spec, labels={"new": "yes"})
    models = {"sim": ModelSettings(shares={"new": 0.5})}
    cluster = Cluster(nursery, workers, workers=specs, models=models, state_dir="off")
    await cluster.start_router()
    await cluster.settled()
    cluster.client.timeout = 3600
    return cluster


async def sides_after(cluster, traffic, secs):
    trends = SideTrends()
    for _ in range(2):
        trends.add(trio.current_time(), (await cluster.selector_status()).sides)
        await traffic.watch(secs if not traffic.verdicts else 0.1)
    return {row["side"]: row for row in trends.rows()}


def percentiles(waits):
    cuts = quantiles(waits, n=10, method="inclusive")
    return pytest.approx([cuts[4], cuts[8]], rel=0.11)


async def test_percentiles_are_within_a_tenth(nursery, autojump_clock):
    cluster = await with_canary(nursery, speed=0.1)
    traffic = Traffic(cluster, nursery, 0)
    traffic.arrivals(0.3, 6000)
    sides = await sides_after(cluster, traffic, 280)
    for side, worker in zip(("rest", "new"), cluster.workers, strict=True):
        waits = [each.waited for each in traffic.seen if each.worker == worker.url]
        assert [sides[side]["ttft_p50"], sides[side]["ttft_p90"]] == percentiles(waits)


@pytest.mark.parametrize("patience", [20, 3000])
async def test_a_canary_that_hangs_on_half_looks_so(nursery, autojump_clock, patience):
    cluster = await with_canary(nursery)
    cluster.workers[1].engine.faults.extend([Fault(), Fault(hold=trio.Event())] * 100)
    traffic = Traffic(cluster, nursery, 1)
    traffic.arrivals(1, patience=patience)
    sides = await sides_after(cluster, traffic, 100)
    assert sides["rest"]["ttft_p90"] < 1 and sides["new"]["ttft_p90"] > 18
    assert (sides["new"]["abandoned"] > 0.3) == (patience == 20)
    if patience == 20:
        assert cluster.daemon._sampler._trends.points[-1].ttft_p99 == pytest.approx(20, rel=0.1)


async def explained(cluster, request_id):
    return (await cluster.admin.get(f"/explanations/{request_id}")).json


def phases(timeline):
    assert sum(each["secs"] for each in timeline["phases"]) == pytest.approx(timeline["total_secs"])
    return {each["name"]: each["secs"] for each in timeline["phases"] if each["secs"] > 0.01}


async def test_a_timeline_adds_up_to_the_clients_time(nursery, autojump_clock):
    cluster = await start_fleet(nursery, ["none"], max_concurrent_requests=1)
    traffic, marks = Traffic(cluster, nursery, 2), []
    nursery.start_soon(traffic.ask, traffic.text(20_000))
    await trio.sleep(0.1)

    async def ask():
        body = cluster.client.chat_body(traffic.text(10_000), max_tokens=72)
        async with cluster.client.open("POST", CHAT, body, {"x-request-id": "mine"}) as reply:
            for events in (1, None):
                await reply.read(events)
                marks.append(trio.current_time() - began)

    began = trio.current_time()
    async with trio.open_nursery() as asking:
        asking.start_soon(ask)
        await trio.sleep(2)
        [so_far] = (await explained(cluster, "mine"))["timelines"]
        assert so_far["is_open"] and phases(so_far) == pytest.approx({"waiting": 2}, abs=0.01)
    [timeline] = (await explained(cluster, "mine"))["timelines"]
    waited = traffic.seen[0].ended - began
    times = {"waiting": waited, "prefill": marks[0] - waited, "decoding": marks[1] - marks[0]}
    assert phases(timeline) == pytest.approx(times, abs=0.01) and min(times.values()) > 1
    assert not (timeline["is_open"] or timeline["error"])


async def test_a_request_that_was_never_sent_is_explained(nursery, autojump_clock):
    keys = (ClientKey(name="a", key="a" * 20),)
    cluster = await start_fleet(nursery, ["none"], max_concurrent_requests=1, client_keys=keys)
    traffic = Traffic(cluster, nursery, 3)
    await traffic.ask("Hello", headers={"x-request-id": "keyless"})
    cluster.client.headers = {"authorization": f"Bearer {keys[0].key}"}
    nursery.start_soon(traffic.ask, traffic.text(30_000))
    await trio.sleep(0.1)
    await traffic.ask("Hello", patience=3, headers={"x-request-id": "impatient"})
    await trio.sleep(0.5)

    [refused] = (await explained(cluster, "keyless"))["timelines"]
    assert (refused["status"], refused["error"]) == (401, "invalid_api_key")
    found = await explained(cluster, "impatient")
    [attempt], [abandoned] = found["attempts"], found["timelines"]
    assert attempt["basis"] == abandoned["error"] == "client_left"
    assert phases(abandoned) == pytest.approx({"waiting": 3}, abs=0.2)
    metrics = (await cluster.admin.get("/metrics")).body.decode()
    assert (
        'warmroute_requests_total{key="a",model="sim",route="/v1/chat/completions",status="499"} 1'
        in metrics
    )
    assert 'warmroute_time_to_first_token_seconds_count{key="a",model="sim"} 1' in metrics


async def test_a_reused_id_is_no_retry(nursery, autojump_clock):
    cluster = await start_fleet(nursery, ["none"])
    traffic = Traffic(cluster, nursery, 4)
    cluster.workers[0].engine.faults.extend([Fault(status=400), Fault(status=503)])
    for _ in range(2):
        await traffic.ask("Hello", headers={"x-request-id": "same"})
        await trio.sleep(1)
    found = await explained(cluster, "same")
    numbers = [(each["timeline"], each["attempt"]) for each in found["attempts"]]
    assert numbers == [(0, 1), (1, 1), (1, 2)]
    assert found["timelines"][1]["total_secs"] >= traffic.seen[1].waited


async def test_a_request_that_ends_as_the_selector_restarts_is_not_running(nursery, autojump_clock):
    cluster = await start_fleet(nursery, ["none"])
    await Traffic(cluster, nursery, 5).ask("Hello", headers={"x-request-id": "before"})
    body = cluster.client.chat_body("Hello", max_tokens=1000)
    async with cluster.client.open("POST", CHAT, body, {"x-request-id": "during"}) as reply:
        await reply.read(events=1)
        await cluster.admin.post("/supervisor/restart", {"name": "selector"})
    await trio.sleep(1)
    for name, result in (("before", "ok"), ("during", "cancelled")):
        [attempt] = (await explained(cluster, name))["attempts"]
        assert attempt["outcome"]["result"] == result
