"""Lets a request in: its key, its route, its key's limits, and then its body."""

from functools import partial
from time import perf_counter

import trio
from msgspec import Struct

from actors.runtime.snapshots import Published
from messages.config import ClientKey, Config
from router.apis import find_endpoint
from router.apis.body import DecodedBody
from router.gateway.accept.decode import decode_body
from router.gateway.accept.keys import CacheSecrets, Keys
from router.gateway.accept.limits import Limits
from router.gateway.request import OpenRequest
from router.http.bodies import HeldBodies
from router.http.compression import inflated
from router.http.exchange import Exchange
from router.http.wire import Headers, RefusalError
from router.process.metrics import Metrics
from router.process.threads import working_for
from router.prompts import Prompts


class Accepted(Struct, frozen=True, kw_only=True):
    """All that a plan is made from."""

    id: str
    method: str
    target: str  # the path and query that a worker gets
    headers: Headers
    body: DecodedBody
    stored_id: str | None = None  # of the response that the path names
    key: ClientKey | None = None
    cache_secrets: CacheSecrets | None = None  # as they were when its key was checked
    began: float | None = None  # these two as in `Request`
    asked_at: float | None = None

    @property
    def tenant(self) -> str:
        return self.key.name if self.key else ""


def shutting_down() -> RefusalError:
    return RefusalError(503, "shutting_down", "The router is shutting down.")


class Acceptor:
    def __init__(
        self,
        config: Published[Config],
        limits: Limits,
        bodies: HeldBodies,
        prompts: Prompts,
        metrics: Metrics,
    ) -> None:
        self.draining = False
        self._config, self._limits, self._bodies = config, limits, bodies
        self._prompts, self._metrics = prompts, metrics
        self._keys = Keys(config)

    async def accept(self, request: OpenRequest) -> Accepted:
        exchange = request.exchange
        self.identify(request)
        cache_secrets = self._keys.cache_secrets  # a reload may take the key out of later ones
        if exchange.headers.get("upgrade", "").lower() == "websocket":
            message = "The router serves no websockets; use HTTP."
            raise RefusalError(426, "websocket_not_supported", message)
        request.endpoint, stored_id = find_endpoint(exchange.method, exchange.path)
        if self.draining:
            raise shutting_down()
        if request.key:
            await self._limits.enter(request, request.key, needs_tokens=stored_id is None)
        raw = await self._read_body(exchange)
        return Accepted(
            id=request.id,
            began=request.began,
            asked_at=trio.current_time(),
            method=exchange.method,
            target=_target(exchange.path if stored_id else request.endpoint.name, exchange.query),
            headers=exchange.headers,
            body=await self._decode(request, raw),
            stored_id=stored_id,
            key=request.key,
            cache_secrets=cache_secrets,
        )

    def identify(self, request: OpenRequest) -> None:
        if key := self._keys.identify(request.exchange.headers):
            request.key = key
            working_for.set(key.name)
            request.exchange.tenant = key.name if self._config.value.has_several_keys else None

    async def _read_body(self, exchange: Exchange) -> bytes:
        body = await exchange.read_body()
        if coding := exchange.headers.pop("content-encoding", None):
            grows_to = partial(self._bodies.hold, exchange, config=self._config.value)
            return await inflated(body, coding, grows_to)
        return body

    async def _decode(self, request: OpenRequest, raw: bytes) -> DecodedBody:
        began, headers = perf_counter(), request.exchange.headers
        most, cache = self._config.value.max_json_values, self._prompts.turn_cache
        body = await decode_body(request.endpoint, headers, raw, most, cache)
        if request.endpoint.body != "none":
            self._metrics.parse_seconds.observe(perf_counter() - began)
        return body


def _target(path: str, query: str) -> str:
    if not (query.isascii() and query.isprintable()):
        raise RefusalError(400, "malformed_request", "The query must be percent-encoded.")
    return f"{path}?{query}" if query else path
