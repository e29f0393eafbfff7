"""One client's requests take nothing from another's."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.selector.placement import placement
from actors.selector.placement.choice import Proposal
from messages.fleet import WorkerFacts
from messages.routing import (
    Constraints,
    Finished,
    Leg,
    Prompt,
    ResponseStored,
    StopAdmitting,
    Usage,
)
from tests.actors.selector.rig import QUEUES, Rig, prompt


def test_a_half_open_breaker_admits_a_few_trials_and_more_as_they_pass():
    rig = Rig(2, policy="round_robin")
    rig.load(1, breaker="half_open")
    trials = [call for call in [rig.ask() for _ in range(100)] if call.worker == 1]
    assert len(trials) == rig.config.cb_success_threshold
    rig.finish(trials[0], "declined")
    assert {rig.ask().worker for _ in range(10)} == {2}
    rig.finish(trials[1])
    assert [rig.ask().worker for _ in range(10)].count(1) == 1


@pytest.mark.parametrize(("responsive", "served_by"), [(True, 1), (False, None)])
def test_a_worker_ejected_for_error_responses_is_the_last_resort(responsive, served_by):
    rig = Rig(2)
    rig.load(1, breaker="open", responsive=responsive)
    assert {rig.ask().worker for _ in range(10)} == {2}
    rig.load(2, health="unhealthy")
    assert rig.ask().worker == served_by
    status = rig.selector.status(False, rig.now)
    assert (status.serving, status.available_workers) == (responsive, int(responsive))


def test_a_key_cannot_ride_anothers_session():
    rig = Rig(2, policy="round_robin")
    first = rig.ask(session="s", tenant="a").worker
    assert rig.ask(session="s", tenant="b").worker != first
    assert {rig.ask(session="s", tenant="a").worker for _ in range(4)} == {first}


@pytest.mark.parametrize("model", ["", "m"])
def test_a_key_cannot_reach_or_take_over_anothers_response(model):
    rig = Rig(2)
    rig.tell(ResponseStored("resp_1", "a", 2, 0), ResponseStored("resp_1", "b", 1, 0))
    assert rig.ask(model=model, follows_response="resp_1", tenant="b").refusal == "model_not_found"
    assert rig.ask(model=model, follows_response="resp_1", tenant="a").worker == 2
    assert rig.ask(follows_response="forgotten", tenant="b").worker


def test_a_key_evicts_only_its_own_bindings():
    rig = Rig(2, policy="round_robin", max_sessions=8)
    rig.tell(ResponseStored("mine", "a", 2, 0))
    home = rig.ask(session="s", tenant="a").worker
    for number in range(50):
        rig.tell(ResponseStored(f"r{number}", "b", 1, 0))
        rig.ask(session=str(number), tenant="b")
    assert len(rig.selector.placement.sessions) == len(rig.selector.placement.responses) == 8
    assert rig.ask(model="", follows_response="mine", tenant="a").worker == 2
    assert {rig.ask(session="s", tenant="a").worker for _ in range(4)} == {home}


@pytest.mark.parametrize("held", [40, 500])
def test_a_request_passes_one_sessions_held_requests_to_an_idle_worker(held):
    rig = Rig(2, speed=QUEUES, queue_policy="first_come")
    busy, *_ = (rig.ask(60_000, session="s") for _ in range(held))
    other = rig.ask(60_000)
    rig.wait(0.1)
    assert other.worker not in (None, busy.worker)


def test_blocked_hard_sessions_delay_nobody():
    rig = Rig(2, session_affinity="hard", worker_max_concurrent_requests=1)
    for number in range(600):
        rig.finish(rig.ask(session=str(number), constraints=Constraints(pinned_worker=1)))
    for number in range(600):
        rig.ask(session=str(number))
    other = rig.ask(5000)
    rig.wait(0.02)
    assert other.worker == 2


BURSTS = st.tuples(
    st.sampled_from([1, 3, 40, 90]),
    st.sampled_from([640, 20_000, 90_000]),
    st.sampled_from([None, "a", "b"]),
    st.sampled_from([None, None, 1, 2]),
)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    bursts=st.lists(BURSTS, min_size=2, max_size=5),
    affinity=st.sampled_from(["soft", "hard"]),
    limit=st.sampled_from([None, 2]),
    order=st.sampled_from(["first_come", "shortest_first"]),
)
def test_a_request_that_could_go_does_go(bursts, affinity, limit, order):
    config = {"session_affinity": affinity, "worker_max_concurrent_requests": limit}
    rig = Rig(3, speed=QUEUES, queue_policy=order, **config)
    for size, tokens, session, pin in bursts:
        for _ in range(size):
            rig.ask(tokens, session=session, constraints=pin and Constraints(pinned_worker=pin))
    rig.wait(0.5)
    selector = rig.selector
    for entry in selector.admission.queue.by_attempt.values():
        proposal = selector.placement.propose(entry, rig.now)
        idle = isinstance(proposal, Proposal) and not proposal.target.prefilling
        assert not idle, f"request {entry.route.attempt} waits beside an idle worker"


def test_shutdown_sends_on_what_waits_only_for_a_better_moment():
    rig = Rig(1, speed=QUEUES)
    calls = [rig.ask(30_000) for _ in range(10)]
    assert sum(call.waiting for call in calls) == 9
    rig.tell(StopAdmitting())
    assert [call.worker for call in calls] == [1] * 10


def test_a_policy_that_cannot_be_built_costs_only_its_requests(monkeypatch):
    rig = Rig(1)
    with monkeypatch.context() as broken:
        broken.setattr(placement, "build_policy", lambda *_: 1 / 0)
        assert {rig.ask().refusal for _ in range(20)} == {"router_unavailable"}
    assert rig.ask().worker == 1
    assert rig.selector.placement.plugin_failures == {"fastest": 20}


@pytest.mark.parametrize("limit", ["max_concurrent_requests", "worker_max_concurrent_requests"])
def test_a_request_that_waits_for_capacity_has_its_overlaps_refreshed(limit):
    rig = Rig(1, **{limit: 1})
    _, waiting = rig.ask(), rig.ask()
    rig.wait(1.5)
    asked = [q for q in rig.fleet.models["m"].indexer.queries.pending() if hasattr(q, "refreshes")]
    assert [question.attempt for question in asked] == [waiting.attempt]


def test_round_robin_turns_only_with_a_booking():
    rig = Rig(2, policy="round_robin")
    served = []
    for _ in range(4):
        rig.ask(leg=Leg(books=False))
        served.append(rig.ask().worker)
    assert served == [1, 2, 1, 2]


def test_a_prompt_goes_where_it_fits_or_else_to_the_longest_window():
    rig = Rig(0, policy="round_robin")
    for window in (2048, 32768):
        rig.add(WorkerFacts(context_tokens=window))

    def used(tokens, **fields):
        return {rig.ask(tokens, **fields).worker for _ in range(4)}

    assert used(1000) == {1, 2}
    assert used(6000) == used(50_000) == used(1000, expected_output_tokens=4000) == {2}


def test_an_answer_to_an_unknowingly_cached_prompt_leaves_the_speed_near_what_it_was():
    rig = Rig(1)

    def serve(given, seconds):
        call = rig.ask(given, streamed=False)
        rig.wait(seconds)
        rig.tell(Finished(call.attempt, "ok", rig.now, Usage(output_tokens=10)))
        rig.learn()
        return rig.column("answer_slowness")[0]

    usual = [serve(prompt(4000), 0.22) for _ in range(10)][-1]
    assert serve(prompt(49_000), 0.1) == pytest.approx(usual, rel=0.35)
    before = rig.column("answer_slowness")[0]
    assert serve(Prompt(tokens=10**6, stated_tokens=10**6, characters=20), 0.1) == before
