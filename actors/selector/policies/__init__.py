"""The built-in policies. A new one is a module here and a line below."""

from actors.selector.policies import (
    cache_aware,
    cache_aware_length,
    fastest,
    hashing,
    kv_cost,
    least_load,
    round_robin,
)
from actors.selector.policy import AnyPolicyType, Policy, PolicyType, Sampled, Settings

BUILT_IN: dict[str, AnyPolicyType] = {
    "fastest": fastest.POLICY,
    "cache_aware": cache_aware.POLICY,
    "cache_aware_length": cache_aware_length.POLICY,
    "kv_cost": kv_cost.POLICY,
    "least_load": least_load.POLICY,
    "power_of_two": least_load.POWER_OF_TWO,
    "consistent_hashing": hashing.CONSISTENT_HASHING,
    "prefix_hash": hashing.PREFIX_HASH,
    "round_robin": round_robin.POLICY,
    "random": PolicyType(Settings, lambda settings: Policy(picker=Sampled())),
}
