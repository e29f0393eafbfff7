"""Loads and faults, each with a seed, and what the verdict says beside what the clients saw."""

import re
from statistics import fmean

import pytest
import trio

from tests.e2e.verdict.traffic import ENGINE, Traffic, problems, start_fleet
from tests.support.cluster import start_worker
from tests.support.sim.engine import Fault

TWO = ("none", "none")
POLICIES = ("fastest", "cache_aware", "round_robin")
SMALL_CACHE = {"kv_capacity_tokens": 32768}


@pytest.mark.parametrize(("seed", "policy"), list(enumerate(POLICIES)))
async def test_a_busy_fleet_is_well_until_it_is_saturated_and_again_after(
    nursery, autojump_clock, seed, policy
):
    traffic = Traffic(await start_fleet(nursery, TWO, policy=policy), nursery, seed)
    traffic.arrivals(1.5, 4000)
    await traffic.watch(70)
    assert traffic.median_wait() < 2 and traffic.changes() == 0, traffic.verdicts[-1]
    assert await traffic.workers_needed() == 0

    surge = traffic.arrivals(2.5, 4000)
    verdict = await traffic.watch(70)
    assert traffic.median_wait() > 5 and verdict["headline"] == "First tokens of sim are late"
    late = problems(verdict)["late"]
    said, measured = re.search(r"took ([\d.]+) s", late["detail"]), traffic.lately()
    assert float(said[1]) == pytest.approx(fmean(each.waited for each in measured), rel=0.3)
    assert "more work than they can do" in late["detail"] and "more worker" in late["remedy"]
    assert 1 <= await traffic.workers_needed() <= 2

    surge.cancel()
    await traffic.watch(180)
    assert traffic.median_wait() < 2 and traffic.changes() == 2, traffic.verdicts[-1]


async def test_a_wait_shows_without_streams(nursery, autojump_clock):
    traffic = Traffic(await start_fleet(nursery, TWO), nursery, 3)
    traffic.arrivals(4, 4000, stream=False)
    verdict = await traffic.watch(70)
    assert traffic.median_wait() > 5 and "queueing" in problems(verdict)
    assert traffic.changes() == 1 and await traffic.workers_needed() > 0


async def test_workers_that_are_called_spare_can_go(nursery, autojump_clock):
    cluster = await start_fleet(nursery, ["none"] * 6)
    traffic = Traffic(cluster, nursery, 4)
    traffic.arrivals(1, 4000)
    await traffic.watch(30)
    assert await traffic.workers_needed() == 0  # it is too soon to tell
    await traffic.watch(50)
    needed = await traffic.workers_needed()
    assert -4 <= needed <= -2
    for worker in cluster.workers[:-needed]:
        await cluster.admin.request("DELETE", f"/workers?url={worker.url}")
    await traffic.watch(60)
    assert traffic.median_wait() < 2 and traffic.changes() == 0
    assert await traffic.workers_needed() <= 0


@pytest.mark.parametrize("patience", [5, 300])
@pytest.mark.parametrize("stream", [True, False])
async def test_engines_that_pass_their_probes_and_never_answer(
    nursery, autojump_clock, stream, patience
):
    cluster = await start_fleet(nursery, TWO)
    traffic = Traffic(cluster, nursery, patience + stream)
    traffic.arrivals(0.5, patience=patience, stream=stream)
    await traffic.watch(20)
    assert traffic.changes() == 0
    for worker in cluster.workers:
        worker.engine.faults.extend([Fault(hold=trio.Event())] * 1000)
    verdict = await traffic.watch(70)
    assert not any(each.status for each in traffic.lately()) and traffic.changes() == 1
    assert {"abandoned", "unanswered", "frozen"} & problems(verdict).keys(), verdict
    assert await traffic.workers_needed() == 0


async def test_a_worker_that_loses_some_requests(nursery, autojump_clock):
    cluster = await start_fleet(nursery, TWO)
    traffic, lossy = Traffic(cluster, nursery, 5), cluster.workers[1]
    lossy.engine.faults.extend([Fault(), Fault(), Fault(hold=trio.Event())] * 100)
    traffic.arrivals(1)
    verdict = await traffic.watch(60)
    found = problems(verdict)["unanswered"]
    assert verdict["status"] == "impaired" and traffic.changes() == 1
    assert lossy.url in found["detail"] and cluster.workers[0].url not in found["detail"]
    assert "The cause is not known" in found["detail"]


async def test_a_worker_that_answers_only_500_is_never_well(nursery, autojump_clock):
    cluster = await start_fleet(nursery, TWO, policy="round_robin")
    traffic = Traffic(cluster, nursery, 6)
    cluster.workers[1].engine.faults.extend([Fault(status=500)] * 1000)
    traffic.arrivals(0.3)
    await traffic.watch(200)
    assert all(each.status == 200 for each in traffic.seen) and traffic.changes() == 1
    cluster.workers[1].engine.faults.clear()
    assert (await traffic.watch(100))["headline"] == "All is well"


@pytest.mark.parametrize("feed", ["none", "zmq"])
@pytest.mark.parametrize(("seed", "policy"), list(enumerate(POLICIES, 7)))
async def test_a_thrashing_fleet_blames_no_worker(nursery, autojump_clock, seed, policy, feed):
    cluster = await start_fleet(nursery, [feed] * 2, SMALL_CACHE, policy=policy, cache_wait_secs=0)
    traffic = Traffic(cluster, nursery, seed)
    traffic.agents(24, 6000, 4)
    found = problems(await traffic.watch(100))
    assert fmean(each.cached_share for each in traffic.lately()) < 0.6
    assert "evict each other" in found["hits_lost"]["detail"], found
    assert "cache_wait_secs" in found["hits_lost"]["remedy"]
    assert found.keys() <= {"hits_lost", "late", "queueing"} and traffic.changes() == 1
    assert 3 <= await traffic.workers_needed() <= 4  # five in all would hold the contexts


@pytest.mark.parametrize("feed", ["none", "zmq"])
async def test_agents_that_fit_are_well_and_keep_their_workers(nursery, autojump_clock, feed):
    traffic = Traffic(await start_fleet(nursery, [feed] * 2, SMALL_CACHE), nursery, 10)
    traffic.agents(7, 6000, 4)
    await traffic.watch(80)
    assert fmean(each.cached_share for each in traffic.lately()) > 0.9
    assert traffic.changes() == 0 and await traffic.workers_needed() == 0, traffic.verdicts[-1]


async def test_a_worker_that_lacks_a_quarter_of_its_predicted_hits(nursery, autojump_clock):
    cluster = await start_fleet(nursery, ["none"])
    traffic, prompt = Traffic(cluster, nursery, 11), "A document. " * 700
    for turn in range(60):
        if turn % 4 == 3:
            cluster.workers[0].engine.ranks[0].reset_cache()
        await traffic.ask(prompt)
        await traffic.watch(1)
    assert 0.7 < fmean(each.cached_share for each in traffic.seen) < 0.8
    assert problems(traffic.verdicts[-1]).keys() == {"hits_short"} and traffic.changes() == 1


@pytest.mark.parametrize(("patience", "symptom"), [(30, "abandoned"), (150, "unanswered")])
async def test_streams_that_stall_after_their_first_token(
    nursery, autojump_clock, patience, symptom
):
    cluster = await start_fleet(nursery, TWO, {"tokens_per_chunk": 1})
    traffic = Traffic(cluster, nursery, 12)
    for worker in cluster.workers:
        worker.engine.faults.extend([Fault(stall=(2, trio.Event()))] * 100)

    async def ask():
        with trio.move_on_after(patience):
            await traffic.ask(traffic.text(200))

    for _ in range(6):
        nursery.start_soon(ask)
    assert symptom in problems(await traffic.watch(patience + 5)) and not traffic.seen


async def test_a_fleet_that_refuses_its_excess_needs_workers(nursery, autojump_clock):
    cluster = await start_fleet(nursery, TWO, worker_max_concurrent_requests=2, queue_size=0)
    traffic = Traffic(cluster, nursery, 13)
    traffic.arrivals(6, 4000)
    await traffic.watch(40)
    assert fmean(each.status == 429 for each in traffic.seen) > 0.5
    assert await traffic.workers_needed() >= 2


async def test_workers_that_were_just_added_count(nursery, autojump_clock):
    cluster = await start_fleet(nursery, TWO)
    traffic = Traffic(cluster, nursery, 1)
    traffic.arrivals(3.3, 4000)
    await traffic.watch(70)
    assert await traffic.workers_needed() > 0
    for _ in range(6):
        worker = await start_worker(nursery, "none", **ENGINE)
        await cluster.admin.request("POST", "/workers", {"url": worker.url})
    for _ in range(7):
        assert "default policy" not in str(await traffic.watch(10))
        assert await traffic.workers_needed() <= 0


async def test_a_lasting_slowdown_stays_late(nursery, autojump_clock):
    cluster = await start_fleet(nursery, TWO)
    traffic = Traffic(cluster, nursery, 14)
    traffic.arrivals(0.3, 500)
    await traffic.watch(120)
    for worker in cluster.workers:

        async def slowly(received, take=worker.engine._take_fault):
            await trio.sleep(4)
            return await take(received)

        worker.engine._take_fault = slowly
    assert "late" in problems(await traffic.watch(900))
    assert traffic.median_wait() > 4 and traffic.changes() == 1
