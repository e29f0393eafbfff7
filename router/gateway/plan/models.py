"""Which model a name stands for, and which of them a request means."""

import time

from messages.config import Config
from messages.fleet import Fleet, ModelPools
from router.http.wire import RefusalError


def resolve_name(name: str, fleet: Fleet, config: Config) -> tuple[str, str | None]:
    """The model and the adapter that it stands for, through our aliases and the engines'."""
    return _as_served(config.aliases.get(name, name), fleet)


def _as_served(name: str, fleet: Fleet) -> tuple[str, str | None]:
    if name in fleet.models:
        return name, None
    return fleet.adapters.get(name) or (fleet.aliases.get(name, name), None)


def find_model(
    name: str, lora_path: object, fleet: Fleet, config: Config
) -> tuple[ModelPools, str | None]:
    """The pools that serve a request, and the adapter that it names. `name` may be empty."""
    adapter = lora_path if lora_path and isinstance(lora_path, str) else None
    name = config.aliases.get(name, name) if name else _unnamed(adapter, fleet)
    model, named_adapter = _as_served(name, fleet)
    if pools := fleet.models.get(model):
        return pools, named_adapter or adapter
    if not fleet.models:
        raise RefusalError(503, "no_available_workers", "No worker has reported a model yet.")
    expected = model in config.models or model in config.aliases.values()
    if expected or fleet.has_just_lost(model, time.time()):
        raise RefusalError(503, "no_available_workers", f"No worker serves {model!r} at present.")
    raise not_served(fleet, model)


def _unnamed(adapter: str | None, fleet: Fleet) -> str:
    if adapter is not None and adapter in fleet.adapters:
        return adapter
    if len(fleet.models) > 1:
        raise RefusalError(400, "model_required", "Several models are served: name one.")
    return next(iter(fleet.models), "")


def not_served(fleet: Fleet, name: str) -> RefusalError:
    message = f"The model {name[:200]!r} is not served here; /v1/models lists those that are."
    if any(w.discovered is None and not w.facts.models for w in fleet.workers.values()):
        message += " Some workers have not reported their models yet."
    return RefusalError(404, "model_not_found", message)
