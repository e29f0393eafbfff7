"""A moved request is admitted like any other, but before the new ones of its key."""

import pytest
from msgspec.structs import replace

from actors.selector.admission import intake
from messages.routing import Constraints
from tests.actors.selector.crowded import (
    SIZE,
    cold_prompt,
    crowded,
    keys,
    stranger,
    with_four_slots,
    work,
)
from tests.actors.selector.rig import Rig

BROKEN = {"moved": "worker_failed"}


def order_of(rig, calls, step):
    """The calls' names, as they are booked. Each then ends at once."""
    order = []
    for _ in range(200):
        for name, call in calls.items():
            if call.worker and name not in order:
                order.append(name)
                rig.first_token(call)
                rig.finish(call)
        if not any(call.waiting for call in calls.values()):
            return order + [name for name, x in calls.items() if x.worker and name not in order]
        step()
    raise AssertionError(f"only {order} went")


@pytest.mark.parametrize("secs_before", [0.1, 2, 8])
def test_a_cold_one_is_held_yet_goes_before_those_that_were_held_already(secs_before):
    rig = crowded()
    calls = {"new": stranger(rig, 2 * SIZE)}
    work(rig, pause=secs_before)
    calls["moved"] = stranger(rig, 2 * SIZE, **BROKEN)
    rig.wait(0.5)
    assert all(call.waiting and call.heard[-1].is_held for call in calls.values())
    assert order_of(rig, calls, lambda: work(rig)) == ["moved", "new"]


def test_many_do_not_evict_the_cache_at_once():
    rig = crowded()
    calls = [stranger(rig, moved="drain") for _ in range(20)]
    work(rig, 3)
    assert 0 < sum(bool(call.worker) for call in calls) < 10


@pytest.mark.parametrize("moved", [None, "drain"])
def test_an_earlier_wait_of_its_prompt_does_not_force_it_in(moved):
    rig, prompt = crowded(cache_wait_secs=5), cold_prompt()
    rig.finish(rig.ask(prompt), "cancelled")
    work(rig)
    assert rig.ask(prompt, moved=moved).waiting == bool(moved)


def test_it_evicts_no_more_of_another_keys_contexts_than_a_new_one():
    for fields in ({}, BROKEN):
        rig = crowded("owner", client_keys=keys(owner={"priority": 1}, guest={}))
        call = stranger(rig, tenant="guest", **fields)
        rig.wait(1)
        assert call.waiting and rig.selector.admission.waiting()[0].harm > 1


def queued(**config):
    rig = Rig(1, max_concurrent_requests=1, **config)
    return rig, rig.ask(tenant=(config.get("client_keys") and "a") or "")


def test_it_passes_its_own_priority_but_no_higher_one():
    rig, running = queued()
    calls = {"new": rig.ask(), "moved": rig.ask(**BROKEN), "high": rig.ask(strict_priority=1)}
    rig.finish(running)
    assert order_of(rig, calls, lambda: None) == ["high", "moved", "new"]


def test_a_keys_moves_take_only_that_keys_turns():
    rig, running = queued(client_keys=keys(a={}, b={}))
    calls = {"a new": rig.ask(tenant="a")}
    calls |= {f"a {n}": rig.ask(tenant="a", **BROKEN) for n in range(6)}
    calls["b"] = rig.ask(tenant="b")
    rig.finish(running)
    order = order_of(rig, calls, lambda: None)
    assert order.index("b") <= 1 and order[-1] == "a new"


def test_it_waits_for_a_full_worker_but_gets_the_next_room():
    rig, calls = with_four_slots()
    moved, waiting = rig.ask(64, tenant="a", **BROKEN), [x for x in calls if x.waiting]
    for call in [x for x in calls if x.worker]:
        assert all(x.waiting for x in waiting)
        rig.finish(call)
        if moved.worker:
            return
    raise AssertionError("it never went")


def test_a_full_queue_turns_away_a_new_one_instead():
    rig, _ = queued(queue_size=2)
    older, newer, moved = rig.ask(), rig.ask(), rig.ask(**BROKEN)
    assert older.waiting and moved.waiting and newer.refusal == "queue_full"
    assert rig.ask(**BROKEN).waiting and rig.ask(**BROKEN).refusal == "queue_full"


def test_a_stream_that_still_flows_does_not_wait_for_its_own_slot():
    rig, _ = queued()
    assert rig.ask().waiting
    moved = rig.ask(moved="drain")
    rig.wait(0.05)
    assert moved.worker


def test_a_hard_session_moves_and_then_stays_there():
    rig = Rig(2, session_affinity="hard")
    left = rig.ask(session="s").worker
    elsewhere = Constraints(allowed_workers=frozenset({1, 2} - {left}))
    moved = rig.ask(session="s", constraints=elsewhere, **BROKEN)
    assert moved.worker == 3 - left == rig.ask(session="s").worker


def test_a_classifier_cannot_send_it_to_a_worker_that_is_unlike_its_first(monkeypatch):
    def classify(request):
        return replace(request, constraints=Constraints(preferred_labels={"near": 1}))

    monkeypatch.setattr(intake, "build_classifier", lambda config: classify)
    rig, only = Rig(3), Constraints(allowed_workers=frozenset({2}))
    assert {rig.ask(constraints=only, **BROKEN).worker for _ in range(6)} == {2}
