"""Keeps the cached prompts of a key with `isolate_cache` apart from everyone else's."""

import hmac

from msgspec.structs import replace

from messages.config import ClientKey
from messages.fleet import ModelPools
from router.apis import Endpoint
from router.engines import engine_for
from router.gateway.legs import Choice, Legs
from router.http.wire import RefusalError

_LONGEST_SALT = 1024


def salt_for(key: ClientKey, clients_own: object) -> str:
    """The same on every replica, and known only to those who know the key."""
    own = "" if clients_own is None else clients_own
    if not isinstance(own, str) or len(own) > _LONGEST_SALT:
        message = (
            f"With this key, 'cache_salt' must be a string of up to {_LONGEST_SALT} characters."
        )
        raise RefusalError(400, "invalid_cache_salt", message)
    text = b"warmroute cache salt\0" + own.encode(errors="surrogatepass")
    return hmac.digest(key.key.encode(), text, "sha256").hex()


def isolating(legs: Legs, pools: ModelPools, endpoint: Endpoint, salt: str) -> Legs:
    """Only the choices through engines that can keep this request apart."""
    able = [
        framework
        for framework in pools.pools
        if endpoint.body == "json"
        and engine_for(framework).isolating_fields(endpoint.name, salt) is not None
    ]

    def narrowed(choice: Choice | None) -> Choice | None:
        frameworks = tuple(f for f in able if choice and f in (choice.frameworks or able))
        return replace(choice, frameworks=frameworks) if choice and frameworks else None

    if not (choices := tuple(filter(None, map(narrowed, legs.choices)))):
        message = (
            f"This key has isolate_cache, and no engine of {pools.name!r}"
            f" can keep its cache apart on {endpoint.name}."
        )
        raise RefusalError(400, "isolation_not_supported", message)
    return replace(legs, choices=choices, encoders=narrowed(legs.encoders))
