"""Decides whether a model's gRPC workers can take a request, and if so has it tokenized."""

from typing import TYPE_CHECKING

import trio
from cachetools import FIFOCache

from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings
from messages.fleet import ModelPools
from router.apis.body import DecodedBody
from router.grpc.requests.carried import carried_kind
from router.grpc.requests.tokenized import Tokenized, Tokenizing
from router.grpc.services.pool import GrpcPool, grpc_pool
from router.http.wire import RefusalError
from router.prompts import Prompts

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_LOAD_SECS = 30.0
_TOKENIZE_SECS = 60.0  # `tokenize_timeout_secs` is for requests that can be routed without
_MAX_MODELS = 1024


class GrpcPreparer:
    def __init__(self, config: Published[Config], prompts: Prompts) -> None:
        self._config, self._prompts = config, prompts
        self._pools = FIFOCache[str, GrpcPool](_MAX_MODELS)

    async def prepare(
        self, body: DecodedBody, pools: ModelPools, adapter: str | None
    ) -> tuple[Tokenized | None, list[bytes]]:
        """Also gives the first prompt's tokens, in pieces. None leaves the request to HTTP workers.

        Raises `RefusalError` if the model has none of those either.
        """
        if (pool := self._pools.get(pools.name)) is None or pool.pools is not pools:
            pool = self._pools[pools.name] = grpc_pool(pools)
        try:
            return await self._tokenize(body, pool, adapter)
        except RefusalError:
            if not pool.has_http:
                raise
            return None, []

    async def _tokenize(
        self, body: DecodedBody, pool: GrpcPool, adapter: str | None
    ) -> tuple[Tokenized, list[bytes]]:
        kind, model = carried_kind(body, adapter), pool.pools.name
        if pool.framework is None:
            message = f"No gRPC worker for {model!r} has answered yet."
            raise RefusalError(503, "no_available_workers", message)
        local = await self._tokenizer(model, patient=not pool.has_http)
        settings = self._config.value.models.get(model) or ModelSettings()
        deadline = trio.current_time() + _TOKENIZE_SECS
        try:
            with self._prompts.turn_cache.memo() as memo:
                work = Tokenizing(kind, pool, pool.framework, settings, local, memo).run
                return await self._prompts.exact.tokenizing(deadline, work, body)
        except trio.TooSlowError:
            message = "The router has too many prompts to tokenize."
            raise RefusalError(503, "router_unavailable", message, {"retry-after": "1"}) from None

    async def _tokenizer(self, model: str, patient: bool) -> "LocalTokenizer":
        """Only a `patient` request waits while it loads."""
        tokenizers, deadline = self._prompts.exact.tokenizers, trio.current_time() + _LOAD_SECS
        while not (local := tokenizers.get(model)):
            state = tokenizers.status().get(model, "loading")
            if state != "loading" or not patient or trio.current_time() > deadline:
                message = f"gRPC workers need the tokenizer of {model!r}. Its state is {state}."
                raise RefusalError(503, "tokenizer_unavailable", message)
            await trio.sleep(0.05)
        return local
