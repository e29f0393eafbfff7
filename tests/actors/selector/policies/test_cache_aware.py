import math

import pytest

from actors.selector import check_policies
from messages.config import Config, WorkerSpec
from messages.routing import Leg, Prompt
from tests.actors.selector.policies.pool import Pool

TOKENS = Prompt(tokens=1000, counted=True)
CHAINED = Prompt(tokens=1000, counted=True, chains={16: [1]})
LONG, SHORT = {"pool": "long"}, {}

both = pytest.mark.parametrize("policy", ["cache_aware", "cache_aware_length"])


@both
@pytest.mark.parametrize(
    ("loads", "cached", "expected"),
    [
        ([2, 1, 3], [0, 0, 0], 2),
        ([2, 1, 3], [0, 0, 300], 2),  # the threshold is strict
        ([2, 1, 3], [0, 0, 301], 3),
        ([2, 1, 3], [0, 800, 900], 3),
        ([2, 0, 3], [900, 0, 900], 1),
    ],
)
def test_a_guessed_match_must_be_the_longest_and_pass_the_threshold(
    policy, loads, cached, expected
):
    assert Pool(policy, loads).choice(TOKENS, cached) == expected


@both
def test_one_announced_block_is_a_hit(policy):
    pool = Pool(policy, [0, 3, 5], fed=True)
    assert pool.choice(CHAINED, overlaps=pool.announced([0, 16, 0])) == 2
    assert pool.choice(CHAINED, overlaps=pool.announced([0, 16, 32])) == 3


@both
def test_misses_on_an_idle_fleet_go_to_whoever_has_had_fewest(policy):
    pool, workers = Pool(policy, [0, 0, 0]), []
    for _ in range(6):
        workers.append((call := pool.ask()).worker)
        pool.finish(call)
    assert workers == [1, 2, 3, 1, 2, 3]


@both
@pytest.mark.parametrize(
    ("absolute", "relative", "expected"), [(1, 1.4, 2), (2, 1.4, 1), (1, 1.5, 1)]
)
def test_a_spill_needs_both_thresholds_passed(policy, absolute, relative, expected):
    pool = Pool(policy, [6, 2], balance_abs_threshold=absolute, balance_rel_threshold=relative)
    assert pool.choice(TOKENS, [900, 0]) == expected


@both
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 1),
        ({"overload_token_usage_threshold": 0.7}, 2),
        ({"overload_token_usage_threshold": 0.75}, 1),
        ({"balance_token_usage_threshold": 0.4}, 2),
        ({"balance_token_usage_threshold": 0.5}, 1),
    ],
)
def test_kv_pressure_sets_caches_aside(policy, settings, expected):
    pool = Pool(policy, [1, 0, 1], **settings)
    pool.report(1, kv_usage=0.75)
    pool.report(2, kv_usage=0.25)
    assert pool.choice(TOKENS, [900, 0, 0]) == expected


@pytest.mark.parametrize(
    ("waiting", "third", "expected"), [(1400, 0, 1), (1600, 0, 2), (1600, 410, 3)]
)
def test_waiting_tokens_decay_a_score_unless_there_is_no_report(waiting, third, expected):
    pool = Pool("cache_aware", [0, 0, 0], fed=True, overlap_decay=1)
    pool.report(1, waiting_tokens=waiting)
    pool.report(2, waiting_tokens=500)
    assert pool.choice(CHAINED, overlaps=pool.announced([800, 400, third])) == expected


def test_temperature_samples_among_holders_only():
    pool = Pool("cache_aware", [0, 0, 0], fed=True, selection_temperature=1)
    overlaps = pool.announced([800, 400, 0])
    assert pool.share(2, CHAINED, overlaps=overlaps) == pytest.approx(1 / (1 + math.e), abs=0.05)
    assert pool.share(3, CHAINED, overlaps=overlaps) == 0


def by_length(loads, labels, **settings):
    ceilings = {"long_pool_max_load": 2, "short_pool_max_load": 3, "long_prefill_threshold": 1000}
    return Pool("cache_aware_length", loads, labels, **ceilings | settings)


@pytest.mark.parametrize(
    ("tokens", "labels", "loads", "expected"),
    [
        (1000, [SHORT, LONG, LONG], [0, 2, 1], 3),
        (1000, [SHORT, SHORT, LONG], [1, 0, 2], 2),
        (1000, [SHORT, LONG, LONG], [1, 3, 2], 3),
        (1000, [SHORT, SHORT], [2, 1], 2),
        (999, [LONG, SHORT, SHORT], [0, 3, 2], 3),
        (999, [SHORT, LONG, LONG], [3, 2, 1], 3),
        (999, [LONG, SHORT, SHORT], [2, 4, 3], 3),
        (999, [LONG, LONG], [3, 2], 2),
    ],
)
def test_the_pool_table(tokens, labels, loads, expected):
    assert by_length(loads, labels).choice(Prompt(tokens=tokens, counted=True)) == expected


@pytest.mark.parametrize(
    ("prompt", "matched", "pool"),
    [
        (Prompt(tokens=1200, counted=True), 200, "long"),
        (Prompt(tokens=1200, counted=True, stated_tokens=5000), 201, "short"),
        (Prompt(tokens=600, characters=2400), 100, "long"),  # 2,000 characters are left
        (Prompt(tokens=600, characters=2400), 101, "short"),
        (Prompt(tokens=10, counted=True, stated_tokens=1000), 0, "long"),
        (Prompt(tokens=10, characters=9000, stated_tokens=10), 0, "short"),
        (Prompt(tokens=999, counted=True, characters=9000), 0, "short"),
        (Prompt(tokens=500, characters=1999), 0, "long"),
        (Prompt(tokens=500, characters=1998), 0, "short"),
    ],
)
def test_where_the_uncached_length_comes_from(prompt, matched, pool):
    workers = by_length([0, 0], [SHORT, LONG], chars_per_token=2)
    assert workers.choice(prompt, [matched, 0]) == {"short": 1, "long": 2}[pool]


def test_hits_spills_and_unknown_lengths_ignore_the_pools():
    assert by_length([0, 0], [SHORT, LONG]).choice(TOKENS, [900, 0]) == 1
    assert by_length([1, 0], [SHORT, LONG]).choice(Prompt(tokens=1)) == 2
    spilling = by_length([1, 0, 9], [LONG, SHORT, SHORT], balance_abs_threshold=1)
    assert spilling.choice(TOKENS, [0, 0, 900]) == 2


def test_kv_pressure_follows_the_pool_table_and_a_late_worker_joins_its_pool():
    pool = by_length([0, 0], [SHORT, SHORT], overload_token_usage_threshold=0.5)
    pool.report(1, kv_usage=0.9)
    late = pool.add(labels=LONG)
    assert pool.choice(TOKENS, [900, 0, 0]) == late


def configured(indices, *roles):
    workers = tuple(WorkerSpec(url=f"http://w{n}", role=role) for n, role in enumerate(roles, 1))
    settings = {"long_prefill_indices": indices, "long_prefill_threshold": 1000}
    return Config(policy="cache_aware_length", policy_settings=settings, workers=workers)


@pytest.mark.parametrize(
    ("roles", "expected"), [(["regular"] * 3, 2), (["decode", "prefill", "prefill"], 3)]
)
def test_indices_count_prefill_workers_or_else_all(roles, expected):
    pool = Pool("cache_aware_length", [])
    for role in roles:
        pool.add(role=role)
    pool.config = configured("1", *roles)
    assert pool.choice(TOKENS, leg=Leg(role=roles[-1], books=False)) == expected


@pytest.mark.parametrize(
    ("indices", "complaint"),
    [("0, 0", "0 twice"), ("2", "out of range for 2"), ("-1", "whole numbers"), ("0,", "whole")],
)
def test_bad_indices_are_refused(indices, complaint):
    with pytest.raises(ValueError, match=complaint):
        check_policies(configured(indices, "prefill", "prefill", "decode"))
