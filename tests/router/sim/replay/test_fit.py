import math

import pytest
from msgspec.structs import replace

from router.sim.replay.fit import BatchLimits, fit_capacity, fit_costs
from router.sim.replay.recorded import as_results, most_workers
from router.sim.replay.results import Result, summarise
from router.sim.replay.sizing import LatencyTarget, search
from router.sim.replay.trace import TraceRow, as_trace
from router.sim.replay.workloads import WORKLOADS, generate
from router.sim.settings import EngineSettings, StepCosts
from tests.router.sim.replay.recordings import recording, replayed

COSTS = StepCosts(
    step_secs=0.02, prefill_token_secs=70e-6, decoder_secs=1e-3, context_token_secs=10e-9
)
ENGINE = EngineSettings(costs=replace(COSTS, overhead_secs=0.1), block_size=512)


@pytest.mark.parametrize("streamed", [True, False])
def test_a_fit_on_one_worker_predicts_two(streamed):
    rows = generate(WORKLOADS["conversations"], 60, fleet_speed=0.25, seed=2)
    fit = fit_costs(recording(rows, [ENGINE], streamed))
    assert fit.limits == BatchLimits()
    assert fit.total_error < 0.02
    assert fit.first_token_error < 0.05 if streamed else math.isnan(fit.first_token_error)
    real, predicted = (
        summarise(replayed(rows, [engine] * 2))
        for engine in (ENGINE, replace(ENGINE, costs=fit.costs))
    )
    assert predicted.mean_ttft == pytest.approx(real.mean_ttft, rel=0.15)
    assert predicted.mean_total == pytest.approx(real.mean_total, rel=0.05)


def test_a_limit_on_the_batch_is_found():
    rows = generate(WORKLOADS["short"], 40, fleet_speed=0.12, seed=1)
    fit = fit_costs(recording(rows, [replace(ENGINE, max_running=3)]))
    assert fit.limits == BatchLimits(requests=3)
    assert fit.costs.step_secs == pytest.approx(COSTS.step_secs, rel=0.15)


@pytest.mark.parametrize(("capacity", "shows"), [(80_000, True), (10**7, False)])
def test_hits_show_the_size_of_a_cache_that_evicts(capacity, shows):
    rows = generate(WORKLOADS["documents"], 120, fleet_speed=0.3, seed=1)
    engine = EngineSettings(kv_capacity_tokens=capacity, block_size=512)
    found, or_more = fit_capacity(recording(rows, [engine]))
    assert or_more != shows
    assert found == pytest.approx(capacity, rel=0.2) if shows else found < capacity


@pytest.mark.parametrize("events", [True, False])
def test_a_recording_of_a_warm_fleet_replays_warm(events):
    engines = [replace(ENGINE, events=events, speed=2)] * 3
    recorded = recording(generate(WORKLOADS["agents"], 160, fleet_speed=1, seed=3), engines)[100:]
    real, again = summarise(as_results(recorded)), summarise(replayed(as_trace(recorded), engines))
    assert again.cache_hits == pytest.approx(real.cache_hits, abs=0.02)
    assert again.mean_ttft == pytest.approx(real.mean_ttft, rel=0.2)


def test_a_hit_on_the_previous_answer_counts_only_where_the_prompt_is_cached():
    rows = [TraceRow(0, 600, 900, [1, 2]), TraceRow(60_000, 1530, 1, [1, 3, 4])]
    first, second = recording(rows, [ENGINE])
    rows = as_trace([first, replace(second, session_id=first.session_id, cached_tokens=1488)])
    assert replayed(rows, [ENGINE])[1].cached_tokens == 1488
    evicting = TraceRow(50_000, 2000, 1, [5, 6, 7, 8])
    small = replace(ENGINE, kv_capacity_tokens=2048)
    assert replayed([rows[0], evicting, rows[1]], [small])[2].cached_tokens == 0


def test_the_fit_looks_at_the_rush_and_not_at_the_quiet_start(monkeypatch):
    monkeypatch.setattr("router.sim.replay.fit._TIMED_ROWS", 60)
    rows = [TraceRow(10_000 * n, 200, 30, [-n]) for n in range(70)]
    rush = generate(WORKLOADS["short"], 60, fleet_speed=0.2, seed=0)
    rows += [replace(row, timestamp=row.timestamp + 10**6) for row in rush]
    fit = fit_costs(recording(rows, [ENGINE]))
    found, real = (each.decoder_secs + 300 * each.context_token_secs for each in (fit.costs, COSTS))
    assert found == pytest.approx(real, rel=0.2)  # for a request of the usual length


def test_a_worker_that_was_replaced_counts_once():
    [row] = recording([TraceRow(0, 1, 1, [1])], [ENGINE])
    rows = [replace(row, timestamp=1000 * n, worker=name) for n, name in enumerate("ababacac")]
    assert most_workers(rows) == 2


@pytest.mark.parametrize("start", [1, 5, 13, 40])
@pytest.mark.parametrize(("secs", "fewest"), [(200, 1), (8, 13), (0.9, None)])
def test_the_search_finds_the_fewest_from_any_start(start, secs, fewest):
    def replay(workers):
        return [Result(0, 1, 1 + n // workers) for n in range(100)]

    target = LatencyTarget(secs, 100)
    found, runs = search(replay, target, start)
    assert found == fewest
    assert len(runs) < 12


def test_a_failed_request_misses_the_target():
    results = [Result(0, 1, 0.1)] * 18 + [Result(0, 1, 0.0, error="refused")] * 2
    assert [LatencyTarget(1, each).is_met(results) for each in (90, 95)] == [True, False]
