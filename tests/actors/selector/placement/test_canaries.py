from collections import Counter

import pytest
from msgspec.structs import replace

from messages.config import ModelSettings
from messages.routing import Constraints, Leg
from tests.actors.selector.rig import Rig, prompt

V2 = "version=v2"
CANARY = 3


def split(share, **config):
    rig = Rig(2, models={"m": ModelSettings(shares={V2: share})}, **config)
    rig.add(labels={"version": "v2"})
    return rig


def reshare(rig, shares):
    rig.config = replace(rig.config, models={"m": ModelSettings(shares=shares)})
    rig.tell()


def served(rig, outcome="ok", **fields):
    call = rig.ask(**fields)
    rig.finish(call, outcome)
    return call.worker


def on_canary(rig, conversations=400):
    return {n for n in range(1, conversations) if served(rig, conversation=n) == CANARY}


def sides(rig):
    return {side.name: side for side in rig.selector.status(True, rig.now).sides}


def test_a_share_of_conversations_goes_to_the_label_and_stays_there():
    rig = split(0.1)
    first = on_canary(rig)
    assert 25 <= len(first) <= 55
    assert on_canary(rig) == on_canary(split(0.1)) == first
    reshare(rig, {V2: 0.5})
    assert first < (more := on_canary(rig))
    assert 170 <= len(more) <= 230


@pytest.mark.parametrize("field", ["session", "routing_key"])
def test_a_named_conversation_keeps_its_side_whatever_it_says(field):
    rig = split(0.5, session_affinity="off")
    seen = [
        {served(rig, conversation=turn, **{field: f"s{n}"}) == CANARY for turn in range(1, 6)}
        for n in range(20)
    ]
    assert {frozenset(each) for each in seen} == {frozenset({True}), frozenset({False})}


def test_prompts_that_share_their_start_are_drawn_apart():
    rig = split(0.5)
    prompts = [replace(prompt(1280, shared=640), head=7) for _ in range(100)]
    assert 35 <= sum(served(rig, size=each) == CANARY for each in prompts) <= 65


@pytest.mark.parametrize("down", [{"health": "unhealthy"}, {"breaker": "open"}])
def test_a_side_that_is_down_falls_back_and_gets_its_conversations_again(down):
    rig = split(0.3)
    own = on_canary(rig, 40)
    rig.load(CANARY, **down)
    assert {served(rig, conversation=n) for n in own} <= {1, 2}
    rig.load(CANARY)
    assert on_canary(rig, 40) == own
    rig.load(1, **down)
    rig.load(2, **down)
    assert len(on_canary(rig, 40)) == 39


def test_a_retry_leaves_a_side_whose_workers_have_failed_it():
    rig = split(1.0)
    assert served(rig, leg=Leg(tried=frozenset({CANARY}))) in (1, 2)


def test_a_share_of_zero_admits_only_those_who_ask():
    rig = split(0.0)
    assert not on_canary(rig, 40)
    assert served(rig, constraints=Constraints(required_labels=(V2,))) == CANARY
    assert served(rig, constraints=Constraints(pinned_worker=CANARY)) == CANARY
    assert served(rig, leg=Leg(tried=frozenset({1, 2}))) in (1, 2)
    assert served(rig, constraints=Constraints(preferred_labels={V2: 100})) in (1, 2)
    rig.load(1, health="unhealthy")
    rig.load(2, health="unhealthy")
    assert rig.ask().refusal == "no_available_workers"


def test_another_label_opens_no_worker_with_a_share_of_zero():
    rig = split(0.0)
    rig.add(labels={"version": "v2", "gpu": "new"})
    reshare(rig, {V2: 0.0, "gpu=new": 0.5})
    assert rig.ask(constraints=Constraints(required_labels=("gpu=new",))).refusal


def test_a_full_side_is_waited_for_and_holds_up_no_other():
    rig = split(0.5, worker_max_concurrent_requests=1, queue_policy="first_come")
    own = on_canary(rig, 20)
    canaries, others = sorted(own), sorted(set(range(1, 20)) - own)
    running = [rig.ask(conversation=n) for n in (canaries[0], *others[:2])]
    behind = [rig.ask(conversation=n) for n in (canaries[1], others[2])]
    assert all(call.waiting for call in behind)
    rig.finish(running[1])
    assert (behind[0].waiting, behind[1].worker) == (True, running[1].worker)
    rig.finish(running[0])
    assert behind[0].worker == CANARY


def test_each_side_counts_its_own_attempts_and_times():
    rig = split(1.0)
    call = rig.ask()
    rig.wait(0.3)
    rig.first_token(call)
    rig.first_token(call)
    rig.wait(2)
    rig.finish(call)
    served(rig, "failed")
    served(rig, "declined", leg=Leg(tried=frozenset({CANARY})))
    canary, rest = sides(rig)[V2], sides(rig)["rest"]
    assert +Counter(canary.tally.attempts) == {"ok": 1, "failed": 1}
    assert +Counter(rest.tally.attempts) == {"declined": 1}
    assert canary.tally.first_token.total_secs == pytest.approx(0.3)
    assert canary.tally.duration.total_secs == pytest.approx(2.3)
    assert [(s.share, s.available_workers) for s in (canary, rest)] == [(1, 1), (0, 2)]
    reshare(rig, {V2: 0.25})
    assert sides(rig)[V2].tally == canary.tally
    reshare(rig, {})
    assert not sides(rig)
