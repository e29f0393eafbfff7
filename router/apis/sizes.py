"""What a body says of how many prompts it has, and of how much it may generate."""

from typing import Any

from router.apis.api import Endpoint

OUTPUT_LIMITS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("n_predict", "num_predict"),
)
MOST_OUTPUT_TOKENS = 2**31

_PROMPTS = ("prompt", "text", "input_ids")
_SETTINGS = ("sampling_params", "options")


def batch_size(body: dict[str, Any]) -> int:
    """The number of prompts if they are given as a list, else 0."""
    sizes = [_length(body.get(name), (str, list, dict)) for name in _PROMPTS]
    return max(*sizes, _length(body.get("messages"), (list,)))


def _length(value: object, kinds: tuple[type, ...]) -> int:
    return len(value) if isinstance(value, list) and value and isinstance(value[0], kinds) else 0


def output_limit(endpoint: Endpoint, body: dict[str, Any]) -> int | None:
    """Of one sequence, if it holds on every engine. They differ in which of several they obey."""
    table = body.get(endpoint.settings_field) if endpoint.settings_field else body
    if not isinstance(table, dict) or all(table.get(n) is None for n in endpoint.output_limits):
        return None
    limits = counts(body, OUTPUT_LIMITS)
    return min(max(limits), MOST_OUTPUT_TOKENS) if all(limits) else None  # -1 may mean no limit


def counts(body: dict[str, Any], names: tuple[str, ...]) -> list[int]:
    """The values of these settings, wherever some engine looks. An odd one gives 0."""
    found: list[int] = []
    for table in (body, *map(body.get, _SETTINGS)):
        if isinstance(table, list) and table:  # one for each prompt, and all must agree on `n`
            table = table[0]
        if isinstance(table, dict):
            found += (_count(table[name]) for name in names if table.get(name) is not None)
    return found


def _count(value: Any) -> int:
    """Engines also take 5.0 and "5" for 5."""
    try:
        return max(int(float(value[:64]) if isinstance(value, str) else value), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
