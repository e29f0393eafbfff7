"""`python -m tests.router.sim.replay.test_virtual` rewrites the golden decisions."""

from pathlib import Path

import pytest

from messages.config import Config
from router.sim.replay.results import summarise
from router.sim.replay.trace import TraceRow
from router.sim.replay.virtual import replay_virtual
from router.sim.replay.workloads import WORKLOADS, generate
from router.sim.settings import EngineSettings

GOLDEN = Path(__file__).with_name("golden_decisions.txt")


def replay(rows, engines, policy="fastest", **options):
    results = []
    replay_virtual(rows, Config(policy=policy), engines, results.append, **options)
    return sorted(results, key=lambda result: result.at)


def decisions():
    rows = generate(WORKLOADS["conversations"], 100, fleet_speed=3, seed=1)
    engines = [EngineSettings(speed=speed, kv_capacity_tokens=200_000) for speed in (1, 1, 0.5)]
    return "arrival prompt worker cached first_token\n" + "".join(
        f"{r.at:.3f} {r.prompt_tokens} {r.worker} {r.cached_tokens} {r.first_token_secs:.3f}\n"
        for r in replay(rows, engines)
    )


def test_the_default_policy_decides_as_it_did():
    assert decisions() == GOLDEN.read_text()


def test_a_run_repeats_exactly_though_tasks_share_an_instant(monkeypatch):
    monkeypatch.setattr("router.sim.replay.virtual._SKEW_SECS", 0)  # as happens rarely with it
    rows = [TraceRow(n // 8 * 500, 1024 + n, 40, [n % 3, 1000 + n, 0]) for n in range(1, 60)]
    first, *others = (set(replay(rows, [EngineSettings()] * 4)) for _ in range(4))
    assert others == [first] * 3


@pytest.mark.parametrize("events", [True, False])
def test_a_later_turn_finds_its_cache_with_or_without_events(events):
    rows = [TraceRow(0, 2048, 4, [1, 2, 3, 4]), TraceRow(60_000, 2100, 4, [1, 2, 3, 4, 5])]
    first, second = replay(rows, [EngineSettings(events=events)] * 4)
    assert (second.worker, second.cached_tokens) == (first.worker, 2048)
    assert second.first_token_secs < first.first_token_secs < first.total_secs


def test_events_tell_the_router_what_was_evicted():
    engines = [EngineSettings(kv_capacity_tokens=2048)] * 2
    # Long outputs fill both caches, which only the events can show.
    rows = [
        TraceRow(0, 1024, 1, [1, 2]),
        TraceRow(1000, 1, 2000, [3]),
        TraceRow(1001, 1, 2000, [4]),
    ]
    rows += [TraceRow(60_000, 1, 1, [5]), TraceRow(61_000, 1, 1, [6])]
    first, *_, last = replay([*rows, TraceRow(62_000, 1024, 1, [1, 2])], engines)
    assert last.cached_tokens == 0
    assert last.worker != first.worker


def test_a_turn_copies_its_prefix_from_a_busy_worker():
    ids = [*range(40)]
    rows = [TraceRow(0, 20_480, 1, ids), TraceRow(10_000, 102_400, 1, [*ids, *range(100, 260)])]
    rows.append(TraceRow(10_100, 20_992, 1, [*ids, 300]))

    def last(**p2p):
        return replay(rows, [EngineSettings(host_capacity_tokens=2**20, **p2p)] * 2)[-1]

    computed, copied = last(), last(p2p_tokens_per_sec=100_000)
    assert (computed.cached_tokens, copied.cached_tokens) == (0, 20_480)
    assert 0.2048 < copied.first_token_secs < computed.first_token_secs / 2


def test_attention_and_decoding_can_cost_more():
    def times(**costs):
        (result,) = replay([TraceRow(0, 51_200, 500, [*range(100)])], [EngineSettings(**costs)])
        return result.first_token_secs, result.total_secs - result.first_token_secs

    prefill, decode = times()
    attention_secs = 1.05e-9 * 51_200**2 / 2
    assert times(attention_cost=10) == pytest.approx((prefill + 9 * attention_secs, decode))
    assert times(decode_cost=3) == pytest.approx((prefill, 3 * decode), rel=0.05)


def test_a_request_that_cannot_run_fails_alone():
    rows = [TraceRow(0, 1024, 5000, [1, 2]), TraceRow(1, 100, 0, [3])]
    results = replay(rows, [EngineSettings(kv_capacity_tokens=2048)], streamed=False)
    assert [result.error for result in results] == ["longer than the engine's KV cache", None]
    assert summarise(results).failed == 1
    assert results[1].first_token_secs == results[1].total_secs


@pytest.mark.parametrize(
    ("name", "rival", "streamed"),
    [
        ("short", "least_load", True),
        ("hot_prefix", "least_load", True),
        ("agents", "kv_cost", True),
        ("non_streaming", "cache_aware", False),
        ("uneven", "kv_cost", True),
        ("uneven", "kv_cost", False),
    ],
)
def test_fastest_keeps_up_with_its_closest_rival(name, rival, streamed):
    speeds = (WORKLOADS[name].engine_speeds * 4)[:4]
    rows = generate(WORKLOADS[name], 300, sum(speeds), seed=7)
    engines = [EngineSettings(speed=speed, block_size=256) for speed in speeds]
    ours, theirs = (  # once the caches are warm
        summarise(replay(rows, engines, p, streamed=streamed)[50:]) for p in ("fastest", rival)
    )
    assert not ours.failed
    assert ours.mean_ttft <= 1.05 * theirs.mean_ttft
    assert ours.mean_total <= 1.05 * theirs.mean_total


@pytest.mark.parametrize(
    ("shape", "load"),
    [
        ({"attention_cost": 10}, 0.5),
        ({"attention_cost": 0.05}, 1),
        ({"decode_cost": 3}, 0.7),
        ({"speed": 0.25}, 0.25),
    ],
    ids=str,
)
def test_fastest_stays_ahead_on_engines_unlike_its_prior(shape, load):
    rows = generate(WORKLOADS["conversations"], 400, 4 * load, seed=3)
    engines = [EngineSettings(block_size=512, **shape)] * 4
    ours, *others = (
        summarise(replay(rows, engines, policy)[50:]).mean_ttft
        for policy in ("fastest", "kv_cost", "cache_aware")
    )
    assert ours < min(others)


if __name__ == "__main__":
    GOLDEN.write_text(decisions())
