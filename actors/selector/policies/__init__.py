"""The built-in policies. A new one is a module here and a line below."""

from actors.selector.policies import cache_aware, fastest, round_robin
from actors.selector.policy import AnyPolicyType

BUILT_IN: dict[str, AnyPolicyType] = {
    "fastest": fastest.POLICY,
    "cache_aware": cache_aware.POLICY,
    "round_robin": round_robin.POLICY,
}
