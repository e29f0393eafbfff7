"""Each move shows in the explanation, the access log and the metrics, and never as a retry."""

import json
from contextlib import AsyncExitStack

import pytest

from tests.e2e.moves.draining import LONG, begun, patch, two_workers
from tests.support.cluster import start_cluster
from tests.support.sim.engine import Fault
from tests.support.streams import CHAT, body_for
from tests.support.waiting import eventually


async def explained(cluster, name):
    return (await cluster.admin.get(f"/explanations/{name}")).json


async def metric(cluster, series):
    lines = (await cluster.admin.get("/metrics")).body.decode().splitlines()
    return sum(float(x.rpartition(" ")[2]) for x in lines if x.startswith(f"warmroute_{series}"))


@pytest.mark.parametrize("processes", [1, 2])
async def test_a_drains_moves_and_declines_are_shown(nursery, tmp_path, processes):
    log = tmp_path / "access.log"
    config = {"gateway_processes": processes, "access_log": str(log)}
    cluster, first, second = await two_workers(nursery, **config)
    declined = {"cause": "drain", "left": first.url, "obstacle": "several_answers"}

    async def is_declined():
        return (await explained(cluster, "stays"))["moves"] == [declined]

    async with AsyncExitStack() as stack:
        moves = await begun(stack, cluster, CHAT, LONG, {"x-request-id": "moves"})
        await begun(stack, cluster, CHAT, LONG, {"x-request-id": "stays"}, n=2)
        assert await metric(cluster, "move_bytes_kept") > 0
        await patch(cluster, second, draining=False)
        await patch(cluster, first, moving=True)
        await moves.read()
        await eventually(is_declined)  # while it is open
    await eventually(lambda: log.exists() and log.read_text().count("\n") == 2)
    await eventually(is_declined)
    lines = {line["id"]: line for line in map(json.loads, log.read_text().splitlines())}
    [move] = lines["moves"]["moves"]
    assert (move["cause"], move["left"], move["to"]) == ("drain", first.url, second.url)
    assert move["gap_secs"] > 0 and lines["moves"]["attempts"] == 1
    assert lines["stays"]["moves"] == [declined]
    found = await explained(cluster, "moves")
    assert found["moves"] == [move] and not found["open"]
    assert [(x["attempt"], x["moved"]) for x in found["attempts"]] == [(1, None), (1, "drain")]
    for series, value in {
        'moves_total{cause="drain"}': 1,
        'moves_declined_total{cause="drain",obstacle="several_answers"}': 1,
        "move_gap_seconds_sum": move["gap_secs"],
        "move_bytes_kept": 0,
        "retries_total": 0,
    }.items():
        assert await metric(cluster, series) == value, series


async def test_a_retry_and_then_a_move_are_told_apart(nursery):
    cluster = await start_cluster(nursery, "none", "none", "none", engine={"speed": 1000})
    for worker in cluster.workers:
        worker.engine.faults = cluster.workers[0].engine.faults
    worker.engine.faults += [Fault(status=503), Fault(cut_after_tokens=2)]
    await cluster.client.post(CHAT, body_for(CHAT, 50), {"x-request-id": "a"})
    attempts = [(x["attempt"], x["moved"]) for x in (await explained(cluster, "a"))["attempts"]]
    assert attempts == [(1, None), (2, None), (2, "worker_failed")]
    assert await metric(cluster, "retries_total") == 1
