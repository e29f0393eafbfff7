"""What a client's key allows a request: its models, its place in the queue, and its tokens."""

from typing import Any

from messages.config import ClientKey, Config
from messages.fleet import Fleet
from router.http.wire import RefusalError

_USUAL_OUTPUT_TOKENS = 1024  # reserved for a request that sets no limit
_MOST_OUTPUT_TOKENS = 2**31
_COPIES = ("n", "best_of", "n_cmpl")
_PROMPTS = ("prompt", "text", "input_ids")


def may_use(key: ClientKey | None, name: str, fleet: Fleet, config: Config) -> bool:
    """An alias stands for its model, in a request and in the key's list alike."""
    if key is None or key.models is None:
        return True
    return _resolved(name, fleet, config) in (_resolved(each, fleet, config) for each in key.models)


def require_models(
    key: ClientKey, parsed: dict[str, Any], found: str, fleet: Fleet, config: Config
) -> None:
    """Some engines ignore `lora_path`, so the model beside it must be allowed too."""
    adapters = parsed.get("lora_path")
    adapters = adapters if isinstance(adapters, list) else [adapters]
    for name in {parsed.get("model") or found, *(a for a in adapters if a and isinstance(a, str))}:
        if not may_use(key, name, fleet, config):
            message = f"The key {key.name!r} may not use {name[:200]!r}; see /v1/models."
            raise RefusalError(403, "model_not_allowed", message)


def _resolved(name: str, fleet: Fleet, config: Config) -> str | tuple[str, str]:
    name = config.aliases.get(name, name)
    if name in fleet.models:
        return name
    return fleet.adapters.get(name) or fleet.aliases.get(name, name)


def place_in_queue(key: ClientKey, hints: dict[str, Any]) -> None:
    """The key's settings replace what its client's headers asked for."""
    if key.priority is not None:
        hints["strict_priority"], hints["priority_jump"] = key.priority, 0.0
    if key.queue_class is not None:
        hints["queue_class"] = key.queue_class


def output_to_reserve(parsed: dict[str, Any], limit_fields: tuple[str, ...]) -> int:
    """Engines differ in which fields they read, so the largest of each kind counts."""
    nested = parsed.get("sampling_params")
    tables = (parsed, nested) if isinstance(nested, dict) else (parsed,)

    def largest(names: tuple[str, ...]) -> int:
        values = (table.get(name) for table in tables for name in names)
        return max((each for each in values if type(each) is int and each > 0), default=0)

    prompts = (parsed.get(name) for name in _PROMPTS)
    batches = (each for each in prompts if isinstance(each, list) and each)
    batch = max((len(each) for each in batches if isinstance(each[0], str | list)), default=1)
    one = largest(limit_fields) or _USUAL_OUTPUT_TOKENS
    return min(one * (largest(_COPIES) or 1) * batch, _MOST_OUTPUT_TOKENS)
