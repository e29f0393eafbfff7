"""What a client's key allows a request: its models, its place in the queue, and its tokens."""

from collections.abc import Iterable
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


def require_models(key: ClientKey, names: Iterable[object], fleet: Fleet, config: Config) -> None:
    for name in {name for name in names if name and isinstance(name, str)}:
        if not may_use(key, name, fleet, config):
            message = f"The key {key.name!r} may not use {name[:200]!r}; see /v1/models."
            raise RefusalError(403, "model_not_allowed", message)


def models_named(parsed: dict[str, Any]) -> list[object]:
    """Some engines ignore `lora_path`, so the model beside it must be allowed too."""
    adapters = parsed.get("lora_path")
    return [parsed.get("model"), *(adapters if isinstance(adapters, list) else [adapters])]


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
    one = _largest(parsed, limit_fields) or _USUAL_OUTPUT_TOKENS
    return min(one * sequences_in(parsed), _MOST_OUTPUT_TOKENS)


def require_output_limit(parsed: dict[str, Any]) -> None:
    """The router never learns what a background response has used, so it needs a bound."""
    if not _count(parsed.get("max_output_tokens")):
        message = "This key has a token limit, so a background response needs max_output_tokens."
        raise RefusalError(400, "max_output_tokens_required", message)


def sequences_in(parsed: dict[str, Any]) -> int:
    prompts = (parsed.get(name) for name in _PROMPTS)
    batches = (each for each in prompts if isinstance(each, list) and each)
    batch = max((len(each) for each in batches if isinstance(each[0], str | list)), default=1)
    return batch * (_largest(parsed, _COPIES) or 1)


def _largest(parsed: dict[str, Any], names: tuple[str, ...]) -> int:
    """Engines differ in which fields they read, so the largest counts."""
    nested = parsed.get("sampling_params")
    tables = (parsed, nested) if isinstance(nested, dict) else (parsed,)
    return max(
        (_count(table[name]) for table in tables for name in names if name in table), default=0
    )


def _count(value: Any) -> int:
    """Engines also take 5.0 and "5" for 5."""
    try:
        return max(int(float(value[:64]) if isinstance(value, str) else value), 0)
    except (TypeError, ValueError, OverflowError):
        return 0
