"""A cold prompt waits while it would evict contexts that are about to return."""

import pytest
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from messages.routing import Agent, Constraints, Finished, Leg, StopAdmitting
from tests.actors.selector.crowded import AGENTS, SIZE, full, stranger, turn, work
from tests.actors.selector.replica_rig import Replica, exchange
from tests.actors.selector.rig import QUEUES, Rig, prompt


@pytest.mark.parametrize("pause", [0.5, 10, 40])
def test_a_cold_prompt_waits_until_the_contexts_are_no_longer_expected(pause):
    rig = full(pause=pause, cache_wait_secs=100 * pause)
    cold = stranger(rig)
    work(rig, 3, pause)
    assert cold.waiting and cold.heard[-1].is_held
    rig.wait(30 * pause)
    assert cold.worker == 1
    assert rig.selector.status(False, rig.now).cache_holds == {"room": 1}


@pytest.mark.parametrize(
    ("fleet", "asked"),
    [
        ({"capacity": None}, {}),
        ({"capacity": 2 * SIZE * AGENTS}, {}),
        ({"returning": False}, {}),
        ({"cache_wait_secs": 0}, {}),
        ({"policy": "kv_cost"}, {}),
        ({}, {"generates": False}),
        ({}, {"leg": Leg(spares_caches=False)}),
        ({}, {"leg": Leg(tried=frozenset({9}))}),
    ],
)
def test_nothing_is_held_without_cause(fleet, asked):
    assert stranger(full(**fleet), **asked).worker == 1


def test_a_further_turn_is_warm_although_the_index_has_no_answer():
    rig = full()
    for agent in range(AGENTS):
        call = rig.ask(prompt(SIZE + 64, shared=SIZE, topic=agent))
        assert (call.worker, call.heard[-1].credited_tokens) == (1, SIZE)
        rig.finish(call)


@pytest.mark.parametrize(("since", "credited"), [("", SIZE), ("evicted", 0), ("restarted", 0)])
def test_without_the_index_a_further_turn_finds_what_its_worker_still_holds(since, credited):
    rig, second = Rig(0), Constraints(pinned_worker=2)
    for _ in range(3):
        rig.add(WorkerFacts(kv_capacity_tokens=SIZE + 64))
    rig.finish(rig.ask(prompt(SIZE, shared=SIZE), constraints=second))
    if since == "evicted":
        rig.finish(rig.ask(SIZE + 64, constraints=second))
    if since == "restarted":
        worker = replace(rig.fleet.workers[2], incarnation=99)
        rig.fleet = replace(rig.fleet, workers={**rig.fleet.workers, 2: worker})
    rig.wait(5)
    call = rig.ask(prompt(SIZE + 64, shared=SIZE))
    assert call.heard[-1].credited_tokens == credited and (since or call.worker == 2)


def test_short_and_warm_prompts_pass_those_that_are_held():
    rig = full()
    assert stranger(rig).waiting
    assert rig.ask(3000).worker == turn(rig, 3).worker == 1


@pytest.mark.parametrize("streamed", [True, False])
def test_at_the_end_of_a_set_wait_it_is_sent_whatever_the_queues_timeout(streamed):
    rig = full(queue_timeout_secs=5, cache_wait_secs=200)
    cold = stranger(rig, streamed=streamed)
    work(rig, 21)
    assert cold.heard[-1].queued_secs == pytest.approx(200, abs=0.3)
    assert cold.heard[-2].max_wait_secs > 200


def test_a_deadline_is_kept_behind_many_lines():
    rig = full(cache_wait_secs=100)
    for _ in range(50):
        rig.add(WorkerFacts(kv_capacity_tokens=1000))
    for worker in range(2, 52):
        assert stranger(rig, constraints=Constraints(pinned_worker=worker)).waiting
    hasty = stranger(
        rig, max_wait_secs=1, constraints=Constraints(allowed_workers=frozenset({2, 3}))
    )
    rig.wait(1.5)
    assert hasty.refusal == "queue_timeout"


def test_impatience_does_not_jump_the_line():
    rig = full()
    hasty, rash = stranger(rig, max_wait_secs=5), stranger(rig, max_wait_secs=0)
    work(rig)
    assert hasty.refusal == rash.refusal == "queue_timeout"


def test_the_line_is_by_priority_and_then_by_arrival():
    rig = full()
    calls = [stranger(rig), stranger(rig), stranger(rig, strict_priority=1)]
    rig.add(WorkerFacts(kv_capacity_tokens=10**7))
    rig.wait(3)
    booked = [booking.booked.attempt for booking in rig.selector.bookings.by_attempt.values()]
    assert booked == [calls[n].attempt for n in (2, 0, 1)]


@pytest.mark.parametrize("limit", [{"max_total_payload_size": 10_000}, {"queue_size": 2}])
def test_held_requests_leave_room_for_others(limit):
    rig = full(**limit)
    calls = [stranger(rig, body_bytes=1000) for _ in range(5)]
    rig.wait(1)
    assert [call.refusal for call in calls] == [None] * 2 + ["queue_full"] * 3


def test_the_lines_stay_bounded_while_the_worker_is_busy():
    rig = full(rig=Rig(0, speed=QUEUES, queue_size=8))
    for _ in range(50):
        stranger(rig)
        rig.wait(0.02)
    assert len(rig.selector.admission.cold_queues) <= 8


def test_padded_bodies_push_nobody_else_out_of_the_line():
    rig = full(max_total_payload_size=100_000)
    modest = [stranger(rig, body_bytes=100) for _ in range(5)]
    padded = [stranger(rig, body_bytes=10_000) for _ in range(3)]
    assert all(call.waiting for call in modest) and padded[-1].refusal == "queue_full"


def test_an_understated_size_does_not_jump_the_line():
    text = replace(prompt(SIZE), counted=False, characters=4 * SIZE, stated_tokens=1)
    assert full().ask(replace(text, tokens=SIZE // 4, tokens_per_rough_block=16.0)).waiting


def test_one_conversation_in_a_tight_loop_does_not_end_the_holding():
    rig = full()
    for _ in range(200):
        call = rig.ask(prompt(4224, shared=4224, topic=999), cached=[4224])
        rig.tell(Finished(call.attempt, "ok", rig.now))
    work(rig, 2)
    assert stranger(rig).waiting


def test_a_client_that_leaves_is_dropped_and_shutdown_sends_the_rest():
    rig = full()
    gone, staying = stranger(rig, body_bytes=9), stranger(rig)
    rig.finish(gone, "cancelled")
    rig.tell(StopAdmitting())
    assert (staying.worker, rig.selector.admission.cold_queues.body_bytes) == (1, 0)
    assert rig.selector.admission.cache_holds["client_left"] == 1


@pytest.mark.parametrize("sign", ["is_last", "starts_afresh"])
def test_a_context_that_is_said_to_be_finished_makes_room(sign):
    rig = full(capacity=int(1.03 * SIZE * AGENTS))
    for number in range(AGENTS):
        rig.finish(turn(rig, number, agent=Agent(client="codex", session=str(number))))
    cold = stranger(rig)
    assert cold.waiting
    rig.ask(64, agent=Agent(client="codex", session="0", **{sign: True}))
    rig.wait(0.5)
    assert cold.worker == 1


def test_the_status_says_who_is_held_and_how_many_workers_would_help():
    rig = full()
    calls = [stranger(rig, agent=Agent(client="codex", session="s")) for _ in range(15)]
    status = rig.selector.status(True, rig.now)
    pressure, first = status.pressure["m"], status.longest_waiting[0]
    assert (status.queued, pressure.held_requests, pressure.workers_needed) == (15, 15, 2)
    assert pressure.working_set_tokens == pytest.approx(25 * SIZE, rel=0.1)
    assert (first.request_id, first.session) == (f"r{calls[0].attempt}", "s")
    [last] = rig.selector.status(True, rig.now, f"r{calls[-1].attempt}").longest_waiting
    assert last.request_id == f"r{calls[-1].attempt}"
    assert first.reason == "cache_pressure" and first.eviction_harm > 0.8


def test_a_replica_spares_the_contexts_that_another_routed():
    a, b = Replica(1, workers=0), Replica(2, workers=0)
    for replica in (a, b):
        replica.add(WorkerFacts(kv_capacity_tokens=(SIZE + 64) * AGENTS))
    exchange(a, b)
    for agent in list(range(AGENTS)) * 6:
        call = turn(a, agent)
        exchange(a, b)
        a.finish(call)
        b.wait(0.02)
        exchange(a, b, secs=0.1)
    assert stranger(b).waiting
