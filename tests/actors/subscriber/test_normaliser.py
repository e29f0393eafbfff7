from collections import Counter
from itertools import takewhile

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.subscriber.normaliser import Normaliser
from messages.cache import Removed, Stored
from tests.actors.subscriber.support import Held, batch, captured, keys, removed, stored

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
TOKENS = [1, 2, 3, 4]
KEYS = keys(TOKENS)


class Rank(Held):
    def __init__(self, *events, **options):
        super().__init__()
        self.normaliser = Normaliser(0, **options)
        self.feed(*events)

    def feed(self, *events, malformed=0):
        self.apply(self.normaliser.apply(batch(*events)))
        assert self.normaliser.malformed == malformed
        return self


STORE = ["BlockStored", [11, 12], None, TOKENS, 2, None, "GPU", None, None, 0, "mla_attention"]


@pytest.mark.parametrize("length", range(5, 14))
def test_every_length_of_array(length):
    rank = Rank([*STORE, None, "future"][:length])
    assert rank.on() == set(KEYS)
    assert rank.feed(["BlockRemoved", [12], "GPU", 0, "future"][: max(2, length - 6)]).on() == {
        KEYS[0]
    }
    assert not rank.feed(["AllBlocksCleared"]).on()


@pytest.mark.parametrize("first", [-5, 2**64 - 5, bytes(range(24)) + (2**64 - 5).to_bytes(8)])
def test_hash_forms_are_one(first):
    rank = Rank(stored([first], [1, 2], new_field={}), stored([12], [3, 4], parent=first))
    assert rank.on() == set(KEYS)
    assert rank.feed(removed([-5])).on() == {KEYS[1]}


def test_batch_without_a_rank():
    payload = msgspec.msgpack.encode([1.5, [STORE]])
    assert Normaliser(3, seed=9).apply(payload) == [Stored(3, "device", keys(TOKENS, seed=9))]


@pytest.mark.parametrize(
    ("fields", "adapter", "salt"),
    [
        ({"extra_keys": [["s"], None]}, None, "s"),
        ({"cache_salt": "s"}, None, "s"),
        ({"lora_name": "a", "lora_id": 4}, "a", None),
        ({"lora_name": "a", "extra_keys": [["a"], ["a"]]}, "a", None),
        ({"lora_name": "a", "extra_keys": [["a", "a"], ["a"]]}, "a", "a"),
        ({"lora_name": "a", "cache_salt": "s"}, "a", "s"),
    ],
)
def test_salt_and_adapter_enter_at_the_root(fields, adapter, salt):
    rank = Rank(stored([11, 12], TOKENS, **fields), stored([13], [5, 6], parent=12))
    assert rank.on() == set(keys([*TOKENS, 5, 6], adapter=adapter, salt=salt))


def test_salt_as_a_map_in_an_array():
    assert Rank([*STORE[:7], {"cache_salt": "s"}]).on() == set(keys(TOKENS, salt="s"))


def test_nameless_adapter_is_not_the_base_model():
    held = Rank(stored([11, 12], TOKENS, lora_id=1)).on()
    assert len(held) == 2 and held.isdisjoint(KEYS)


def test_media_changes_its_block_and_those_after():
    variants = [[["cat", 0]], [["dog", 0]], [["cat", 1]], ["cat"], [b"digest"], None]
    held = [
        Rank(stored([1, 2, 3], range(1, 7), extra_keys=[None, media, None])).on()
        for media in variants
    ]
    assert set.intersection(*held) == {KEYS[0]}
    assert len(set.union(*held)) == 1 + 2 * len(variants)


def test_salt_beside_media_and_pad_ids():
    events = [stored([n], [1, 2], extra_keys=[[["cat", 0], s]]) for n, s in enumerate("ab")]
    held = Rank(*events, stored([5], [1, 1_000_007]), stored([6], [1, 1_000_008])).on()
    assert len(held) == 4 and held.isdisjoint(KEYS + keys(TOKENS, salt="a"))


@pytest.mark.parametrize(
    ("medium", "tier"),
    [("CPU", "host"), ("CPU_PINNED", "host"), ("STORAGE", "disk"), ("DISK", "disk")],
)
def test_removal_affects_its_own_tier(medium, tier):
    rank = Rank(STORE, stored([11, 12], TOKENS, medium=medium), removed([11, 12]))
    assert (rank.on(), rank.on(tier)) == (set(), set(KEYS))


@pytest.mark.parametrize("size", [0, 2])
def test_offload_placeholders_resolve_by_hash_even_just_after_removal(size):
    hashes = [11, (12).to_bytes(32), 99]
    rank = Rank(STORE, removed([12]), stored(hashes, [], size=size, medium="CPU"))
    assert rank.on("host") == set(KEYS)


def test_an_offloaded_copy_without_its_salt_keeps_the_key_of_the_original():
    rank = Rank(stored([11, 12], TOKENS, extra_keys=[["s"], None]), removed([11]))
    rank.feed(stored([11, 12, 13], [*TOKENS, 5, 6], medium="CPU"))
    assert rank.on("host") == set(keys(TOKENS, salt="s"))


@pytest.mark.parametrize("pairs", [False, True])
def test_sglangs_image_placeholders_leave_the_text_before_them_usable(pairs):
    tokens = [*TOKENS, 5, 1_000_000 + 2**62 - 1, 2**32 + 7, 8]
    first = stored([11, 12, 13, 14], [[each, 0] for each in tokens] if pairs else tokens)
    rank = Rank(first, stored([15], [9, 10], parent=14))
    assert len(rank.on()) == 5 and rank.on() > set(KEYS)
    assert rank.feed(removed([13, 14, 15])).on() == set(KEYS)


def test_a_cache_is_unusable_only_while_none_of_its_groups_holds_prefixes():
    mamba = stored([11, 12], TOKENS, kv_cache_spec_kind="mamba")
    rank = Rank(mamba)
    assert rank.normaliser.unusable_cache == "mamba"
    assert rank.feed(STORE, mamba).normaliser.unusable_cache is None
    rank.normaliser.restart()
    assert rank.feed(mamba).normaliser.unusable_cache == "mamba"


def test_larger_offload_units_leave_the_block_size_alone():
    rank = Rank(STORE, stored([12], TOKENS, size=4, medium="CPU"), stored([13], [7, 8]))
    assert rank.normaliser.block_size == 2
    assert (rank.on(), rank.on("host")) == ({*KEYS, *keys([7, 8])}, {KEYS[1]})


@pytest.mark.parametrize(
    "fields",
    [
        {"medium": "TAPE"},
        {"medium": "cpu"},
        {"ownership": "other"},
        {"locality": "REMOTE"},
        {"kv_cache_spec_kind": "mamba"},
        {"parent_block_hash": 99},
        {"block_hashes": [12]},
        {"block_hashes": []},
    ],
)
def test_stores_that_earn_no_credit(fields):
    assert not any(Rank(stored([11, 12], TOKENS) | fields).sets.values())


def test_one_full_attention_group_is_followed():
    def group(index, kind, **fields):
        return stored([11, 12], TOKENS, group_idx=index, kv_cache_spec_kind=kind, **fields)

    rank = Rank(
        group(0, "sliding_window"), group(1, "full_attention"), group(2, "full_attention", size=1)
    )
    assert rank.feed(removed([11], group_idx=0), removed([11], group_idx=2)).on() == set(KEYS)
    assert rank.feed(removed([12], group_idx=1)).on() == {KEYS[0]}


def test_a_block_stays_until_its_last_copy_goes():
    rank = Rank(STORE, STORE, removed([12, 99]))
    assert rank.on() == set(KEYS)
    assert rank.feed(removed([12])).on() == {KEYS[0]}


def test_eagle_pairs():
    assert Rank(stored([11, 12], [[1, 2], [2, 3], [3, 4], [4, 5]])).on() == set(KEYS)


def test_unchained_hashes_under_the_empty_tuple():
    root = 5740354900026072187
    rank = Rank(
        *(stored([1], [1, 2], root), stored([2], [3, 4], 1)),
        *(stored([3], [5, 6], root), stored([2], [3, 4], 3)),
    )
    assert rank.on() == {*KEYS, *keys([5, 6, 3, 4])}
    assert rank.feed(removed([2, 2])).on() == {KEYS[0], *keys([5, 6])}


def test_partial_pages_do_not_flap_the_block_size():
    rank = Rank(stored([1], [9], size=1), block_size=2)
    assert rank.normaliser.block_size is None
    rank.feed(removed([1]), STORE, stored([13], [5], parent=12, size=1))
    assert (rank.normaliser.block_size, rank.on()) == (2, set(KEYS))
    rank.normaliser.restart()
    assert rank.feed(stored([1], [9], size=1)).normaliser.block_size == 2
    assert rank.feed(stored([2], [8], parent=1, size=1)).normaliser.block_size == 1


def test_events_are_joined_and_split():
    normaliser = Normaliser(0)
    stores = normaliser.apply(batch(stored(range(5000), range(5000), size=1)))
    assert [len(event.keys) for event in stores] == [4096, 904]
    removals = normaliser.apply(batch(*(removed([n]) for n in range(5000))))
    assert removals == [Removed(0, "device", event.keys) for event in stores]


def test_a_snapshot_is_of_the_moment_when_it_was_taken():
    rank, copy = Rank(stored(range(3000), range(3000), size=1)), Held()
    snapshot = rank.normaliser.snapshot()
    rank.feed(removed(range(500, 2500)), stored([9000], [7], size=1))
    copy.apply(snapshot)
    assert copy.on() == set(keys(range(3000), 1))


def test_the_oldest_blocks_are_shed_at_the_bound():
    rank = Rank(*(stored([n], [n, n]) for n in range(3000)), max_blocks=1000)
    held = [n for n in range(3000) if keys([n, n])[0] in rank.on()]
    assert 990 < len(held) <= 1000 and held[0] > 1900
    assert rank.normaliser.incomplete


def test_repeated_announcements_are_bounded():
    assert not Rank(*[STORE] * 500, *[removed([11, 12])] * 64).on()


@pytest.mark.parametrize(
    "event",
    [
        *(None, 7, "text", [], {}, ["Other"], ["BlockStored"], removed(["text"])),
        *(stored([1], tokens) for tokens in ([1], [1, -2], [1, "a"], [[], []])),
        stored([1], [1, 2], size=0),
        stored([1], [1, 2], extra_keys=[None, None]),
    ],
)
def test_a_malformed_event_is_counted_and_skipped(event):
    assert Rank().feed(event, STORE, malformed=1).on() == set(KEYS)


@pytest.mark.parametrize(
    "payload", [b"", b"\xc1", b"\x90", b"\x91" * 100_000, b"\xa1\xff"], ids=len
)
def test_a_malformed_batch_is_counted(payload):
    normaliser = Normaliser(0)
    assert (normaliser.apply(payload), normaliser.malformed) == ([], 1)


anything = st.recursive(
    st.none() | st.integers(-3, 3) | st.floats() | st.text(max_size=2) | st.binary(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=5,
)


@seeded
@given(st.integers(0, len(STORE) - 1), anything)
def test_any_value_in_any_field_leaves_the_mirror_consistent(position, value):
    normaliser, held, copy = Normaliser(0), Held(), Held()
    held.apply(normaliser.apply(batch([*STORE[:position], value, *STORE[position + 1 :]])))
    copy.apply(normaliser.snapshot())
    assert held.on() == copy.on()


paths = st.lists(st.integers(1, 2), min_size=1, max_size=4).map(tuple)


@seeded
@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["GPU", "CPU"]), paths), max_size=40))
def test_agrees_with_counting_prefixes(steps):
    def name(path):
        return int("".join(map(str, path))) if path else None

    rank, copies = Rank(), {"GPU": Counter(), "CPU": Counter()}
    for store, medium, path in steps:
        if store:
            start = len(path) - 1 if copies[medium][path[:-1]] else 0
            prefixes = [path[: end + 1] for end in range(start, len(path))]
            parent = name(path[:start])
            rank.feed(stored(map(name, prefixes), path[start:], parent, 1, medium=medium))
            copies[medium].update(prefixes)
        else:
            rank.feed(removed([name(path)], medium=medium))
            copies[medium] -= Counter([path])
        for medium, tier in (("GPU", "device"), ("CPU", "host")):
            assert rank.on(tier) == {keys(prefix, 1)[-1] for prefix in copies[medium]}


@pytest.mark.parametrize(
    ("run", "unknowable"),
    [
        # Blocks announced again without a new copy; a reset published only with the next request.
        ("int-hashes", {"chat-after-evictions", "chat-after-reset"}),
        ("byte-hashes", set()),
    ],
)
def test_real_events_predict_cached_tokens(run, unknowable):
    payloads = [row["frames"][2] for row in captured(run, "kv-frames.jsonl")]
    normaliser, held, applied, wrong = Normaliser(0), Held(), 0, set()
    for prompt in captured(run, "prompts.jsonl"):
        while prompt["last_seq_before"] is not None and applied <= prompt["last_seq_before"]:
            held.apply(normaliser.apply(payloads[applied]))
            applied += 1
        blocks = keys(prompt["token_ids"][:-1], 32, salt=prompt["cache_salt"])
        if 32 * len(list(takewhile(held.on().__contains__, blocks))) != prompt["cached_tokens"]:
            wrong.add(prompt["name"])
    assert wrong == unknowable
    assert (normaliser.malformed, normaliser.block_size) == (0, 32)


def test_a_large_cache_grows_and_is_freed_in_small_parts():
    normaliser = Rank(stored(range(100_000), range(200_000))).normaliser
    normaliser.clear()
    sizes = [len(part) for part in normaliser.litter]
    assert sum(sizes) == 200_000 and max(sizes) < 2000
