import math

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.blockkeys import pack_tokens
from router.sim.kv_events import BlocksRemoved, BlocksStored
from router.sim.rank import SimRank
from router.sim.scheduler import Job, Scheduler
from router.sim.settings import EngineSettings
from router.sim.tokenizer import OUTPUT_TOKEN


def job(first, length, max_tokens=1, **fields):
    return Job(pack_tokens(range(first, first + length)), max_tokens, **fields)


def small(blocks):
    return Scheduler(EngineSettings(block_size=4, kv_capacity_tokens=4 * blocks))


def drain(scheduler):
    """Run until idle, and return when each job's tokens were reported."""
    times = {}
    while (now := scheduler.wake_at) < math.inf:
        scheduler.advance(now)
        for each in scheduler.progressed:
            times.setdefault(each, {})[each.generated] = now
        scheduler.progressed.clear()
    return times


def run(scheduler, *jobs):
    for each in jobs:
        scheduler.submit(each, 0)
    return drain(scheduler)


@pytest.mark.parametrize("speed", [1, 1 / 3])
def test_times_follow_the_cost_model(speed):
    long = job(0, 10_000, 100)
    times = run(Scheduler(EngineSettings(speed=speed)), long)[long]
    prefill = 2 * 8e-3 + 10_000 * 32e-6 + 1.05e-9 * 10_000**2 / 2
    decode = sum(8e-3 + 50e-9 * (10_000 + generated) for generated in range(1, 100))
    assert times == pytest.approx({1: prefill / speed, 100: (prefill + decode) / speed})


def test_a_stream_gets_its_first_token_at_once_and_then_chunks():
    stream = job(0, 10, 20, streamed=True)
    assert list(run(Scheduler(EngineSettings(tokens_per_chunk=8)), stream)[stream]) == [
        1,
        8,
        16,
        20,
    ]


def test_a_repeat_hits_whole_blocks_short_of_the_last_token():
    scheduler = small(100)
    repeats = [job(0, 8), job(0, 8), job(0, 11), job(0, 9, salt="s"), job(0, 9, adapter="a")]
    run(scheduler, *repeats)
    assert [each.cached_tokens for each in repeats] == [0, 4, 8, 0, 0]


def test_output_is_cached_for_the_next_turn():
    scheduler, first = small(100), job(0, 6, 7)
    run(scheduler, first)
    second = Job(first.tokens + OUTPUT_TOKEN * 7, 1)
    run(scheduler, second)
    assert second.cached_tokens == 12


def test_the_oldest_prompt_loses_its_tail_first():
    scheduler, old, recent = small(8), job(0, 13), job(100, 13)
    for each in (old, recent, job(200, 13)):
        run(scheduler, each)
    assert scheduler.cache.match(old.keys) == old.keys[:1]
    assert scheduler.cache.match(recent.keys) == recent.keys


def test_a_request_waits_until_its_kv_fits():
    first, second = job(0, 16, 8), job(100, 16, 8)
    times = run(small(8), first, second)
    assert times[second][1] > times[first][8]
    with pytest.raises(ValueError, match="maximum context length is 32"):
        small(8).submit(job(0, 30, 3), 0)


REQUESTS = st.lists(
    st.tuples(
        st.integers(0, 3),  # which prompt
        st.integers(1, 40),
        st.integers(1, 30),
        st.floats(0, 0.1),  # the pause before it
        st.booleans(),  # whether an earlier request is aborted
    ),
    max_size=20,
)


def play(requests, streamed):
    scheduler, jobs, now = small(24), [], 0.0
    for prompt, length, max_tokens, pause, aborts in requests:
        now += pause
        jobs.append(job(prompt * 1000, length, max_tokens, streamed=streamed))
        scheduler.submit(jobs[-1], now)
        if aborts:
            scheduler.abort(jobs[len(jobs) // 2], now)
        assert scheduler.cache.in_use <= 24 and len(scheduler.cache) <= 24
    scheduler.progressed.clear()
    times = drain(scheduler)
    return scheduler, [(each.generated, each.cached_tokens) for each in jobs], times


@settings(derandomize=True, deadline=None, max_examples=60)
@given(REQUESTS)
def test_skipping_ahead_equals_stepping_and_events_mirror_the_cache(requests):
    scheduler, outcomes, times = play(requests, streamed=False)
    _, stepped_outcomes, stepped_times = play(requests, streamed=True)
    assert outcomes == stepped_outcomes
    ends = [sorted(max(each.values()) for each in t.values()) for t in (times, stepped_times)]
    assert ends[0] == pytest.approx(ends[1])

    mirror = set()
    for event in (event for batch in scheduler.batches for event in batch):
        if isinstance(event, BlocksStored):
            assert event.parent is None or event.parent in mirror
            assert mirror.isdisjoint(event.keys)
            mirror.update(event.keys)
        elif isinstance(event, BlocksRemoved):
            assert mirror.issuperset(event.keys)
            mirror.difference_update(event.keys)
    assert mirror == set(scheduler.cache)
    assert (scheduler.cache.in_use, scheduler.running, len(scheduler.waiting)) == (0, 0, 0)


def test_a_late_caller_causes_no_drift():
    scheduler, stream = Scheduler(EngineSettings()), job(0, 100, 50, streamed=True)
    twin = job(0, 100, 50)
    end = run(Scheduler(EngineSettings()), twin)[twin][50]
    scheduler.submit(stream, 0)
    while not stream.finished:
        scheduler.advance(now := scheduler.wake_at + 0.005)
    assert now == pytest.approx(end + 0.005)


async def test_the_driver_runs_on_the_mock_clock_and_aborts_on_leaving(nursery, autojump_clock):
    batches = []
    rank = SimRank(EngineSettings(), batches.append)
    nursery.start_soon(rank.run)
    with rank.generating(endless := job(0, 1000, 100_000)):
        assert await rank.progress(endless, 0) == 1
        assert trio.current_time() == pytest.approx(8e-3 + 32e-3 + 1.05e-3 / 2)
        assert len(batches[0][0].keys) == 15
        assert not rank.reset_cache()
    await trio.sleep(0.01)
    assert (rank.scheduler.running, endless.generated) == (0, 2)
    assert rank.reset_cache() and len(rank.scheduler.cache) == 0
