import gc

from actors.indexer.table import BlockTable
from actors.runtime.mailbox import Mailbox
from messages.cache import Cleared, Removed, Stored
from tests.actors.indexer.builders import (
    columns,
    index_of,
    keys_of,
    prompt_of,
    routed,
    settle,
    targets_of,
    worker,
)


def held(index, keys, column="device"):
    return columns(index.match(prompt_of(keys)))[column]


def unique(number, length):
    return keys_of(range(length), root=number)


def test_a_hole_ends_a_match_unless_a_slower_tier_fills_it():
    index, keys = index_of([worker(1), worker(2)]), unique(0, 5)
    for id in (1, 2):
        index.apply(id, 0, Stored(0, "device", keys))
    index.apply(1, 0, Stored(0, "disk", keys[2:3]))
    index.apply(1, 0, Removed(0, "device", keys[2:3]))
    assert [held(index, keys, tier) for tier in ("device", "host", "disk")] == [
        [2, 5],
        [2, 5],
        [5, 5],
    ]


def test_a_miss_has_no_columns():
    index = index_of([worker(1)])
    index.apply(1, 0, Stored(0, "device", unique(0, 5)))
    overlaps = index.match(prompt_of(unique(1, 5)))
    assert (overlaps.approximate, overlaps.device, overlaps.host, overlaps.disk) == (None,) * 4


def test_a_clear_counts_at_once_and_its_purge_spares_what_came_since():
    index, keys = index_of([worker(1, subscriber=Mailbox(1)), worker(2)]), unique(0, 20_000)
    index.apply(1, 0, Stored(0, "device", keys))
    index.record(routed(1, keys[:7]))
    index.apply(1, 0, Cleared())
    assert held(index, keys) == [0, 0]
    index.tidy(0.0)
    index.apply(1, 0, Stored(0, "device", keys[:500]))
    index.apply(2, 0, Stored(0, "device", keys[:3]))
    assert settle(index) > 5
    assert held(index, keys) == [500, 3]
    assert held(index, keys, "approximate") == [7, 0]
    assert index.status("m").exact_blocks == 500


def test_a_newcomer_inherits_nothing_during_or_after_a_purge():
    index, keys = index_of([worker(1)]), unique(0, 20_000)
    index.apply(1, 0, Stored(0, "device", keys))
    index.record(routed(1, keys))
    newcomers = []
    for id in range(2, 30):
        newcomers.append(worker(id))
        index.follow(targets_of(newcomers))
        index.tidy(0.0)
        index.apply(id, 0, Stored(0, "device", keys[:1]))
        index.record(routed(id, keys[:1]))
        assert held(index, keys) == held(index, keys, "approximate") == [1] * len(newcomers)
    assert index.status("m").exact_blocks == index.status("m").approximate_blocks == 1


def test_the_budget_sheds_old_guesses_then_new_ones_then_exact_blocks():
    index = index_of([worker(1), worker(2)])
    exact, old, new = unique(0, 1000), unique(1, 2000), unique(2, 2000)
    index.apply(1, 0, Stored(0, "device", exact))
    exact_bytes = index.estimated_bytes
    index.record(routed(2, old))
    guess_bytes = index.estimated_bytes - exact_bytes
    index.record(routed(1, new))

    def remaining(budget_bytes):
        index.budget_bytes = int(budget_bytes)
        settle(index, 1.0)
        assert index.estimated_bytes <= index.budget_bytes
        guesses = [sum(held(index, keys, "approximate")) for keys in (old, new)]
        return [*guesses, index.status("m").exact_blocks]

    assert remaining(exact_bytes + 1.9 * guess_bytes) == [0, 2000, 1000]
    assert remaining(exact_bytes + 0.9 * guess_bytes) == [0, 0, 1000]
    left = remaining(exact_bytes / 2)[-1]
    assert 0 < left < 1000
    assert index.status("m").shed_blocks == 5000 - left


def test_endless_stores_stay_in_budget_and_keep_new_and_popular_prefixes():
    index, popular = index_of([worker(1)], budget_bytes=2**21), unique(0, 50)
    index.apply(1, 0, Stored(0, "device", popular))
    for number in range(1, 300):
        index.apply(1, 0, Stored(0, "device", unique(number, 200)))
        settle(index)
        assert index.estimated_bytes <= index.budget_bytes
        assert held(index, popular) == [50]
    assert held(index, unique(1, 200)) == [0]
    assert held(index, unique(299, 200)) == [200]


def test_worker_churn_does_not_grow_the_index():
    index, keys, sizes = index_of([]), unique(0, 10), set()
    for id in range(1, 200):
        index.follow(targets_of([worker(id)]))
        settle(index)
        index.apply(id, 0, Stored(0, "device", keys))
        index.record(routed(id, keys))
        sizes.add(index.estimated_bytes)
    assert len(sizes) == 1


def test_blocks_with_the_same_holders_share_one_set():
    table, keys = BlockTable(), unique(0, 100)
    table.add(keys, 1 << 4000)
    at_once = table.estimated_bytes
    table.remove(keys, 1 << 4000)
    for key in keys:
        table.add([key], 1 << 4000)
    assert table.estimated_bytes == at_once


def test_entries_add_nothing_for_the_garbage_collector_to_track():
    index = index_of([worker(1)])
    gc.collect()
    before = len(gc.get_objects())
    for number in range(5000):
        index.apply(1, 0, Stored(0, "device", unique(number, 2)))
        index.record(routed(1, unique(number, 2)))
    assert len(gc.get_objects()) - before < 1000


def test_purges_of_a_large_index_are_spaced_out(monkeypatch):
    monkeypatch.setattr("actors.indexer.index._PURGED_BLOCKS_PER_SEC", 10)
    index, keys = index_of([worker(1)]), unique(0, 100)
    for now in (0.0, 1.0):
        index.apply(1, 0, Stored(0, "device", keys))
        index.apply(1, 0, Cleared())
        settle(index, now)
    assert (held(index, keys), index.status("m").exact_blocks) == ([0], 100)
    settle(index, 10.0)
    assert index.status("m").exact_blocks == 0
