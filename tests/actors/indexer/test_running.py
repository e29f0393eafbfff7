"""The approximate index keeps the blocks of running requests."""

from random import Random

import pytest
from msgspec.structs import replace

from tests.actors.indexer.builders import (
    columns,
    index_of,
    keys_of,
    prompt_of,
    routed,
    settle,
    worker,
)

A, B, C = (keys_of(range(6), root) for root in (1, 2, 3))


def held(index, keys):
    return columns(index.match(prompt_of(keys)))["approximate"][0]


def test_they_outlast_newer_blocks_and_age_from_their_requests_end():
    index = index_of([worker(1, capacity=12)])
    index.record(replace(routed(1, A), attempt=7), 0)
    index.record(routed(1, B), 1)
    index.record(routed(1, C), 2)
    assert [held(index, keys) for keys in (A, B, C)] == [6, 0, 6]
    index.record(replace(routed(1, B), ended=[7]), 3)
    assert [held(index, keys) for keys in (A, B, C)] == [6, 6, 0]
    index.record(routed(1, C), 4)
    assert [held(index, keys) for keys in (A, B, C)] == [0, 6, 6]


def test_they_may_exceed_the_capacity_and_do_not_expire():
    small, unknown = index_of([worker(1, capacity=8)]), index_of([worker(1)], ttl_secs=10)
    for index in (small, unknown):
        for attempt, keys in enumerate((A, B), 1):
            index.record(replace(routed(1, keys), attempt=attempt), 0)
        settle(index, 100)
        assert (held(index, A), held(index, B)) == (6, 6)
        index.release_others({2}, 100)
        settle(index, 200)
    assert (held(small, A), held(small, B)) == (2, 6)
    assert (held(unknown, A), held(unknown, B)) == (0, 6)


def test_the_memory_budget_and_a_workers_removal_spare_nobody():
    shed, removed = index_of([worker(1)], budget_bytes=1), index_of([worker(1)])
    for index in (shed, removed):
        index.record(replace(routed(1, A), attempt=1), 0)
    removed.follow(())
    for index in (shed, removed):
        settle(index)
        index.release_others((), 1)
        assert index.status("m").approximate_blocks == 0


@pytest.mark.parametrize("seed", range(20))
def test_whatever_shares_their_prefixes(seed):
    random, index, running = Random(seed), index_of([worker(1, capacity=30)]), {}
    for attempt in range(1, 300):
        keys = keys_of(random.choices(range(2), k=random.randint(1, 12)))
        ended = [each for each in running if random.random() < 0.2]
        index.record(replace(routed(1, keys), attempt=attempt, ended=ended), attempt)
        running = {each: running[each] for each in running if each not in ended} | {attempt: keys}
        assert all(held(index, keys) == len(keys) for keys in running.values())
        in_use = len(set().union(*running.values()))
        assert index.status("m").approximate_blocks <= max(30, in_use) + 12 * len(running)
    index.release_others((), 300)
    assert index.status("m").approximate_blocks == 30
