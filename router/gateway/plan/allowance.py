"""What a client's key allows a request: its models, its labels and its place in the queue."""

from collections.abc import Callable, Iterable
from itertools import filterfalse
from typing import Any

from messages.config import ClientKey, Config
from messages.fleet import Fleet
from messages.routing import Constraints
from router.gateway.accept.acceptor import Accepted
from router.gateway.plan.models import find_model, resolve_name
from router.http.wire import RefusalError


def allowed_by(key: ClientKey | None, fleet: Fleet, config: Config) -> Callable[[str], bool]:
    """An alias stands for its model, in a request and in the key's list alike."""
    if key is None or key.models is None:
        return lambda name: True
    allowed = {resolve_name(each, fleet, config) for each in key.models}
    return lambda name: resolve_name(name, fleet, config) in allowed


def require_allowed(key: ClientKey, accepted: Accepted, fleet: Fleet, config: Config) -> None:
    """A name is refused alike whether or not it is served."""
    body, fields = accepted.body, accepted.body.fields
    if body.endpoint.body == "form":
        from router.gateway.accept.multipart import boundary_of, malformed_form

        if not boundary_of(accepted.headers):  # it may name a model that the router has not seen
            raise malformed_form()
    # Some engines ignore `lora_path`, so the model beside it must be allowed too.
    adapters = fields.lora_path if isinstance(fields.lora_path, list) else [fields.lora_path]
    _require_names(key, [fields.model, *adapters], fleet, config)
    if not fields.model:
        pools, _ = find_model("", fields.lora_path, fleet, config)
        named, served = key.models or (), (pools.name, None)  # an inferred name is no alias
        if pools.name not in named and all(resolve_name(n, fleet, config) != served for n in named):
            raise _not_allowed(key, pools.name)


def _require_names(key: ClientKey, names: Iterable[object], fleet: Fleet, config: Config) -> None:
    named = {name for name in names if name and isinstance(name, str)}
    if others := named.difference(key.models or ()):  # resolving a long list would cost more
        for name in filterfalse(allowed_by(key, fleet, config), others):
            raise _not_allowed(key, name)


def _not_allowed(key: ClientKey, name: str) -> RefusalError:
    message = f"The key {key.name!r} may not use {name[:200]!r}; see /v1/models."
    return RefusalError(403, "model_not_allowed", message)


def require_open_labels(constraints: Constraints, model: str, config: Config) -> None:
    """Workers with a share of 0 are not yet for clients, so asking for them is like a pin."""
    if config.allow_pin_headers or not (settings := config.models.get(model)):
        return
    for label in constraints.required_labels:
        if settings.shares.get(label) == 0:
            message = (
                f"The label {label!r} has a share of 0; asking for it needs allow_pin_headers."
            )
            raise RefusalError(403, "label_not_allowed", message)


def place_in_queue(key: ClientKey, hints: dict[str, Any]) -> dict[str, Any]:
    """The key's settings replace what its client's headers asked for."""
    if key.priority is not None:
        hints["strict_priority"], hints["priority_jump"] = key.priority, 0.0
    if key.queue_class is not None:
        hints["queue_class"] = key.queue_class
    return hints
