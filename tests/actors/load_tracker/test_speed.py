"""What a tracker learns of an engine's costs, and how it resumes that."""

import math
from random import Random

import pytest
import trio
from msgspec.structs import astuple, replace

from messages.load import ResumeSpeed, Speed
from tests.actors.load_tracker.rig import (
    CONFIG,
    Engine,
    book,
    condition,
    first_token,
    start,
    tracked,
)

SLOW = Speed(slowness=3.0, evidence=8.0, queues=True, answer_slowness=2.0, answer_evidence=5.0)
SLOW = replace(SLOW, attention=4.0, attention_evidence=6.0, attention_share=0.2, overhead_secs=0.05)


def prefill_at(state, slowness, times):
    for n in range(times):
        work = 0.1 + 0.1 * (n % 4)
        first_token(state, book(at=100.0 * n, work=work), 100.0 * n + 0.02 + slowness * work)


async def test_a_resumed_speed_is_published(nursery, autojump_clock):
    core = await start(nursery, Engine())
    core.fleet.value.workers[1].tracker.deliver(ResumeSpeed(SLOW))
    await trio.sleep(0.1)
    speed = (await condition(core)).speed
    assert astuple(speed) == pytest.approx(astuple(SLOW))


def test_a_speed_outlives_a_crash_and_the_next_observation():
    before, after = tracked(), tracked()
    prefill_at(before, 3, 20)
    after.resume(before.load(0), CONFIG, 0.0)
    prefill_at(after, 1, 1)
    assert after.load(0).speed.slowness == pytest.approx(3, rel=0.15)


def test_a_resumed_speed_gives_way_to_evidence():
    earlier, later = tracked(), tracked()
    prefill_at(earlier, 1, 60)
    for state in (earlier, later):
        state.resume_speed(replace(SLOW, evidence=1e300))
    prefill_at(later, 1, 60)
    for state in (earlier, later):
        assert state.load(0).speed.slowness == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("absurd", [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e300, 1e-300])
@pytest.mark.parametrize("name", [name for name in Speed.__struct_fields__ if name != "queues"])
def test_an_absurd_speed_does_no_harm(name, absurd):
    state = tracked()
    state.resume_speed(replace(SLOW, **{name: absurd}))
    speed = state.load(0).speed
    assert all(0 <= getattr(speed, field) <= 1000 for field in Speed.__struct_fields__)
    prefill_at(state, 2, 60)
    assert state.load(0).speed.slowness == pytest.approx(2, rel=0.15)


def overlap_briefly(state, random, times, in_turn):
    """As late binding sends them: each near the end of the last, which may be later than due."""
    beliefs = []
    for n in range(times):
        long, short = book(100.0 * n, work=0.5), random.uniform(0.01, 0.15)
        ended = long.at + 0.02 + 0.5 * random.uniform(0.9, 1.1)
        sent = ended - random.uniform(0.06, 0.3)
        alone = sent + 0.02 + short * random.uniform(0.8, 1.2)
        # In turn, it joins the other's last step, or takes the next.
        after = random.choice([max(ended, alone), ended + short]) if in_turn else alone
        for at, booked in sorted(
            [(ended, long), (after, book(sent, short))], key=lambda each: each[0]
        ):
            first_token(state, booked, at)
        beliefs.append(state.load(0).speed.queues)
    return beliefs


def test_prefills_that_barely_overlap_do_not_overturn_the_belief_that_they_queue():
    state = tracked()
    assert all(overlap_briefly(state, Random(0), 300, in_turn=True)[10:])


def test_a_wrong_belief_that_prefills_queue_is_given_up():
    state = tracked()
    state.resume_speed(Speed(evidence=10.0, queues=True))
    assert not any(overlap_briefly(state, Random(0), 300, in_turn=False)[100:])


@pytest.mark.parametrize(("padded_share", "slowness"), [(0.3, 1.0), (1.0, 0.01)])
def test_prompts_that_only_seem_long_teach_nothing_unless_all_are_so(padded_share, slowness):
    state, random = tracked(), Random(0)
    prefill_at(state, 1, 20)
    for n in range(20, 220):
        booked = replace(book(at=100.0 * n, work=2.0), counted=False)
        first_token(state, booked, 100.0 * n + (0.04 if random.random() < padded_share else 2.02))
    assert state.load(0).speed.slowness == pytest.approx(slowness, abs=0.15)
