"""Cold prompts are forced into full caches on a budget of the fleet's time."""

import pytest

from actors.selector.pressure.budget import LONGEST_WAIT_SECS
from messages.fleet import WorkerFacts
from messages.routing import Finished, Leg, StopAdmitting
from tests.actors.selector.crowded import (
    AGENTS,
    SIZE,
    cold_prompt,
    full,
    keys,
    stranger,
    turn,
    work,
)
from tests.actors.selector.replica_rig import Replica, exchange


def busy(rig):
    """A request that never ends takes all of its cache, so that no room comes by itself."""
    rig.first_token(rig.ask(SIZE * AGENTS, leg=Leg(spares_caches=False)))
    return rig


def serve(rig, calls, secs, **fields):
    """The agents work on, and whoever is sent ends at once. Gives their prefill's seconds."""
    sent = set()
    for _ in range(secs // 10):
        work(rig, **fields)
        for call in {call for call in calls if call.worker} - sent:
            sent.add(call)
            rig.finish(call, "cancelled")
    return sum(call.heard[-1].booked.work for call in sent)


def waited(call):
    return call.heard[-1].queued_secs


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("waiting", [60, 200])
def test_forcing_takes_the_same_share_of_the_time_however_many_wait(waiting, streamed):
    rig = busy(full())
    calls = [stranger(rig, streamed=streamed) for _ in range(waiting)]
    assert 0.05 < serve(rig, calls, 400) / 400 < 0.12


def test_an_idle_worker_earns_the_budget_much_faster():
    rig = busy(full())
    rig.add(WorkerFacts(kv_capacity_tokens=1000))  # with no room either
    assert serve(rig, [stranger(rig) for _ in range(200)], 200, cached=[SIZE, 0]) / 200 > 0.2


def test_a_smaller_prompt_waits_less():
    rig = busy(full())
    calls = [stranger(rig, size) for size in (60_000, 30_000, 10_000)]
    serve(rig, calls, 100)
    assert waited(calls[0]) > waited(calls[1]) > 2 * waited(calls[2])


def test_every_wait_ends_within_twenty_minutes_and_the_fleet_does_not_collapse():
    rig = busy(full())
    calls = [stranger(rig) for _ in range(400)]
    assert serve(rig, calls, 1210) / 1210 < 0.2
    assert {call.refusal for call in calls} == {None, "queue_timeout"}
    assert not any(call.waiting for call in calls)
    assert max(waited(call) for call in calls if call.worker) < LONGEST_WAIT_SECS + 5


@pytest.mark.parametrize("streamed_again", [True, False])
def test_a_client_that_gives_up_and_asks_again_keeps_its_place(streamed_again):
    rig, same = busy(full()), cold_prompt()
    first = rig.ask(same)
    work(rig)
    others = [stranger(rig) for _ in range(20)]
    rig.finish(first, "cancelled")
    work(rig)
    again = rig.ask(same, streamed=streamed_again)
    serve(rig, [again, *others], 400)
    order = [each.attempt for each in rig.selector.admission.decisions if hasattr(each, "chosen")]
    assert all(order.index(again.attempt) < order.index(call.attempt) for call in others)


def test_a_set_wait_counts_from_the_first_asking_and_a_place_is_used_once():
    rig, same = full(cache_wait_secs=50), cold_prompt()
    first = rig.ask(same)
    work(rig, 3)
    rig.finish(first, "cancelled")
    again = rig.ask(same)
    work(rig, 3)
    assert waited(again) == pytest.approx(20, abs=1)
    rig.finish(again)
    work(rig, 2)
    assert rig.ask(same).waiting


def test_a_client_that_gives_up_during_its_prefill_keeps_its_place_too():
    rig, same = full(cache_wait_secs=20), cold_prompt()
    first = rig.ask(same)
    while first.waiting:
        rig.finish(turn(rig, int(rig.now) % AGENTS))
        rig.wait(0.98)
    rig.tell(Finished(first.attempt, "cancelled", first.heard[-1].booked.at))
    work(rig, 2)
    assert rig.ask(same).worker


def test_a_key_can_have_its_own_wait():
    own = keys(hasty={"cache_wait_secs": 5}, never={"cache_wait_secs": 0}, usual={})
    for name, secs in {"hasty": 5, "never": 0, "usual": 25}.items():
        rig = full(client_keys=own, cache_wait_secs=25, tenant=name)
        call = stranger(rig, tenant=name)
        work(rig, 3, tenant=name)
        assert waited(call) == pytest.approx(secs, abs=0.1)


def crowded_replicas():
    a, b = Replica(1, workers=0), Replica(2, workers=0)
    for replica in (a, b):
        replica.add(WorkerFacts(kv_capacity_tokens=(SIZE + 64) * AGENTS))
    exchange(a, b)
    work_together(a, b, 6)
    busy(a)
    return a, b


def work_together(a, b, rounds):
    for agent in list(range(AGENTS)) * rounds:
        call = turn(a, agent)
        exchange(a, b)
        a.first_token(call)
        a.finish(call)
        b.wait(0.02)
        for replica in (a, b):
            replica.wait(0.94)
        exchange(a, b)


def test_replicas_spend_from_one_budget():
    a, b = crowded_replicas()
    calls = {replica: [stranger(replica) for _ in range(40)] for replica in (a, b)}
    secs = 0.0
    for _ in range(30):
        work_together(a, b, 1)
        for replica, own in calls.items():
            for call in [call for call in own if call.worker]:
                secs += call.heard[-1].booked.work
                own.remove(call)
                replica.tell(Finished(call.attempt, "cancelled", replica.now))
    assert 0.05 < secs / 300 < 0.16  # each with its own would spend a quarter
    assert all(len(own) < 40 for own in calls.values())


def test_a_place_is_kept_on_another_replica():
    a, b = crowded_replicas()
    same = cold_prompt()
    first = a.ask(same)
    work_together(a, b, 2)
    a.tell(Finished(first.attempt, "cancelled", a.now))
    newer, again = stranger(b), b.ask(same)
    work_together(a, b, 2)
    assert again.worker and newer.waiting


@pytest.mark.parametrize(("wait", "sent"), [(None, range(15, 25)), (500, [100])])
def test_at_shutdown_the_oldest_are_sent_and_the_rest_are_told_to_ask_again(wait, sent):
    rig = busy(full(cache_wait_secs=wait))
    calls = [stranger(rig) for _ in range(100)]
    rig.tell(StopAdmitting())
    refusals = [call.refusal for call in calls]
    assert (gone := refusals.count(None)) in sent and all(call.worker for call in calls[:gone])
    assert set(refusals[gone:]) <= {"shutting_down"}


def test_a_held_prompt_that_then_finds_the_router_at_its_limit_waits_only_the_queues_timeout():
    rig = busy(full(max_concurrent_requests=2, queue_timeout_secs=10))
    call = stranger(rig)
    rig.ask(64)
    rig.wait(13)
    assert call.refusal == "queue_timeout"
