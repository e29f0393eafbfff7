import math

import pytest

from actors.selector import check_policies, reads_cache
from actors.selector.catalogue import policy_name
from actors.selector.policies import BUILT_IN
from messages.config import Config, ModelSettings
from messages.routing import Prompt
from tests.actors.selector.policies.pool import Pool


def test_a_role_outranks_a_model_which_outranks_the_global_policy():
    own = ModelSettings(policy="kv_cost", prefill_policy="prefix_hash")
    config = Config(prefill_policy="random", decode_policy="least_load", models={"m": own})
    names = {
        model: [policy_name(config, model, role) for role in ("regular", "prefill", "decode")]
        for model in ("m", "other")
    }
    assert names == {
        "m": ["kv_cost", "prefix_hash", "least_load"],
        "other": ["fastest", "random", "least_load"],
    }


def test_a_models_settings_override_the_global_ones():
    pool, prompt = Pool("cache_aware", [1, 0], cache_threshold=0.9), Prompt(tokens=100)
    assert pool.choice(prompt, [50, 0]) == 2
    own = ModelSettings(policy_settings={"cache_threshold": 0.1})
    pool.config = Config(
        policy="cache_aware", policy_settings={"cache_threshold": 0.9}, models={"m": own}
    )
    assert pool.choice(prompt, [50, 0]) == 1


def test_which_policies_read_the_cache():
    readers = {name for name in BUILT_IN if reads_cache(Config(policy=name), "m")}
    assert readers == {"fastest", "cache_aware", "cache_aware_length", "kv_cost"}
    assert reads_cache(Config(policy="random", prefill_policy="kv_cost"), "m")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("cache_threshold", 1.1),
        ("balance_rel_threshold", 0.9),
        ("overload_token_usage_threshold", math.nan),
        ("balance_token_usage_threshold", math.inf),
        ("selection_temperature", -1),
        ("chars_per_token", 0),
        ("long_pool_max_load", 0),
        ("least_load_default_throughput", 0),
        ("prefix_hash_load_factor", 0.5),
        ("router_host_cache_hit_weight", 2),
        ("router_temperature", math.nan),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=f"policy_settings.{name}"):
        check_policies(Config(policy_settings={name: value}))


def test_an_unknown_policy_gets_a_suggestion():
    with pytest.raises(ValueError, match="did you mean 'least_load'"):
        check_policies(Config(models={"m": ModelSettings(decode_policy="least-load")}))


@pytest.mark.parametrize("policy", BUILT_IN)
def test_an_empty_prompt_is_routed(policy):
    assert Pool(policy, [1, 0]).choice(Prompt(tokens=0)) in (1, 2)
