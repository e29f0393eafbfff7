"""A worker is judged only by evidence that points at it."""

import pytest
import trio
from msgspec.structs import replace

from actors.probe import Asleep, NotAsked, NotReady, ProbeFailed
from actors.runtime.replies import ask
from messages.load import InspectSelector, Rediscover
from messages.routing import Usage
from tests.actors.load_tracker.rig import (
    LIVE,
    PINNED,
    Engine,
    book,
    cause,
    condition,
    first_token,
    serve,
    start,
    tracked,
)


@pytest.mark.parametrize(
    ("others", "proven", "errors", "breaker"),
    [
        (["vllm"], True, 5, "open"),
        (["vllm"], False, 5, "closed"),
        (["vllm"], False, 10, "open"),
        ([], False, 50, "closed"),
        (["sglang"], False, 10, "open"),
    ],
)
async def test_error_responses_count_only_where_another_can_stand_in(
    nursery, autojump_clock, others, proven, errors, breaker
):
    core = await start(nursery, Engine(), *map(Engine, others))
    for _ in range(errors):
        core.attempt().blame(core.fleet.value.workers[1], proven=proven)
    load = await condition(core)
    assert (load.breaker, load.responsive) == (breaker, True)


@pytest.mark.parametrize("phase", [0, 1.3, 2.6, 3.9, 4.9])
async def test_a_frozen_engine_is_ejected_in_fifteen_to_twenty_seconds(
    nursery, autojump_clock, phase
):
    core = await start(nursery, engine := Engine(), Engine())
    with core.attempt() as waiting:
        await waiting.select(PINNED)
        await trio.sleep(phase)
        with core.attempt() as served:
            await served.select(PINNED)
            served.finish("ok")
        engine.frozen = True
        assert (await condition(core, after=15)).health == "ready"
        assert (await condition(core, after=5.6)).health == "unhealthy"
    assert engine.abandoned == 1


@pytest.mark.parametrize(("silence", "health"), [(0.1, "ready"), (60, "unhealthy")])
async def test_slow_probes_are_forgiven_only_while_tokens_flow(
    nursery, autojump_clock, silence, health
):
    core = await start(nursery, engine := Engine())
    with core.attempt() as stream:
        await stream.select(PINNED)
        stream.first_token()
        engine.frozen, engine.silence = True, silence
        assert (await condition(core, after=21)).health == health


@pytest.mark.parametrize(
    ("fault", "health", "abandoned"),
    [
        (NotReady("503"), "unhealthy", 0),
        (NotAsked("too many open files"), "ready", 0),
        (Asleep("asleep"), "asleep", 1),
        (ProbeFailed("refused"), "unhealthy", 1),
    ],
)
async def test_requests_are_abandoned_only_when_hopeless(
    nursery, autojump_clock, fault, health, abandoned
):
    core = await start(nursery, engine := Engine(), Engine())
    engine.fault = fault
    assert ((await condition(core, after=30)).health, engine.abandoned) == (health, abandoned)
    engine.fault = None
    assert (await condition(core, after=11)).health == "ready"


async def test_a_costlier_check_is_made_only_while_requests_stall(nursery, autojump_clock):
    core = await start(nursery, engine := Engine())
    await trio.sleep(60)
    with core.attempt() as attempt:
        await attempt.select(PINNED)
        await trio.sleep(10)
        assert not engine.deep_checks
        await trio.sleep(20)
        assert engine.deep_checks


async def test_a_restart_that_no_probe_failed_on_clears_the_guesses(nursery, autojump_clock):
    core = await start(nursery, engine := Engine())

    async def predicted(restarts):
        engine.restarts = restarts
        await trio.sleep(6)
        with core.attempt() as attempt:
            return (await attempt.select(PINNED)).cached_tokens

    assert [await predicted(restarts) for restarts in (0, 0, 1, 1)] == [0, 192, 0, 192]


async def test_many_calls_for_a_discovery_cost_one_a_second(nursery, autojump_clock):
    core = await start(nursery, engine := Engine())
    engine.facts, engine.discoveries = replace(engine.facts, adapters={"lora": "m"}), 0
    tracker = core.fleet.value.workers[1].tracker
    assert (await ask(tracker, Rediscover)).adapters == {"lora": "m"}
    for _ in range(250):
        tracker.offer(Rediscover())
        await trio.sleep(0.01)
    assert (engine.discoveries, list(core.fleet.value.adapters)) == (3, ["lora"])


async def test_going_round_a_late_indexer_is_counted(nursery, autojump_clock):
    core = await start(nursery, Engine())
    core.fleet.value.models["m"].indexer.queries.offer = lambda question: True  # and never answer
    with core.attempt() as attempt:
        assert (await attempt.select(PINNED)).worker.id == 1
    assert (await ask(core.selector, InspectSelector)).approximated == {"indexer_late": 1}


def test_what_was_booked_without_the_index_is_not_held_against_the_feed():
    state = tracked()
    state.feed_checks.feed_reported(LIVE)
    serve(state, 20, usage=Usage(1000, 992), guessed=True)
    assert cause(state, now=60) is None


@pytest.mark.parametrize("usage", [Usage(1003, 992), Usage(1000, 0)])
def test_a_shape_that_is_mispredicted_is_doubted_alone(usage):
    state = tracked()
    state.feed_checks.feed_reported(LIVE)
    serve(state, 20, usage=usage, predicted=992, feature_set=7)
    serve(state, 3, usage=Usage(1000, 992), predicted=992, feature_set=8)
    assert (cause(state), state.load(0).doubted_feature_sets) == (None, {7})
    serve(state, 8, usage=Usage(1000, 992), predicted=992, feature_set=7)
    assert not state.load(0).doubted_feature_sets


def test_a_cache_without_prefixes_is_named_and_not_called_silent():
    state = tracked()
    state.feed_checks.feed_reported(replace(LIVE, unusable_cache="mamba"))
    serve(state, 5)
    assert cause(state, now=10) == "cache_not_indexable"
    assert "mamba" in state.load(10).degraded.detail


@pytest.mark.parametrize("history", [(0.05,) * 30, (0.02, 0.2, 0.6) * 10, (0.1,) * 4])
@pytest.mark.parametrize(("work", "took"), [(2.8, 0.05), (557, 0.02), (2.8, 600)])
def test_one_observation_moves_a_speed_little(history, work, took):
    state = tracked()
    for number, usual in enumerate(history):
        at = number * 10.0
        first_token(state, book(at, usual), at + 0.02 + usual)
    first_token(state, book(1000, work), 1000 + took)
    assert 0.55 < state.load(0).speed.slowness < 2.8
