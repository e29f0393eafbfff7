"""What a client's key allows a request: its models, and its place in the queue."""

from collections.abc import Iterable
from typing import Any

from messages.config import ClientKey, Config
from messages.fleet import Fleet
from router.http.wire import RefusalError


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
