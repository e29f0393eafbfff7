"""What came of a request, in its explanation and in the metrics by worker."""

import pytest
from msgspec.structs import replace

from actors.selector.placement import tallies
from tests.support.client import document
from tests.support.cluster import start_cluster
from tests.support.processes import total
from tests.support.sim.engine import Fault
from tests.support.waiting import eventually


@pytest.mark.parametrize("processes", [1, 2])
async def test_each_attempt_has_its_outcome(nursery, processes):
    cluster = await start_cluster(
        nursery, "bridge", gateway_processes=processes, metrics_by_worker=True
    )
    [worker] = cluster.workers
    await cluster.client.chat(document("a"), {"x-request-id": "quick"})
    worker.engine.faults.extend([Fault(status=503), Fault(status=429)])
    reply = await cluster.client.chat(document("a"), {"x-request-id": "retried"})
    await cluster.settled()

    attempts = (await cluster.admin.get("/explanations/retried")).json["attempts"]
    refused, busy, served = (attempt["outcome"] for attempt in attempts)
    assert (refused["result"], refused["reply"], busy["reply"]) == ("declined", "503", "429")
    assert (served["result"], served["reply"], served["output_tokens"]) == ("ok", "200", 4)
    assert served["cached_tokens"] == reply.cached_tokens > 0
    assert 0 < served["first_token_secs"] <= served["duration_secs"]
    notable = (await cluster.admin.get("/explanations?notable=true")).json["decisions"]
    assert [each["request_id"] for each in notable] == ["retried"] * 3
    dry = await cluster.admin.post("/explain", cluster.client.chat_body("a"))
    assert dry.json["attempts"][0]["outcome"] is None

    assert await total(cluster, "worker_attempts_total", worker=worker.url) == 4
    assert await total(cluster, "worker_attempts_total", outcome="ok") == 2
    assert await total(cluster, "worker_time_to_first_token_seconds_count") == 2
    assert await total(cluster, "worker_available", worker=worker.url) == 1


async def test_metrics_by_worker_are_off_until_asked_for_and_bounded(nursery, monkeypatch):
    monkeypatch.setattr(tallies, "MOST_WORKERS_TALLIED", 2)
    cluster = await start_cluster(nursery, "none", "none", "none")

    async def labelled():
        text = (await cluster.admin.get("/metrics")).body.decode()
        return [text.count(f'worker="{worker.url}"') for worker in cluster.workers]

    assert await labelled() == [0, 0, 0]
    cluster.core.config.publish(replace(cluster.config, metrics_by_worker=True))
    await eventually(lambda: total(cluster, "workers_without_metrics"))
    assert await labelled() == [47, 47, 0]
    await cluster.admin.request("DELETE", "/workers/1")
    assert await labelled() == [0, 47, 47]
