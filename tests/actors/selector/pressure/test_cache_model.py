"""The selector models each target's cache, and the approximate index follows that model."""

import gc
from itertools import takewhile
from random import Random

import pytest
from msgspec.structs import replace

from actors.blockkeys import pack_keys
from actors.selector.pressure.cache_model import CachedRun, CacheModel
from actors.selector.state import Selector
from messages.fleet import WorkerFacts
from messages.routing import Finished, Prompt, Usage
from tests.actors.indexer.builders import keys_of, settle
from tests.actors.selector.indexed_rig import A, B, C, Indexed
from tests.actors.selector.rig import Rig, prompt


def test_the_least_recently_used_tail_goes_first():
    rig = Indexed(15)
    rig.serve(A, B, A, C)
    assert rig.held(A, B, C) == [6, 3, 6]


def test_an_answer_takes_room_too():
    rig = Indexed(20)
    rig.serve(A)
    rig.end(rig.start(B), output_tokens=6)
    rig.serve(C)
    assert rig.held(A, B, C) == [2, 6, 6]


def test_running_blocks_outlast_newer_ones_and_age_from_their_requests_end():
    rig = Indexed(12)
    running = rig.start(A)
    rig.serve(B, C)
    assert rig.held(A, B, C) == [6, 0, 6]
    rig.end(running)
    rig.serve(B)
    assert rig.held(A, B, C) == [6, 6, 0]
    rig.serve(C)
    assert rig.held(A, B, C) == [0, 6, 6]


def test_running_blocks_may_exceed_the_capacity_and_do_not_expire():
    for rig in (Indexed(8), Indexed(None, cache_ttl_secs=10)):
        rig.start(A), rig.start(B)
        rig.serve(C)
        rig.wait(100)
        assert rig.held(A, B) == [6, 6]


def test_only_workers_of_unknown_capacity_expire_and_use_renews():
    rig = Indexed(None, 100, cache_ttl_secs=60)
    rig.serve(A)
    rig.serve(A, worker=2)
    rig.wait(30)
    rig.serve(A[:3])
    for secs, expected in ((29, 6), (2, 3), (30, 0)):
        rig.wait(secs)
        assert (rig.held(A), rig.held(A, worker=2)) == ([expected], [6])


def test_a_reloaded_time_to_live_counts_at_once():
    rig = Indexed(None, cache_ttl_secs=600)
    rig.serve(A)
    rig.config = replace(rig.config, cache_ttl_secs=10)
    rig.wait(20)
    assert rig.held(A) == [0]


def test_a_cache_of_unknown_capacity_is_bounded_by_the_memory_budget():
    rig, prompts = Indexed(None, index_memory_mb=1), [keys_of(range(1000), n) for n in range(200)]
    rig.serve(*prompts)
    assert rig.held(prompts[0], prompts[-1]) == [0, 1000]
    status = rig.index.status("m")
    assert 0.9 * 2**20 < status.estimated_bytes <= 2**20
    assert status.shed_blocks == 200_000 - status.approximate_blocks


def test_the_budget_counts_each_targets_copy_of_a_prompt_and_eviction_is_not_shedding():
    rig, keys = Indexed(*[1000] * 10), keys_of(range(1000))
    for worker in range(1, 11):
        rig.serve(A, keys, worker=worker)
    assert rig.held(A, keys) == [0, 1000]
    assert rig.index.estimated_bytes > 11 * len(pack_keys(keys)) and not rig.index.shed_blocks
    rig.index.follow(())
    settle(rig.index)
    assert rig.index.estimated_bytes == 0


def test_a_new_selector_has_the_index_forget_what_it_would_never_evict():
    rig = Indexed(12)
    rig.serve(A)
    rig.selector = Selector(rig.config)
    rig.load(1)
    rig.serve(B, C)
    assert rig.held(A, B, C) == [0, 6, 6]


def test_an_eviction_that_a_full_mailbox_refused_leaves_no_guess_behind():
    rig = Indexed(12)
    queries = rig.fleet.models["m"].indexer.queries
    rig.serve(A, B)
    queries.capacity = queries.depth
    rig.serve(C)
    assert rig.held(A) == [6] and queries.dropped == 1
    rig.serve(B, C)
    assert rig.held(A, B, C) == [0, 6, 6]


@pytest.mark.parametrize("keys", [[], A])
@pytest.mark.parametrize("at_once", [1, 8])
def test_tiny_requests_do_not_make_the_model_grow(keys, at_once):
    cache = CacheModel()
    for attempt in range(1000 + at_once):
        cache.end(attempt - at_once, 10, None, 0.0)
        if attempt < 1000:
            cache.start(attempt, CachedRun(b"", 1.0, 20.0, 0.0, pack_keys(keys)))
    assert cache.estimated_bytes < 5000


def test_tiny_requests_are_evicted_in_their_turn():
    rig, tiny = Indexed(18), Prompt(tokens=1)
    rig.serve(*[tiny] * 3, A, *[tiny] * 9, B)
    assert rig.held(A, B) == [3, 6]


def test_an_overstated_size_evicts_nothing():
    rig = Indexed(100)
    rig.serve(A)
    lie = Prompt(tokens=6000, stated_tokens=6000, characters=24, rough=B)
    rig.serve(replace(lie, tokens_per_rough_block=1000.0))
    assert rig.held(A, B) == [6, 6]


@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_a_plain_lru_of_blocks(seed):
    random, rig, caches = Random(seed), Indexed(30, 9), {1: {}, 2: {}}
    for _ in range(300):
        keys, probe = (keys_of(random.choices(range(2), k=random.randint(1, 9))) for _ in "ab")
        worker = random.choice([1, 2])
        rig.serve(keys, worker=worker)
        cache = caches[worker]
        for key in reversed(keys):
            cache[key] = cache.pop(key, None)
        while len(cache) > (30, 9)[worker - 1]:
            del cache[next(iter(cache))]
        assert rig.held(probe, worker=worker) == [len(list(takewhile(cache.__contains__, probe)))]


@pytest.mark.parametrize("seed", range(10))
def test_running_blocks_stay_whatever_shares_their_prefixes(seed):
    random, rig, running = Random(seed), Indexed(30), {}
    for _ in range(300):
        for call in [each for each in running if random.random() < 0.2]:
            rig.end(call)
            del running[call]
        keys = keys_of(random.choices(range(2), k=random.randint(1, 12)))
        running[rig.start(keys)] = keys
        assert rig.held(*running.values()) == list(map(len, running.values()))
    for call in running:
        rig.end(call)
    rig.serve(A)
    assert rig.held(A) == [6] and rig.index.status("m").approximate_blocks == 30


def test_keys_that_are_not_chained_leave_nothing_that_the_budget_cannot_shed():
    random, rig, running = Random(0), Indexed(30, 9, None), []
    for _ in range(2000):
        keys = random.choices(range(random.choice([2, 40])), k=random.randrange(1, 12))
        running.append(rig.start(keys, worker=random.randrange(1, 4)))
        if len(running) > 4:
            rig.end(running.pop(random.randrange(5)))
        assert rig.held(keys)[0] <= len(keys)
    rig.index.budget_bytes = 0
    settle(rig.index)
    assert rig.index.estimated_bytes == rig.index.status("m").approximate_blocks == 0


def test_runs_add_nothing_for_the_garbage_collector_to_visit():
    cache = CacheModel()
    for attempt in range(5000):
        cache.start(attempt, CachedRun(b"", 64.0, 0.0, 0.0, pack_keys(keys_of(range(2), attempt))))
        cache.end(attempt, 0, None, 0.0)
    tracked = filter(gc.is_tracked, vars(cache).values())
    assert len(gc.get_referents(*tracked)) < 100


@pytest.mark.parametrize(("after", "kept"), [("nothing", 0), ("a token", 500), ("a twin", 500)])
def test_a_cancelled_prompt_stays_as_far_as_it_was_computed(after, kept):
    rig, long = Rig(0), prompt(32_000)
    rig.add(WorkerFacts(kv_capacity_tokens=10**6))
    call = rig.ask(long)
    if after == "a token":
        rig.first_token(call)
    if after == "a twin":
        rig.ask(long)
    rig.finish(call, "cancelled")
    assert rig.selector.table.targets[1][0].cache.leading_blocks(long.rough) == kept


def test_a_chat_that_the_engine_counts_far_shorter_keeps_its_blocks():
    rig = Rig(0)
    rig.add(WorkerFacts(kv_capacity_tokens=10**6))
    rig.tell(Finished(rig.ask(prompt(32_000, 32_000)).attempt, "ok", rig.now, Usage(6000)))
    assert rig.ask(prompt(33_000, 32_000)).heard[-1].credited_tokens == 32_000
