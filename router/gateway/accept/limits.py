"""Asks the limiter whether a key's limits let a request in, and tells it what the request used."""

import math
from collections.abc import Callable
from functools import partial

import trio

from actors.runtime.replies import NoAnswer, ask
from messages.address import Reply
from messages.config import ClientKey
from messages.limits import Enter, Leave, Limited, Reserve
from messages.requests import FinishedRequest
from router.gateway.request import OpenRequest
from router.http.wire import RefusalError
from router.tree import CoreAccess

_LIMITER_DEADLINE_SECS = 2.0
_LATE_LEAVE_SECS = 0.1

_Question = Callable[[Reply[Limited | None]], Enter | Reserve]


class Limits:
    def __init__(self, core: CoreAccess) -> None:
        self._core = core

    async def enter(self, request: OpenRequest, key: ClientKey, *, needs_tokens: bool) -> None:
        """Whatever comes of it, `leave` must follow."""
        if key.requests_per_second or key.max_concurrent_requests or key.tokens_per_minute:
            request.ticket = ticket = next(self._core.caller.ids)
            await self._require(partial(Enter, ticket, key.name, needs_tokens=needs_tokens))

    async def reserve_tokens(self, request: OpenRequest) -> None:
        key, meter = request.key, request.meter
        if key and key.tokens_per_minute and meter and request.ticket is not None:
            await self._require(partial(Reserve, request.ticket, key.name, meter.reservation))

    def leave(self, request: OpenRequest, finished: FinishedRequest | None) -> None:
        if request.key and request.ticket is not None:
            tokens = request.meter.charge(finished) if request.meter and finished else 0
            self._core.limiter.deliver(Leave(request.ticket, request.key.name, tokens))

    async def _require(self, question: _Question) -> None:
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
