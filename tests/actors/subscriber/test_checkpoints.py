"""From a hybrid model's events to the index's prediction."""

from collections import Counter
from random import Random

import msgspec
import pytest

from actors.subscriber.normaliser import Normaliser
from messages.cache import Cleared, Stored
from messages.routing import Prompt
from tests.actors.indexer.builders import columns, index_of, worker
from tests.actors.subscriber.support import Held, batch, keys, removed, stored
from tests.support.hybrid import BLOCK_SIZES, recorded


def new_index(events=()):
    index = index_of([worker(1, checkpoints="announced")])
    for event in events:
        index.apply(1, 0, event)
    return index


def predicted(index, tokens, size, tier="device"):
    prompt = Prompt(tokens=len(tokens), chains={size: keys(tokens, size=size)})
    return columns(index.match(prompt))[tier][0]


@pytest.mark.parametrize("name", BLOCK_SIZES)
def test_predictions_equal_vllms_cached_tokens_also_from_a_snapshot(name):
    normaliser, index, size = Normaliser(0), new_index(), BLOCK_SIZES[name]
    for tokens, cached, batches in recorded(name):
        assert predicted(index, tokens, size) == cached
        assert predicted(new_index(normaliser.snapshot()), tokens, size) == cached
        for event in (event for payload in batches for event in normaliser.apply(payload)):
            index.apply(1, 0, event)
    assert (normaliser.checkpoints, normaliser.malformed) == ("announced", 0)


def test_a_reader_that_knows_no_checkpoints_gets_only_full_attentions_blocks():
    class Plain(msgspec.Struct):
        type: str
        keys: list[int] = []

    normaliser, held = Normaliser(0), set()
    for payload in (payload for _, _, batches in recorded("window-evict") for payload in batches):
        sent = msgspec.msgpack.encode(normaliser.apply(payload))
        for event in msgspec.msgpack.decode(sent, type=list[Plain]):
            held ^= set(event.keys)
    assert held == {key for event in normaliser.snapshot() for key in event.keys}


class Engine:
    """vLLM's bookkeeping for any layout. A hash names a prefix; `sparse` has sizes and windows."""

    def __init__(self, full_size, *sparse):
        self.groups = [*sparse, (full_size, None)]
        self.step = max(size for size, _ in self.groups)
        self.copies = [Counter() for _ in self.groups]

    def needs(self, group, end):
        size, window = self.groups[group]
        reach = end if window is None else max(1, -(-(window - 1) // size)) * size
        return range(max(0, end - reach) + size, end + 1, size)

    def hit(self, tokens):
        for end in range((len(tokens) - 1) // self.step * self.step, 0, -self.step):
            if all(
                copies[name(tokens, at)]
                for group, copies in enumerate(self.copies)
                for at in self.needs(group, end)
            ):
                return end
        return 0

    def compute(self, tokens, start, end, checkpoints):
        for group, (size, window) in enumerate(self.groups):
            kept = {at for each in checkpoints for at in self.needs(group, each)}
            ends = range(start + size, end + 1, size)
            hashes = [name(tokens, at) for at in ends if window is None or at in kept]
            self.copies[group].update(hashes)
            kind = {None: "full_attention", 1: "mamba"}.get(window, "sliding_window")
            shape = {"kv_cache_spec_kind": kind, "kv_cache_spec_sliding_window": window}
            parent = name(tokens, start) if start else None
            yield stored(hashes, tokens[start:end], parent, size=size, group_idx=group, **shape)

    def evict(self, random):
        group = random.randrange(len(self.groups) - 1)
        held = sorted(self.copies[group].elements())
        hashes = random.sample(held, min(len(held), random.randrange(4)))
        self.copies[group].subtract(hashes)
        return removed(hashes, group_idx=group)


def name(tokens, end):
    return hash(tuple(tokens[:end])) % 2**63


@pytest.mark.parametrize(
    "layout",
    [
        (2, (2, 8), (2, 8)),
        (2, (2, 5), (2, 1), (2, 12)),
        (8, (2, 7), (1, 2), (4, 20)),
        (2, (4, 10)),
        (2, (8, 1)),
    ],
    ids=["alike", "unlike", "finer", "coarser", "coarser-mamba"],
)
@pytest.mark.parametrize("seed", range(4))
def test_any_layout_is_followed_through_branches_chunks_and_evictions(layout, seed):
    random, engine, size = Random(seed), Engine(*layout), layout[0]
    normaliser, index, held, sent = Normaliser(0), new_index(), Held(), [[]]
    hits = missed = 0
    for _ in range(120):
        earlier = random.choice(sent[-8:])
        tokens = earlier[: random.choice([60, random.randrange(60)])]
        tokens += [random.randrange(2) for _ in range(random.randrange(1, 24))]
        sent.append(tokens)
        start, step = engine.hit(tokens), engine.step
        found = predicted(index, tokens, size)
        assert found <= start
        missed += found < start
        hits += start > 0
        checkpoints = [n // step * step for n in (len(tokens) - 1, random.randrange(len(tokens)))]
        while start < (whole := len(tokens) // step * step):
            end = min(whole, start + step * random.randrange(1, 9))
            events = [engine.evict(random), *engine.compute(tokens, start, end, checkpoints)]
            held.apply(changes := normaliser.apply(batch(*events)))
            for change in changes:
                index.apply(1, 0, change)
            start = end
    assert hits > 30 and normaliser.checkpoints == "announced"
    # Inside a block of full attention, nothing shows that two prompts' windows have joined up.
    assert missed <= (6 if layout[1][0] < size else 0)


def group(index, kind, hashes=(11, 12), **fields):
    return stored(list(hashes), [1, 2, 3, 4], group_idx=index, kv_cache_spec_kind=kind, **fields)


FULL = group(1, "full_attention")


@pytest.mark.parametrize(
    ("events", "checkpoints"),
    [
        ([stored([11, 12], [1, 2, 3, 4])], None),
        ([group(0, "full_attention"), FULL], "unneeded"),
        ([group(0, "mamba", []), FULL], "announced"),
        ([FULL], "presumed"),
        ([group(0, "chunked_local_attention"), FULL], "presumed"),
        ([group(0, "sliding_window"), FULL], "presumed"),
        ([group(0, "sliding_window", size=3, kv_cache_spec_sliding_window=9), FULL], "presumed"),
        ([group(0, "mamba"), FULL, group(0, "mamba", [13], size=1)], "presumed"),
        ([group(0, "sliding_window", kv_cache_spec_sliding_window=2**40), FULL], "presumed"),
        (
            [group(0, "sliding_window", size=2**24, kv_cache_spec_sliding_window=2**26), FULL],
            "presumed",
        ),
    ],
    ids=[
        "no-groups",
        "dense",
        "mamba",
        "relayed",
        "chunked",
        "no-window",
        "odd-size",
        "fine-unit",
        "endless-window",
        "huge-block",
    ],
)
def test_it_says_whether_it_can_follow_the_layout(events, checkpoints):
    normaliser = Normaliser(0)
    normaliser.apply(batch(*events))
    assert normaliser.checkpoints == checkpoints
    normaliser.restart()
    assert normaliser.checkpoints is None


def test_an_offloaded_checkpoint_counts_on_its_own_tier():
    def offloaded(index, hashes):
        return stored(hashes, [], size=0, medium="CPU", group_idx=index)

    events = [group(0, "mamba"), FULL, offloaded(0, [12]), offloaded(1, [11, 12])]
    index = new_index(Normaliser(0).apply(batch(*events, removed([12], group_idx=0))))
    assert [predicted(index, [1, 2, 3, 4, 5], 2, tier) for tier in ("device", "host")] == [2, 4]


def test_a_drafters_lookahead_leaves_the_keys_alone():
    """Two hashes then share a key, and a block's extras may name the image after it."""
    normaliser, held = Normaliser(0), Held()
    for hashes, extras in ([11, 12], None), ([11, 13], [None, [["image", 2]]]):
        fields = {"lookahead_token_ids": [[3], [hashes[1]]], "extra_keys": extras}
        events = group(0, "mamba", hashes[1:]), group(1, "full_attention", hashes, **fields)
        held.apply(normaliser.apply(batch(*events)))
    held.apply(normaliser.apply(batch(removed([12], group_idx=0), removed([12], group_idx=1))))
    assert held.on() == set(keys([1, 2, 3, 4]))
    assert held.checkpoints[0, "device"] == {keys([1, 2, 3, 4])[1]}


def test_sparse_groups_are_bounded():
    normaliser = Normaliser(0, max_blocks=8)
    assert isinstance(normaliser.apply(batch(group(0, "mamba"), FULL))[-1], Stored)
    assert normaliser.apply(batch(group(0, "mamba", range(20, 30)))) == [Cleared(0)]
    assert normaliser.incomplete and not list(normaliser.snapshot())
