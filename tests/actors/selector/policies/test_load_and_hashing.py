from collections import Counter

import pytest

from messages.routing import Prompt
from tests.actors.selector.policies.pool import Pool


def test_least_loads_worked_example():
    pool = Pool("least_load", [0])
    pool.report(1, waiting_tokens=3000, kv_usage=0.5)
    pool.run(1, 1024)
    assert pool.costs() == pytest.approx([2.162])


def test_each_source_of_a_wait():
    pool = Pool("least_load", [0, 0, 0, 3])
    pool.report(1, waiting=2, tokens_per_second=1024)
    pool.report(2, waiting=2, waiting_tokens=768, tokens_per_second=3072)
    pool.report(3, kv_usage=1.0)
    assert pool.costs() == pytest.approx([2, 0.25, 0.15 * 999, 3 * 1024 / 2048])
    assert pool.choice() == 2


def test_with_no_report_the_cost_is_the_load_and_ties_are_random():
    pool = Pool("least_load", [2, 1, 1])
    assert pool.costs() == [2, 1, 1]
    assert pool.share(2) == pytest.approx(0.5, abs=0.06)


def test_only_a_new_report_clears_the_credit():
    pool = Pool("least_load", [0], least_load_default_throughput=1000)
    pool.report(1)
    pool.finish(pool.run(1, 2000))
    assert pool.costs() == [2]
    pool.report(1)
    assert pool.costs() == [0]


def test_a_long_queue_is_skipped_but_a_silent_worker_is_not():
    pool = Pool("least_load", [0], least_load_max_waiting_requests=3)
    pool.report(1, waiting=2)
    pool.run(1)
    assert pool.choice() == "workers_filtered_out"
    silent = pool.add()
    assert {pool.ask().worker for _ in range(5)} == {silent}


def test_requests_that_have_ended_do_not_count_as_waiting():
    pool = Pool("least_load", [0], least_load_max_waiting_requests=2)
    pool.report(1, waiting=0)
    for _ in range(5):
        pool.finish(call := pool.ask())
        assert call.worker == 1


def test_power_of_two_takes_the_better_of_two_different_workers():
    pool = Pool("power_of_two", [0, 1, 2])
    assert pool.share(1) == pytest.approx(2 / 3, abs=0.06)
    assert pool.share(3) == 0
    for worker, waiting in ((1, 9), (2, 1), (3, 0)):
        pool.report(worker, waiting=waiting)
    assert pool.share(1) == 0
    assert Pool("power_of_two", [4]).choice() == 1


@pytest.mark.parametrize("policy", ["random", "consistent_hashing"])
def test_without_a_key_the_choice_is_uniform(policy):
    assert Pool(policy, [9, 0, 0, 0]).share(1) == pytest.approx(0.25, abs=0.05)


def owners(pool):
    return [pool.choice(routing_key=f"user-{number}") for number in range(1000)]


@pytest.mark.parametrize("policy", ["consistent_hashing", "prefix_hash"])
def test_keys_spread_evenly_and_move_only_to_a_newcomer_or_from_a_leaver(policy):
    pool = Pool(policy, [0] * 4)
    before = owners(pool)
    assert all(200 < keys < 300 for keys in Counter(before).values())
    newcomer = pool.add()
    grown = owners(pool)
    assert {new for old, new in zip(before, grown, strict=True) if old != new} == {newcomer}
    assert 150 < grown.count(newcomer) < 250
    pool.load(2, health="unhealthy")
    assert {old for old, new in zip(grown, owners(pool), strict=True) if old != new} == {2}


def test_the_session_stands_in_for_a_missing_routing_key():
    pool = Pool("consistent_hashing", [0] * 8)
    for key in "abcdef":
        owner = pool.choice(routing_key=key)
        assert pool.choice(session=key) == pool.choice(routing_key=key, session="z") == owner


def test_a_prefix_keeps_its_owner_up_to_the_load_limit():
    pool, prompt = Pool("prefix_hash", [0, 0]), Prompt(tokens=300, head=12345)
    workers = [pool.ask(prompt).worker for _ in range(23)]
    # With 21 running, the limit is (21 + 1) / 2 + 10.
    assert workers == [workers[0]] * 22 + [3 - workers[0]]


def test_the_relative_limit_and_a_prompt_with_no_head():
    pool = Pool("prefix_hash", [3, 3], prefix_hash_balance_abs_threshold=0)
    workers = [pool.ask(Prompt(tokens=300, head=1)).worker for _ in range(5)]
    assert workers == [workers[0]] * 4 + [3 - workers[0]]
    assert pool.choice(Prompt(tokens=1)) == workers[-1]
