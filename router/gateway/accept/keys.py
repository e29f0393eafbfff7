"""Clients' keys: who is asking, and whether that key's limits let the request in."""

import hashlib
import math
import secrets
from collections.abc import Callable
from functools import partial

import trio

from actors.runtime.replies import NoAnswer, ask
from messages.address import Reply
from messages.config import ClientKey, Config
from messages.limits import Enter, Leave, Limited, Reserve
from router.gateway.plan.isolation import CacheSecrets
from router.http.wire import Headers, RefusalError
from router.tree import CoreAccess

_LIMITER_DEADLINE_SECS = 2.0
_LATE_LEAVE_SECS = 0.1

_Question = Callable[[Reply[Limited | None]], Enter | Reserve]


class Keys:
    def __init__(self, core: CoreAccess) -> None:
        self._core = core
        self._salt = secrets.token_bytes(32)
        self._configure(core.config.value)

    def identify(self, headers: Headers) -> ClientKey | None:
        """None if the router takes no keys. Otherwise the key leaves `headers` for good."""
        if self._config is not self._core.config.value:
            self._configure(self._core.config.value)
        if not self._by_digest:
            return None
        scheme, _, token = headers.pop("authorization", "").partition(" ")
        bearer = token.strip() if scheme.lower() == "bearer" else ""
        for given in (bearer, headers.pop("x-api-key", "")):
            if key := self._by_digest.get(self._digest(given.encode("latin-1"))):
                return key
        message = "Send a valid key as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise RefusalError(401, "invalid_api_key", message, {"www-authenticate": "Bearer"})

    def ticket(self, key: ClientKey) -> Leave | None:
        """For a key with limits: `enter` with this, and always `leave` with it."""
        if key.requests_per_second or key.max_concurrent_requests or key.tokens_per_minute:
            return Leave(next(self._core.caller.ids), key.name)
        return None

    async def enter(self, ticket: Leave, *, needs_tokens: bool) -> None:
        await self._claim(partial(Enter, ticket.ticket, ticket.key_name, needs_tokens=needs_tokens))

    async def reserve(self, ticket: Leave, tokens: int) -> None:
        await self._claim(partial(Reserve, ticket.ticket, ticket.key_name, tokens))

    def leave(self, ticket: Leave, tokens: int) -> None:
        self._core.limiter.deliver(Leave(ticket.ticket, ticket.key_name, tokens))

    async def _claim(self, question: _Question) -> None:
        limited, config = await self._ask_limiter(question), self._core.config.value
        is_full = limited and limited.code != "rate_limit_exceeded"
        if is_full and (config.gateway_processes > 1 or config.cluster):
            # The client may have seen a request end before another process has reported that.
            await trio.sleep(_LATE_LEAVE_SECS)
            limited = await self._ask_limiter(question)
        if limited:
            pause = str(math.ceil(min(limited.retry_after_secs, 86400)))
            raise RefusalError(429, limited.code, limited.message, {"retry-after": pause})

    async def _ask_limiter(self, question: _Question) -> Limited | None:
        try:
            return await ask(self._core.limiter, question, _LIMITER_DEADLINE_SECS)
        except NoAnswer:
            message = "The router's limiter is not answering."
            raise RefusalError(503, "router_unavailable", message) from None

    def _configure(self, config: Config) -> None:
        self._config = config
        self._by_digest = {
            self._digest(secret.encode()): key for key in config.keys for secret in key.secrets
        }
        self.cache_secrets = CacheSecrets(config)

    def _digest(self, key: bytes) -> bytes:
        # Only salted digests are compared, so the time taken says nothing of any key's bytes.
        return hashlib.blake2b(key, key=self._salt).digest()
