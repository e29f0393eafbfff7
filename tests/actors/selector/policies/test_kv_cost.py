import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.blockkeys import chain, pack_tokens
from actors.selector.policies.active_blocks import ActiveBlocks, repeated_tokens
from messages.routing import Constraints, Leg, Progress, Prompt
from tests.actors.selector.policies.pool import Pool


def keys(blocks):
    return chain(pack_tokens(blocks), 4, 0)


def blocks(*contents):
    return Prompt(tokens=16 * len(contents), counted=True, chains={16: keys(contents)})


TEN = blocks(*[1] * 10)


def busy_holder(**settings):
    """Worker 1 owes 320 tokens and keeps 20 blocks; worker 2 is idle."""
    pool = Pool("kv_cost", [0, 0], [{"near": "yes"}, {}], fed=True, **settings)
    pool.run(1, blocks(*[2] * 20))
    return pool, {"overlaps": pool.announced([128, 0])}


def test_the_worked_example():
    pool, held = busy_holder()
    terms = pool.terms(TEN, **held)
    assert (terms["prefill_blocks"], terms["decode_blocks"]) == ([22, 10], [30, 10])
    assert pool.choice(TEN, **held) == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"router_kv_overlap_score_credit": 2}, [14 + 30, 20]),
        ({"router_kv_overlap_score_credit": 9}, [0 + 30, 20]),
        ({"router_kv_overlap_score_credit_decay": 0.5}, [26 + 30, 20]),
        ({"router_prefill_load_scale": 3}, [66 + 30, 40]),
        ({"router_decode_active_request_weight": 7}, [52 + 7, 20]),
        ({"router_track_prefill_tokens": False}, [30, 10]),
    ],
)
def test_each_setting_whether_configured_or_overridden(settings, expected):
    pool, held = busy_holder(**settings)
    assert pool.costs(TEN, **held) == expected
    pool, held = busy_holder()
    assert pool.costs(TEN, overrides=settings, **held) == expected
    assert pool.costs(TEN, **held) == [52, 20]


@pytest.mark.parametrize("overrides", [{"router_temperature": -1.0}, {"no_such": 1.0}])
def test_a_bad_override_is_counted_and_falls_back(overrides):
    pool, _ = busy_holder()
    assert pool.ask(TEN, overrides=overrides).worker == 2
    assert pool.selector.placement.plugin_failures == {"kv_cost": 1}


def test_slower_tiers_earn_less_and_only_for_what_they_add():
    pool = Pool("kv_cost", [0], fed=True)
    terms = pool.terms(TEN, overlaps=pool.announced([32], [96], [160]))
    assert terms["prefill_blocks"] == [10 - 2 - 0.75 * 4 - 0.25 * 4]


def test_a_preferred_label_discounts_the_cost():
    pool, held = busy_holder()
    costs = pool.costs(TEN, constraints=Constraints(preferred_labels={"near": 3.0}), **held)
    assert costs == pytest.approx([52 * math.exp(-math.tanh(3)), 20])


def test_temperature():
    pool, held = busy_holder(router_temperature=0.5)
    assert pool.share(1, TEN, **held) == pytest.approx(1 / (1 + math.e**2), abs=0.04)
    assert pool.share(1, TEN, overrides={"router_temperature": 0.0}, **held) == 0


@pytest.mark.parametrize(("role", "absent"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_disaggregated_leg_counts_only_its_own_work(role, absent):
    leg = Leg(role=role, prefills=role == "prefill", books=False)
    terms = Pool("kv_cost", [0], role=role).terms(TEN, leg=leg)
    assert terms[f"{role}_blocks"] == [10] and f"{absent}_blocks" not in terms


@pytest.mark.parametrize(("reuse", "both", "second"), [(True, 6, 5), (False, 12, 8)])
def test_shared_blocks_count_once(reuse, both, second):
    pool = Pool("kv_cost", [0, 0], router_assume_kv_reuse=reuse)
    calls = [pool.run(1, blocks(1, 1, 1, last)) for last in (2, 3)]
    for expected in (both, second, 4):
        assert pool.terms(blocks(1, 1, 1, 4))["decode_blocks"] == [expected, 4]
        if calls:
            pool.finish(calls.pop(0))


@pytest.mark.parametrize(
    ("expected_tokens", "decay", "active"),
    [(None, None, 3 + 3), (132, None, 2 + 4 * 0.75), (20, None, 2), (132, 0.5, 2 + 4 * 0.5)],
)
def test_output_blocks_grow_and_what_is_unshared_decays(expected_tokens, decay, active):
    pool = Pool("kv_cost", [0], router_track_output_blocks=True)
    sibling = pool.run(1, blocks(1, 1))
    call = pool.run(1, blocks(1, 1, 2), expected_output_tokens=expected_tokens)
    assert call.heard[-1].progress_every == 16
    pool.tell(Progress(call.attempt, 16), Progress(call.attempt, 33, decay))
    assert pool.costs(Prompt(tokens=0), leg=Leg(prefills=False, books=False)) == [active]
    pool.finish(sibling)
    pool.finish(call)
    assert pool.costs(Prompt(tokens=0)) == [0]


_prompts = st.lists(st.integers(0, 1), max_size=7).map(keys)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.tuples(st.integers(0, 2), _prompts) | st.integers(0, 9), max_size=30), _prompts)
def test_the_tree_agrees_with_plain_sets_and_empties(steps, probe):
    tree, running = ActiveBlocks(), []
    for step in steps:
        if isinstance(step, tuple):
            running.append((*step, tree.add(*step, 1)))
        elif running:
            target, _, last = running.pop(step % len(running))
            tree.remove(target, last)
        shared = tree.shared(probe)
        for target in range(3):
            used = [key for owner, prompt, _ in running if owner == target for key in prompt]
            assert shared.get(target, 0) == len(set(used) & set(probe))
            for owner, prompt, last in running:
                if owner == target:
                    assert repeated_tokens(target, last) == sum(used.count(k) > 1 for k in prompt)
    for target, _, last in running:
        tree.remove(target, last)
    assert not tree.root.children


def test_a_long_prompt_is_one_run_again_once_its_siblings_have_left():
    tree = ActiveBlocks()
    last = tree.add(0, keys([1] * 100), 16)
    for depth in range(1, 100):
        tree.remove(0, tree.add(0, keys([1] * depth + [2]), 16))
    assert [run.tokens for run in last.upwards()] == [1600]
