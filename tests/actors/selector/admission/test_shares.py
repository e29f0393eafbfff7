"""Client keys share a fleet's time and its caches."""

from collections import Counter
from itertools import count

import pytest
import trio
from msgspec.structs import replace

from messages.config import Config
from messages.fleet import WorkerFacts
from messages.load import RankLoad
from messages.routing import Finished
from router.sim.replay.agents import Patience
from router.sim.replay.trace import TraceRow
from router.sim.replay.virtual import simulate
from router.sim.settings import EngineSettings
from tests.actors.selector.crowded import (
    AGENTS,
    SIZE,
    full,
    keys,
    report_a_queue,
    stranger,
    with_four_slots,
    work,
)
from tests.actors.selector.replica_rig import Replica, exchange
from tests.actors.selector.rig import Rig

RUN_SECS, WARMUP_SECS = 60, 15
BATCH, SMALL, CHAT = (24, 4000, 100, False), (24, 1000, 25, False), (2, 300, 30, True)


def run(own_keys, **crowds):
    """Each key's clients ask again as soon as they have an answer. Gives each key's results."""
    results, ids = {name: [] for name in crowds}, count()

    async def client(send, name, tokens_in, tokens_out, streamed):
        start = trio.current_time()
        while (at := trio.current_time() - start) < RUN_SECS:
            blocks = [next(ids) for _ in range(-(-tokens_in // 512))]
            result = await send(
                TraceRow(0, tokens_in, tokens_out, blocks), at, Patience(start + RUN_SECS), ""
            )
            assert result.error is None
            if at + result.total_secs > WARMUP_SECS and not result.unfinished:
                results[name].append(result)
            await trio.sleep(streamed)

    async def drive(clients):
        async with trio.open_nursery() as nursery:
            for name, (number, *kind) in crowds.items():
                send = clients(name if own_keys else "", kind[-1])
                for _ in range(number):
                    nursery.start_soon(client, send, name, *kind)

    engine = EngineSettings(kv_capacity_tokens=40_000, events=False, tokens_per_chunk=64)
    simulate(drive, Config(client_keys=own_keys), [engine], 0)
    return results


def mean_ttft(results):
    return sum(result.first_token_secs for result in results) / len(results)


def test_chat_is_quick_beside_a_batch_job_which_keeps_its_rate():
    unfair = run((), batch=BATCH, chat=CHAT)
    fair = run(keys(batch={}, chat={}), batch=BATCH, chat=CHAT)
    assert mean_ttft(fair["chat"]) < 0.3 < 2 < mean_ttft(unfair["chat"])
    assert len(fair["batch"]) > 0.9 * len(unfair["batch"])


@pytest.mark.parametrize("weight", [1, 3])
def test_keys_get_time_by_their_weights_however_many_clients_they_have(weight):
    done = run(keys(a={"weight": weight}, b={}), a=BATCH, b=(48, *BATCH[1:]))
    assert len(done["a"]) / len(done["b"]) == pytest.approx(weight, rel=0.2)


def test_it_is_time_that_is_shared_and_not_requests():
    done = run(keys(large={}, small={}), large=BATCH, small=(60, *SMALL[1:]))
    assert 3 < len(done["small"]) / len(done["large"]) < 8


def test_what_one_key_does_not_use_goes_to_the_other():
    alone, beside_an_idle_key = run((), a=BATCH), run(keys(a={}, b={"weight": 9}), a=BATCH)
    assert len(beside_an_idle_key["a"]) > 0.93 * len(alone["a"])


def test_a_lower_priority_runs_on_what_is_left():
    own = keys(high={"priority": 1}, low={})
    crowded, sparse = (run(own, high=(n, *BATCH[1:]), low=BATCH) for n in (24, 2))
    assert len(crowded["low"]) < 0.05 * len(crowded["high"])
    assert len(sparse["low"]) > 2 * len(sparse["high"]) > 0


def test_an_engines_slots_are_learned_and_kept_full():
    rig, calls = with_four_slots()
    calls += [rig.ask(64, tenant="a", streamed=False) for _ in range(20)]
    for _ in range(15):
        rig.finish(call := next(call for call in calls if call.worker))
        calls.remove(call)
    assert rig.column("running") == [5]


def test_a_request_waits_for_its_turn_beyond_the_queues_timeout_but_not_for_ever():
    rig, calls = with_four_slots(queue_timeout_secs=10)
    hasty = rig.ask(64, tenant="a", max_wait_secs=1)
    report_a_queue(rig, 100)
    assert calls[-1].waiting and calls[-1].heard[-1].is_held and hasty.refusal == "queue_timeout"
    report_a_queue(rig, 1100)
    assert not calls[-1].waiting


def test_a_key_that_fills_the_queue_neither_passes_it_nor_shuts_others_out():
    rig, _ = with_four_slots(queue_size=6, worker_max_concurrent_requests=100)
    flood = [rig.ask(64, tenant="a") for _ in range(10)]
    assert {call.refusal for call in flood} == {None, "queue_full"}
    assert not any(call.worker for call in flood)
    other = rig.ask(64_000, tenant="b")
    assert other.refusal is None and len(rig.selector.admission.queue) <= 6


def test_a_key_that_keeps_a_whole_cache_makes_room_for_another():
    rig = full(client_keys=keys(hog={}, other={}), tenant="hog")
    assert stranger(rig, tenant="hog").waiting
    assert stranger(rig, 5000, tenant="other").worker == 1


@pytest.mark.parametrize(
    ("settings", "least", "most"),
    [({}, 4, 5), ({"weight": 4}, 6, 8), ({"weight": 0.25}, 1, 2), ({"priority": -1}, 0, 0)],
)
def test_a_key_takes_cache_room_up_to_its_share(settings, least, most):
    rig = full(client_keys=keys(old={}, new=settings), tenant="old", cache_wait_secs=1000)
    admitted = 0
    while admitted < AGENTS and (call := stranger(rig, SIZE, tenant="new")).worker:
        rig.first_token(call)
        rig.finish(call)
        rig.wait(1)
        admitted += 1
    assert least <= admitted <= most


def test_room_that_comes_goes_to_the_key_with_less():
    rig = full(client_keys=keys(a={}, b={"priority": 0}), tenant="a", cache_wait_secs=1000)
    earlier = stranger(rig, tenant="a")
    work(rig, tenant="a")
    assert stranger(rig, tenant="b").worker and earlier.waiting


def test_weights_hold_below_a_busy_key_of_higher_priority():
    own = keys(top={"priority": 1}, a={"weight": 4}, b={})
    done = run(own, top=(3, *BATCH[1:]), a=BATCH, b=BATCH)
    assert len(done["a"]) > 2.5 * len(done["b"]) > 0


DEVICE = WorkerFacts(kv_capacity_tokens=200_000)


def running(rig, size, **fields):
    rig.first_token(call := rig.ask(size, **fields))
    return call


@pytest.mark.parametrize("size", [195_000, 10**6])
def test_a_huge_request_does_not_wait_for_a_nearly_idle_worker_to_empty(size):
    rig = Rig(0, client_keys=keys(a={}, b={}))
    rig.add(DEVICE)
    running(rig, 640, tenant="b")
    assert rig.ask(size, tenant="a").worker


def test_a_model_may_go_while_a_request_waits_for_its_worker():
    rig = Rig(0, client_keys=keys(a={}, b={}))
    rig.add(DEVICE)
    running(rig, 150_000, tenant="b")
    call = rig.ask(150_000, tenant="b")
    rig.wait(0.5)
    assert call.waiting
    rig.roster.discovered(1, replace(DEVICE, models=("another",)))
    rig.publish()
    rig.wait(1)
    assert call.refusal == "no_available_workers"


@pytest.mark.parametrize(("wait", "secs"), [(0, 0), (5, 5), (None, 1200)])
def test_with_one_key_a_set_wait_also_bounds_the_wait_for_a_full_device(wait, secs):
    rig = Rig(0, cache_wait_secs=wait)
    rig.add(DEVICE, kv_host_capacity_tokens=10**6)
    running(rig, 180_000)
    call = rig.ask(60_000)
    rig.wait(secs + 3)
    assert call.heard[-1].queued_secs == pytest.approx(secs, abs=2.5)


def test_a_limit_on_sequences_lapses_without_reports():
    rig, calls = with_four_slots()
    rig.wait(100)
    assert calls[-1].worker


@pytest.mark.parametrize(
    ("settings", "least", "most"), [({}, 0.4, 0.6), ({"priority": 1}, 0.85, 1)]
)
def test_keys_share_although_each_has_a_replica_of_its_own(settings, least, most):
    replicas = {
        name: Replica(number, 0, client_keys=keys(a={}, b=settings))
        for number, name in enumerate("ab", 1)
    }
    for replica in replicas.values():
        replica.add(DEVICE)
    ends, done = {}, Counter()

    def ask(name):
        priority = settings.get("priority", 0) * (name == "b")
        ends[name, replicas[name].ask(30_000, tenant=name, strict_priority=priority)] = None

    for name in "a" * 12 + "b" * 12:
        ask(name)
        exchange(*replicas.values())
    for step in range(600):
        exchange(*replicas.values(), secs=0.1)
        for (name, call), end in list(ends.items()):
            if call.worker and end is None:
                replicas[name].first_token(call)
                ends[name, call] = step + 30 + call.attempt % 7
            elif end == step:
                replicas[name].tell(Finished(call.attempt, "ok", replicas[name].now))
                del ends[name, call]
                done[name] += step > 100
                ask(name)
    assert done.total() > 60 and least <= done["b"] / done.total() <= most


def test_a_prompt_that_only_seems_large_does_not_close_its_worker_to_others():
    rig = Rig(0, client_keys=keys(a={}, b={}))
    rig.add(DEVICE)
    running(rig, 640, tenant="b"), running(rig, 300_000, tenant="a")
    call = rig.ask(640, tenant="b")
    rig.wait(1)
    assert call.waiting
    rig.load(1, report=(RankLoad(running=2, kv_usage=0.01),), reported_at=rig.now)
    rig.wait(0.1)
    assert call.worker


def test_with_one_key_a_short_prompt_passes_any_number_of_long_ones():
    rig = Rig(0)
    rig.add(DEVICE)
    running(rig, 210_000)
    long = [rig.ask(32_000) for _ in range(40)]
    rig.wait(20)
    short = rig.ask(100)
    rig.wait(0.3)
    assert short.worker and all(call.waiting for call in long)
