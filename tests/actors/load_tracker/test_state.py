from collections import Counter
from functools import partial

import pytest
import trio
from msgspec.structs import replace
from structlog.testing import capture_logs

from actors.load_tracker.actor import _log_condition
from actors.probe import ProbeFailed
from actors.runtime.replies import ask
from actors.runtime.snapshots import Published
from messages.config import Config, WorkerSpec
from messages.fleet import WorkerFacts
from messages.load import InspectSelector
from messages.routing import Prompt, Request, Usage
from router.tree import Core
from tests.actors.load_tracker.rig import (
    CONFIG,
    LIVE,
    book,
    cause,
    first_token,
    serve,
    tracked,
)


def test_only_failures_open_the_breaker_and_repeats_lengthen_it():
    state = tracked()
    serve(state, 50, "declined")
    serve(state, 50, "cancelled")
    assert state.breaker.state == "closed"
    serve(state, 5, "failed")
    assert (state.breaker.state, state.breaker.reopens_at) == ("open", 5)
    state.breaker.let_through()
    serve(state, 1, "failed")
    assert (state.breaker.state, state.breaker.reopens_at) == ("open", 10)
    state.breaker.let_through()
    serve(state, 2)
    assert state.breaker.state == "closed"


def test_speed_is_learned_apart_from_the_network():
    state = tracked()
    for number in range(60):
        work, at = (0.05, 0.2, 0.6)[number % 3], number * 10.0
        first_token(state, book(at, work), at + 0.15 + 3 * work)
    assert state.load(0).speed.slowness == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(("gap", "queues"), [(0.3, True), (0.001, False)])
def test_a_worker_queues_only_if_prefills_delay_each_other(gap, queues):
    state = tracked()
    for number, attempt in enumerate([book() for _ in range(8)]):
        first_token(state, attempt, 0.32 + number * gap)
    assert state.load(0).speed.queues == queues


def test_prefills_that_share_a_step_show_that_a_worker_queues():
    state = tracked()
    for at in range(30):
        work = (0.05, 0.2, 0.6)[at % 3]
        first_token(state, book(at, work), at + 0.02 + work)
    for at in range(30, 33):
        for attempt in [book(at, work) for work in (0.1, 0.15)]:
            first_token(state, attempt, at + 0.27)
    assert state.load(0).speed.queues


def test_a_silent_feed_is_named_and_forgiven_when_it_speaks():
    state = tracked()
    state.feed_checks.feed_reported(LIVE)
    serve(state, 3)
    assert (cause(state, now=1), cause(state, now=10)) == (None, "feed_silent")
    state.feed_checks.feed_reported(replace(LIVE, stored_blocks=60))
    assert cause(state, now=11) is None


def test_a_silent_rank_is_named():
    state = tracked()
    serve(state, 1)
    for number in range(10):
        state.feed_checks.feed_reported(replace(LIVE, stored_blocks=number))
        serve(state, 1, rank=1)
    assert "Rank 1" in state.load(0).degraded.detail


@pytest.mark.parametrize(
    ("spec", "feed", "expected"),
    [
        ({"block_size": 32}, LIVE, "block_size_mismatch"),
        ({}, replace(LIVE, state="down"), "feed_down"),
        ({}, replace(LIVE, incomplete_ranks=(0,)), "feed_incomplete"),
    ],
)
def test_a_feed_that_cannot_be_believed_is_named(spec, feed, expected):
    state = tracked(**spec)
    state.feed_checks.feed_reported(feed)
    assert cause(state) == expected


@pytest.mark.parametrize(
    ("usage", "expected"),
    [(Usage(1000, 0), "predictions_contradicted"), (Usage(1003, 992), "template_mismatch")],
)
def test_replies_that_keep_disagreeing_degrade_a_worker_until_they_agree(usage, expected):
    state = tracked()
    state.feed_checks.feed_reported(LIVE)
    serve(state, 2, usage=usage, predicted=992)
    assert cause(state) is None
    serve(state, 6, usage=usage, predicted=992)
    assert cause(state) == expected
    serve(state, 8, usage=Usage(1000, 992), predicted=992)
    assert cause(state) is None


class Engine:
    up = False
    restarts = 0

    async def check_health(self, stalled=False):
        if not self.up:
            raise ProbeFailed("refused")

    async def discover(self):
        await self.check_health()
        return WorkerFacts(models=("m",))

    async def read_load(self):
        return ()


async def test_a_worker_is_adopted_ejected_and_recovered_with_its_bookings(nursery, autojump_clock):
    engine = Engine()
    core = Core(Published(Config(workers=(WorkerSpec(url="http://a"),))), lambda spec: engine)
    nursery.start_soon(core.run)

    async def after(seconds, up):
        engine.up = up
        await trio.sleep(seconds)
        worker = (await ask(core.selector, partial(InspectSelector, workers=True))).workers[1]
        return worker.load.health, worker.in_flight

    assert await after(600, up=False) == ("pending", 0)
    assert await after(6, up=True) == ("ready", 0)
    with core.attempt() as attempt:
        await attempt.select(Request(id="r", model="m", prompt=Prompt(tokens=5)))
        for mailbox in (core.fleet.value.workers[1].tracker, core.selector):
            mailbox.deliver("junk")
            assert await after(1, up=True) == ("ready", 1)
        assert await after(6, up=False) == ("unhealthy", 1)
    assert await after(6, up=True) == ("ready", 0)


async def test_an_engine_without_a_feed_is_taken_to_come_back_empty(nursery, autojump_clock):
    engine = Engine()
    core = Core(Published(Config(workers=(WorkerSpec(url="http://a"),))), lambda spec: engine)
    nursery.start_soon(core.run)
    request = Request(id="r", model="m", prompt=Prompt(tokens=200, rough=[1, 2, 3]))

    async def predicted(down_secs):
        for engine.up, seconds in ((False, down_secs), (True, 20)):
            await trio.sleep(seconds)
        with core.attempt() as attempt:
            return (await attempt.select(request)).cached_tokens

    assert [await predicted(secs) for secs in (0, 0, 30, 0)] == [0, 192, 0, 192]


async def test_an_open_breaker_and_its_error_outlive_the_tracker(nursery, autojump_clock):
    engine = Engine()
    engine.up = True
    config = Config(workers=(WorkerSpec(url="http://a"),), cb_failure_threshold=1)
    core = Core(Published(config), lambda spec: engine)
    nursery.start_soon(core.run)

    async def after(seconds):
        await trio.sleep(seconds)
        load = (await ask(core.selector, partial(InspectSelector, workers=True))).workers[1].load
        return load.breaker, load.last_error

    await trio.sleep(1)
    with core.attempt() as attempt:
        await attempt.select(Request(id="r", model="m", prompt=Prompt(tokens=5)))
        attempt.finish("failed")
    opened = await after(1)
    core.fleet.value.workers[1].tracker.deliver("junk")
    assert await after(2) == opened == ("open", "Requests to it keep failing.")
    assert (await after(5))[0] == "half_open"


def test_the_log_names_the_cause_of_degradation():
    state = tracked(block_size=32)
    state.probe_passed(CONFIG)
    state.feed_checks.feed_reported(LIVE)
    with capture_logs() as lines:
        _log_condition("http://a", state.load(0))
    assert [(line["event"], line["cause"]) for line in lines] == [
        ("worker degraded", "block_size_mismatch")
    ]


async def test_a_large_fleet_is_probed_and_polled_evenly(nursery, autojump_clock):
    asked = []

    class Counted(Engine):
        up = True

        async def check_health(self, stalled=False):
            asked.append(trio.current_time())

        async def read_load(self):
            await self.check_health()
            return ()

    workers = tuple(WorkerSpec(url=f"http://w{n}") for n in range(600))
    core = Core(Published(Config(workers=workers, policy="round_robin")), lambda spec: Counted())
    nursery.start_soon(core.run)
    await trio.sleep(30)
    asked.clear()
    for _ in workers:
        await core.attempt().select(Request(id="r", model="m", prompt=Prompt(tokens=5)))
    await trio.sleep(10)
    assert len(asked) == pytest.approx(1200, abs=10)
    assert max(Counter(map(int, asked)).values()) < 300
