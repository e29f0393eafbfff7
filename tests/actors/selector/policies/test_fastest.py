"""What the default policy learns as it runs: speeds, and which prefixes are hot."""

from collections import Counter
from random import Random

import pytest

from messages.routing import Constraints, Finished, Usage
from tests.actors.selector.rig import Rig, prompt


def cold_streams(speeds, sizes, count):
    """Sends one at a time, over a network that jitters, and counts them by worker."""
    rig, random, chosen = Rig(len(speeds)), Random(0), []
    for _ in range(count):
        call = rig.ask(random.choice(sizes))
        booked, index = rig.selector.bookings.by_attempt[call.attempt].booked, call.worker - 1
        rig.wait(random.uniform(0.003, 0.015) + booked.work / speeds[index])
        rig.first_token(call)
        rig.wait(0.1)
        rig.finish(call)
        rig.learn()
        chosen.append(index)
    return [chosen.count(index) for index in range(len(speeds))]


@pytest.mark.parametrize("speed", [0.1, 1, 10, 200])
@pytest.mark.parametrize("sizes", [[2048], [8192], [256, 1024, 4096, 16384]], ids=str)
def test_equal_workers_share_the_misses_however_wrong_the_prior(speed, sizes):
    assert min(cold_streams([speed] * 3, sizes, 24)) >= 4


def test_a_slow_worker_gets_few_misses_but_is_measured_again():
    *fast, slow = cold_streams([1, 1, 1 / 3], [8192], 120)
    assert min(fast) >= 45
    assert 3 <= slow <= 15


def answer_whole(rig, worker, secs, outcome="ok"):
    call = rig.ask(64, streamed=False, constraints=Constraints(pinned_worker=worker))
    rig.wait(secs)
    rig.tell(Finished(call.attempt, outcome, rig.now, Usage(64, 0, 100)))
    rig.learn()


def relative_slowness(rig):
    rig.wait(1)
    rig.finish(rig.ask())
    first, second = rig.column("slowness")
    return second / first


@pytest.mark.parametrize(("outcome", "ratio"), [("ok", 3), ("cancelled", 1), ("failed", 1)])
def test_only_complete_answers_show_a_speed_when_nothing_is_streamed(outcome, ratio):
    rig = Rig(2)
    for _ in range(40):
        answer_whole(rig, 1, 1, outcome)
        answer_whole(rig, 2, 3, outcome)
    assert relative_slowness(rig) == pytest.approx(ratio, rel=0.2)


def test_the_first_measurement_replaces_the_prior_at_once():
    rig = Rig(2)
    answer_whole(rig, 1, 0.01)
    rig.ask()
    assert max(rig.column("slowness")) < 0.1


def test_one_stalled_answer_is_no_trend():
    rig = Rig(2)
    for secs in [1] * 30 + [500]:
        answer_whole(rig, 1, 1)
        answer_whole(rig, 2, secs)
    assert relative_slowness(rig) < 1.25


def test_a_prefix_that_a_few_requests_always_share_is_copied_to_idle_workers():
    rig, calls = Rig(3), []
    for _ in range(60):
        calls.append(rig.ask(prompt(8200, shared=8000)))
        rig.wait(0.3)
        rig.first_token(calls[-1])
        if len(calls) > 5:
            rig.finish(calls[-6])
    served = Counter(call.worker for call in calls[-30:])
    assert min(served[worker] for worker in (1, 2, 3)) >= 5
    for call in calls[-5:]:
        rig.finish(call)
    [scorer] = rig.selector.placement._chooser("m", "regular").policy.scorers
    assert not scorer._prefixes
    assert not scorer._used


def test_one_conversation_never_pays_for_a_copy_of_itself():
    rig = Rig(2)
    for _ in range(20):
        rig.first_token(rig.ask(8000, constraints=Constraints(pinned_worker=1)))
    for _ in range(50):
        turn = rig.ask(prompt(8200, shared=8000), cached=[8000, 0])
        assert turn.worker == 1
        rig.finish(turn)


def test_a_burst_of_samples_stays_together_amid_other_traffic():
    rig = Rig(3)
    for _ in range(6):
        rig.first_token(rig.ask())
    assert len({rig.ask(prompt(8064, shared=8000)).worker for _ in range(16)}) == 1
