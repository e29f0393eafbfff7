import pytest

from messages.config import QueueClass
from messages.fleet import WorkerFacts
from messages.routing import Constraints, Finished, Leg, Refusal, StopAdmitting
from tests.actors.selector.rig import QUEUES, Rig


def served_order(rig, running, waiting):
    """Finish one request at a time, and list who goes next."""
    order, waiting = [], dict(waiting)
    while waiting:
        rig.finish(running)
        rig.wait(0.05)
        (name,) = [name for name, call in waiting.items() if call.worker]
        running = waiting.pop(name)
        order.append(name)
    return order


def test_two_run_two_wait_and_two_are_refused():
    rig = Rig(2, max_concurrent_requests=2, queue_size=2, queue_timeout_secs=5)
    calls = [rig.ask() for _ in range(6)]
    assert [call.waiting for call in calls] == [False, False, True, True, False, False]
    assert [call.refusal for call in calls[4:]] == ["queue_full"] * 2
    rig.first_token(calls[0])
    rig.wait(1)
    assert calls[2].waiting
    rig.finish(calls[0])
    rig.wait(5)
    assert (bool(calls[2].worker), calls[3].refusal) == (True, "queue_timeout")


@pytest.mark.parametrize(
    ("order", "expected"),
    [("shortest_first", ["short", "long"]), ("first_come", ["long", "short"])],
)
def test_order(order, expected):
    rig = Rig(1, max_concurrent_requests=1, queue_policy=order)
    running = rig.ask()
    assert served_order(rig, running, {"long": rig.ask(20000), "short": rig.ask(64)}) == expected


def test_waiting_makes_up_for_size():
    rig = Rig(1, max_concurrent_requests=1)
    running, long = rig.ask(), rig.ask(20000)
    rig.wait(20)
    assert served_order(rig, running, {"long": long, "short": rig.ask(64)}) == ["long", "short"]


def test_strict_priority_then_deadlines_then_jumps():
    rig = Rig(1, max_concurrent_requests=1, allow_priority_headers=True)
    running = rig.ask()
    waiting = {
        "plain": rig.ask(),
        "jump": rig.ask(priority_jump=5),
        "deadline": rig.ask(max_wait_secs=10),
        "strict": rig.ask(strict_priority=1),
    }
    assert served_order(rig, running, waiting) == ["strict", "deadline", "jump", "plain"]


def test_endless_high_priority_does_not_starve_the_rest():
    rig = Rig(1, max_concurrent_requests=1, queue_timeout_secs=10)
    running, low = rig.ask(), rig.ask()
    while low.waiting:
        high = rig.ask(strict_priority=9)
        rig.wait(1)
        rig.finish(running)
        running = high
    assert low.worker == 1


def test_a_clients_deadline_earns_no_place_unless_allowed():
    rig = Rig(1, max_concurrent_requests=1)
    running = rig.ask()
    waiting = {"plain": rig.ask(), "deadline": rig.ask(max_wait_secs=10)}
    assert served_order(rig, running, waiting) == ["plain", "deadline"]


def test_priority_still_counts_when_many_are_starving():
    rig = Rig(1, max_concurrent_requests=1)
    running, waiting = rig.ask(), {("old", n): rig.ask() for n in range(10)}
    rig.wait(40)
    waiting |= {("high", n): rig.ask(strict_priority=1) for n in range(6)}
    order = [name for name, _ in served_order(rig, running, waiting)]
    assert order[:8] == ["high", "high", "high", "old"] * 2


@pytest.mark.parametrize("limit", ["max_concurrent_requests", "worker_max_concurrent_requests"])
def test_a_long_queue_of_sessions_is_not_planned_one_by_one(limit):
    rig = Rig(1, **{limit: 1})
    running, *_ = (rig.ask(session=str(n)) for n in range(200))
    proposal, planned = rig.selector.placement.propose, []
    rig.selector.placement.propose = lambda *asked: planned.append(asked) or proposal(*asked)
    rig.finish(running)
    assert len(rig.selector.admission.queue) == 198 and len(planned) <= 3


def test_an_adapter_that_only_another_role_holds_rules_this_one_out():
    rig = Rig(0)
    rig.add(WorkerFacts(adapters={"lora": "m"}))
    rig.add(role="decode")
    assert rig.ask(adapter="lora", leg=Leg(role="decode")).refusal == "no_available_workers"
    assert rig.ask(adapter="unlisted", leg=Leg(role="decode")).worker == 2


def test_classes_share_by_their_quanta():
    classes = {"gold": QueueClass(quantum=1920), "tin": QueueClass(quantum=640)}
    rig = Rig(1, max_concurrent_requests=1, queue_classes=classes)
    running = rig.ask()
    waiting = {(name, n): rig.ask(640, queue_class=name) for name in classes for n in range(16)}
    first = [name for name, _ in served_order(rig, running, waiting)[:16]]
    assert first.count("gold") == 12


def test_a_class_has_its_own_bound_and_an_unknown_one_is_refused():
    rig = Rig(1, max_concurrent_requests=1, queue_classes={"tin": QueueClass(queue_size=1)})
    refusals = [rig.ask(queue_class=name).refusal for name in ("tin", "tin", "tin", None, "x")]
    assert refusals == [None, None, "queue_full", None, "request_rejected"]


def test_a_blocked_pin_blocks_nobody_else():
    rig = Rig(2, worker_max_concurrent_requests=1)
    pinned = [rig.ask(constraints=Constraints(pinned_worker=1)) for _ in range(2)]
    free = rig.ask()
    rig.wait(0.01)
    assert (pinned[1].waiting, free.worker) == (True, 2)


def test_a_caller_that_leaves_is_dropped_and_shutdown_refuses_the_rest():
    rig = Rig(1, max_concurrent_requests=1)
    _, gone, staying = rig.ask(), rig.ask(), rig.ask()
    rig.tell(Finished(gone.attempt, "cancelled", rig.now))
    assert len(rig.selector.admission.queue) == 1
    rig.tell(StopAdmitting())
    assert staying.refusal == "shutting_down"


def test_adapter_holders_are_checked_again_on_leaving_the_queue():
    rig = Rig(1, max_concurrent_requests=1)
    rig.add(WorkerFacts(adapters={"lora": "m"}))
    running, waiting = rig.ask(adapter="lora"), rig.ask(adapter="lora")
    rig.roster.discovered(1, WorkerFacts(models=("m",), adapters={"lora": "m"}))
    rig.roster.discovered(2, WorkerFacts(models=("m",)))
    rig.publish()
    rig.finish(running)
    assert (running.worker, waiting.worker) == (2, 1)


def test_a_request_binds_late_to_whichever_worker_frees_first():
    rig = Rig(2, speed=QUEUES)
    _, longer, held = rig.ask(20000), rig.ask(30000), rig.ask(2000)
    rig.wait(0.2)
    assert held.waiting
    rig.first_token(longer)
    rig.wait(0.02)
    assert held.worker == longer.worker


@pytest.mark.parametrize(
    ("rig", "ahead", "asked"),
    [
        ({}, {}, {}),  # never seen to queue
        ({"speed": QUEUES}, {"streamed": False}, {}),
        ({"speed": QUEUES}, {"size": 64}, {}),
        ({"speed": QUEUES}, {}, {"generates": False}),
        ({"speed": QUEUES}, {}, {"leg": Leg(books=False)}),
        ({"speed": QUEUES, "queue_size": 0}, {}, {}),
        ({"speed": QUEUES, "policy": "round_robin"}, {}, {}),
    ],
)
def test_no_request_is_held_without_cause(rig, ahead, asked):
    rig = Rig(1, **rig)
    rig.ask(**{"size": 30000, **ahead})
    assert rig.ask(**asked).worker == 1


def test_a_request_held_only_for_speed_is_sent_at_its_deadline():
    rig = Rig(1, speed=QUEUES)
    _, _, held = rig.ask(100_000), rig.ask(100_000), rig.ask(max_wait_secs=1)
    rig.wait(1.1)
    assert held.worker == 1


def test_a_survey_is_not_classified():
    rig = Rig(1)
    rig.selector.admission.intake._classifier = lambda request: Refusal("request_rejected", "No.")
    assert rig.ask().refusal == "request_rejected"
    assert rig.ask(leg=Leg(books=False, surveys=True)).worker == 1
