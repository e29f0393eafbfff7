from collections import Counter

import numpy as np
import pytest
from msgspec.structs import replace

from messages.fleet import WorkerFacts
from messages.load import InspectSelector, RankLoad, Speed
from messages.routing import Constraints, Leg, Overlaps, ResponseStored
from tests.actors.selector.rig import Call, Rig, prompt


def pin(worker, rank=None):
    return Constraints(pinned_worker=worker, pinned_rank=rank)


def test_a_burst_of_unrelated_requests_spreads_evenly():
    rig = Rig(4)
    assert Counter(rig.ask().worker for _ in range(40)) == {1: 10, 2: 10, 3: 10, 4: 10}


def test_idle_workers_take_turns_at_misses():
    rig = Rig(3)
    rig.load(1, speed=Speed(0.2, 20.0))
    chosen = []
    for _ in range(6):
        rig.wait(1)
        chosen.append(call := rig.ask())
        rig.finish(call)
    assert {call.worker for call in chosen} == {1, 2, 3}


def test_a_light_holder_beats_an_overloaded_holder_and_an_idle_stranger():
    rig = Rig(3)
    for _ in range(100):
        rig.first_token(rig.ask(4000, constraints=pin(1)))
    rig.first_token(rig.ask(constraints=pin(2)))
    assert rig.ask(8200, cached=[8000, 8000, 0]).worker == 2


def test_a_cold_prompt_avoids_two_huge_prompts_rather_than_five_tiny_ones():
    rig = Rig(2)
    for size, worker in [(100_000, 1)] * 2 + [(64, 2)] * 5:
        rig.first_token(rig.ask(size, constraints=pin(worker)))
    assert rig.ask(2000).worker == 2


def test_siblings_stay_together_before_any_index_knows_their_prefix():
    rig = Rig(4)
    calls = [rig.ask(prompt(8200, shared=8000)) for _ in range(3)]
    rig.first_token(calls[0])
    rig.wait(1)
    calls.append(rig.ask(prompt(8200, shared=8000)))
    assert len({call.worker for call in calls}) == 1


def test_credit_for_a_prefix_in_flight_expires_and_dies_with_a_failure():
    rig = Rig(0)
    rig.add(kv_events="ws://feed")
    rig.finish(rig.ask(prompt(3400, shared=3200)), "failed")
    second = rig.ask(prompt(3400, shared=3200))
    rig.finish(second)
    third = rig.ask(prompt(3400, shared=3200), leg=Leg(books=False))
    rig.wait(10)
    fourth = rig.ask(prompt(3400, shared=3200))
    assert [call.heard[-1].credited_tokens for call in (second, third, fourth)] == [0, 3200, 0]


def test_a_hot_prefix_spreads_and_reaches_a_newcomer():
    rig = Rig(2)
    calls = [rig.ask(prompt(8500, shared=8000)) for _ in range(100)]
    rig.add()
    calls += [rig.ask(prompt(8500, shared=8000)) for _ in range(100)]
    assert min(Counter(call.worker for call in calls)[worker] for worker in (1, 2, 3)) > 30


def test_a_trusted_feed_overrules_the_approximate_index_and_a_distrusted_one_does_not():
    rig = Rig(0)
    for _ in range(2):
        rig.add(kv_events="ws://bridge", block_size=16)
    tokenized = replace(prompt(4096), chains={16: [1]})
    overlaps = Overlaps(
        rig.fleet.models["m"].targets, np.array([4000.0, 0]), None, np.array([0, 4096.0])
    )
    untrusted = rig.ask(tokenized, overlaps=overlaps, leg=Leg(books=False))
    for worker in (1, 2):
        rig.load(worker, feed_trusted=True)
    trusted = rig.ask(tokenized, overlaps=overlaps)
    assert (untrusted.worker, untrusted.heard[-1].cached_tokens) == (1, 4000)
    assert (trusted.worker, trusted.heard[-1].cached_tokens) == (2, 4080)


def test_overlaps_follow_their_workers_when_the_fleet_changes_meanwhile():
    rig = Rig(3)
    overlaps = Overlaps(rig.fleet.models["m"].targets, np.array([0, 0, 4000.0]))
    rig.roster.remove(1)
    rig.add()
    assert rig.ask(4096, overlaps=overlaps).worker == 3


@pytest.mark.parametrize(
    ("constraints", "expected"),
    [
        (pin(2), 2),
        (pin(9), "no_available_workers"),
        (pin(1, rank=1), "no_available_workers"),
        (Constraints(pinned_worker=1, allowed_workers=frozenset({2})), "pinned_worker_not_allowed"),
        (Constraints(allowed_workers=frozenset({2, 9})), 2),
        (Constraints(allowed_workers=frozenset({9})), "workers_filtered_out"),
        (Constraints(required_labels=("zone=b",)), 3),
        (Constraints(required_labels=("zone", "gpu")), "workers_filtered_out"),
        (Constraints(preferred_labels={"zone=b": 1.0}), 3),
        (Constraints(preferred_labels={"absent": 1.0}), 1),
    ],
)
@pytest.mark.parametrize("policy", ["fastest", "round_robin"])
def test_constraints(constraints, expected, policy):
    rig = Rig(2, policy=policy)
    rig.add(labels={"zone": "b"})
    call = rig.ask(constraints=constraints)
    assert (call.worker or call.refusal) == expected


def test_a_rank_is_a_target_of_its_own():
    rig = Rig(0)
    rig.add(WorkerFacts(ranks=3))
    assert rig.ask(4096, cached=[0, 4000, 0]).heard[-1].rank == 1
    assert rig.ask(constraints=pin(1, rank=2)).heard[-1].rank == 2
    assert rig.column("running") == [0, 1, 1]


def test_refusals_say_whether_the_model_is_unknown_or_its_workers_are_out():
    rig = Rig(2)
    rig.load(1, health="unhealthy")
    rig.load(2, breaker="open", responsive=False)
    assert rig.ask(model="other").refusal == "model_not_found"
    assert rig.ask(model="other", leg=Leg(tried=frozenset({7}))).refusal == "no_available_workers"
    assert "1 unhealthy, 1 breaker_open" in rig.ask().heard[-1].message
    rig.load(2, breaker="half_open")
    assert rig.ask().worker == 2


def test_a_reported_overload_sheds_only_that_worker():
    rig = Rig(2, worker_overload_token_usage=0.9, queue_size=0)
    rig.load(1, report=(RankLoad(kv_usage=0.9),), reported_at=1.0)
    assert rig.ask(4096, cached=[4000, 0]).worker == 2
    rig.load(2, report=(RankLoad(kv_usage=0.95),), reported_at=1.0)
    assert rig.ask().refusal == "workers_overloaded"


def test_the_retry_budget_limits_repeats_and_never_a_failover():
    rig = Rig(2)
    repeats = [rig.ask(leg=Leg(tried=frozenset({1, 2}))) for _ in range(4)]
    assert [call.refusal for call in repeats] == [None, None, None, "retry_budget_exhausted"]
    assert {rig.ask(leg=Leg(tried=frozenset({1}))).worker for _ in range(3)} == {2}


@pytest.mark.parametrize(("mode", "when_full"), [("soft", 2), ("hard", None)])
def test_a_session_keeps_its_worker(mode, when_full):
    rig = Rig(2, session_affinity=mode, worker_max_concurrent_requests=3)
    assert [rig.ask(session="s").worker for _ in range(4)] == [1, 1, 1, when_full]


@pytest.mark.parametrize("mode", ["soft", "hard"])
def test_a_session_moves_once_when_its_worker_fails(mode):
    rig = Rig(2, session_affinity=mode)
    rig.ask(session="s")
    rig.load(1, health="unhealthy")
    rig.ask(session="s")
    rig.load(1)
    assert [rig.ask(session="s").worker for _ in range(3)] == [2, 2, 2]


def test_a_session_expires_only_while_idle_and_the_table_is_bounded():
    rig = Rig(3, policy="round_robin", session_ttl_secs=10, max_sessions=5)
    first = rig.ask(session="s")
    rig.wait(60)
    second = rig.ask(session="s")
    rig.finish(first)
    rig.finish(second)
    rig.wait(11)
    assert (first.worker, second.worker, rig.ask(session="s").worker) == (1, 1, 3)
    for number in range(20):
        rig.ask(session=str(number))
    assert len(rig.selector.placement.sessions) == 5


def test_a_follow_up_reaches_the_worker_that_stored_the_response():
    rig = Rig(3)
    rig.tell(ResponseStored("resp_1", "", 3, 0))
    assert rig.ask(follows_response="resp_1").worker == 3
    assert rig.ask(follows_response="resp_1", model="").worker == 3
    assert rig.ask(follows_response="resp_2", model="").refusal == "model_not_found"


def test_a_lineage_grows_in_place_and_forks():
    rig = Rig(1, session_lineage=True)
    for given in (prompt(128, 128), prompt(256, 256), prompt(64, 64), prompt(192, 128)):
        rig.ask(given, session="s")
    trunk, fork = (each.prompt.rough for each in rig.selector.placement.lineages.of("s"))
    assert (len(trunk), len(fork), trunk[:2] == fork[:2], trunk[2] == fork[2]) == (
        4,
        3,
        True,
        False,
    )


def test_a_session_moves_when_a_filter_rejects_its_worker():
    rig = Rig(2, policy="least_load", policy_settings={"least_load_max_waiting_requests": 1})
    first = rig.ask(session="s")
    rig.load(first.worker, report=(RankLoad(waiting=5),), reported_at=rig.now)
    assert rig.ask(session="s").worker == 3 - first.worker


@pytest.mark.parametrize(("affinity", "stays"), [("hard", True), ("soft", False)])
def test_a_retry_moves_only_a_soft_session(affinity, stays):
    rig = Rig(2, session_affinity=affinity)
    home = rig.ask(session="s").worker
    assert rig.ask(session="s", leg=Leg(tried=frozenset({home}))).worker != home
    assert (rig.ask(session="s").worker == home) is stays


def test_a_refusal_says_who_was_ruled_out():
    rig = Rig(2)
    rig.load(1, health="unhealthy")
    rig.ask(constraints=Constraints(required_labels=("big",)))
    [decision] = rig.selector.admission.decisions
    reasons = {each.reason: each.positions.tolist() for each in decision.excluded}
    assert (len(decision.targets), reasons) == (2, {"unhealthy": [0], "label_missing": [1]})


@pytest.mark.parametrize(
    ("framework", "roles", "serving"),
    [
        ("vllm", ["prefill"], False),
        ("vllm", ["decode"], True),
        ("sglang", ["decode"], False),
        ("sglang", ["prefill", "decode"], True),
    ],
)
def test_readiness_needs_the_roles_that_answer_a_chat(framework, roles, serving):
    rig, asker = Rig(0), Call(0)
    for role in roles:
        rig.add(WorkerFacts(decodes_alone=framework != "sglang"), role=role)
    rig.tell(InspectSelector(asker))
    assert asker.heard[0].serving is serving


def test_an_explanation_keeps_the_cheapest_of_a_large_fleet():
    rig = Rig(40)
    rig.ask(6400, cached=[64 * (n * 7 % 40) for n in range(40)])
    [decision] = rig.selector.admission.decisions
    assert sorted(decision.facts["cached_tokens"] // 64) == list(range(32, 40))
