"""Decides whether a model's gRPC workers can take a request, and if so has it tokenized."""

from typing import TYPE_CHECKING, NamedTuple

import trio
from cachetools import FIFOCache

from actors.runtime.snapshots import Published
from messages.config import Config, ModelSettings
from messages.fleet import ModelPools, Worker
from router.apis.body import DecodedBody
from router.grpc.requests.carried import Kind, carried_kind
from router.grpc.requests.own_tokenizer import OwnTokenizer
from router.grpc.requests.tokenized import Tokenized, Tokenizing
from router.grpc.services.pool import GrpcPool, grpc_pool
from router.http.wire import RefusalError
from router.prompts import Prompts

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

_LOAD_SECS = 30.0
_TOKENIZE_SECS = 60.0  # `tokenize_timeout_secs` is for requests that can be routed without
_MAX_POOLS = 2048


class Prepared(NamedTuple):
    """A request in the tokens of each of its model's tokenizers. Most models have one."""

    by_tokenizer: dict[str | None, Tokenized]  # by checksum; None is a configured one, for all
    workers: frozenset[int] | None  # those that can take it, unless all can

    def for_worker(self, worker: Worker) -> Tokenized | None:
        tokens, known = worker.facts.tokens, self.by_tokenizer
        return known.get(None) or known.get(tokens.tokenizer) if tokens else None


class GrpcPreparer:
    def __init__(self, config: Published[Config], prompts: Prompts) -> None:
        self._config, self._prompts = config, prompts
        self._pools = FIFOCache[tuple[str, str | None], GrpcPool](_MAX_POOLS)

    async def prepare(
        self, body: DecodedBody, pools: ModelPools, adapter: str | None, begun: str = ""
    ) -> tuple[Prepared | None, list[bytes]]:
        """Also gives the first prompt's tokens, in pieces. None leaves the request to HTTP workers.

        Raises `RefusalError` if the model has none of those either. `begun` is what another worker
        has written of a chat's answer.
        """
        everyone = self._pool(pools, None)
        try:
            return await self._for_each_tokenizer(
                body, carried_kind(body, adapter), everyone, begun
            )
        except RefusalError:
            if not everyone.has_http:
                raise
            return None, []

    def tokenizer_of(self, worker: Worker, pools: ModelPools) -> OwnTokenizer:
        """Raises `KeyError` if it is not loaded."""
        loaded, tokens = self._prompts.exact.tokenizers.loaded(pools.name), worker.facts.tokens
        local = loaded.get(None) or loaded[tokens.tokenizer if tokens else None]
        return OwnTokenizer(local, worker.facts.framework)

    def _pool(self, pools: ModelPools, tokenizer: str | None) -> GrpcPool:
        if (pool := self._pools.get((pools.name, tokenizer))) is None or pool.pools is not pools:
            pool = self._pools[pools.name, tokenizer] = grpc_pool(pools, tokenizer)
        return pool

    async def _for_each_tokenizer(
        self, body: DecodedBody, kind: Kind, everyone: GrpcPool, begun: str
    ) -> tuple[Prepared, list[bytes]]:
        """A request is routed by the commonest tokenizer that takes it."""
        if everyone.framework is None:
            raise _none_answered(everyone)
        loaded, found, able = await self._tokenizers(everyone), {}, frozenset[int]()
        first: list[bytes] = []
        for number, (checksum, local) in enumerate(loaded.items(), 1):
            pool = self._pool(everyone.pools, checksum)
            try:
                found[checksum], pieces = await self._tokenize(body, kind, pool, local, begun)
            except RefusalError:
                if number == len(loaded) and not found:
                    raise
            else:
                first, its_own = first or pieces, found[checksum].workers or pool.workers
                able = able | its_own if able else its_own
        return Prepared(found, able if len(able) < len(everyone.workers) else None), first

    async def _tokenize(
        self, body: DecodedBody, kind: Kind, pool: GrpcPool, local: "LocalTokenizer", begun: str
    ) -> tuple[Tokenized, list[bytes]]:
        if pool.framework is None:  # the workers that had this tokenizer have just gone
            raise _none_answered(pool)
        settings = self._config.value.models.get(pool.pools.name) or ModelSettings()
        deadline = trio.current_time() + _TOKENIZE_SECS
        try:
            with self._prompts.turn_cache.memo() as memo:
                work = Tokenizing(kind, pool, pool.framework, settings, local, memo, begun).run
                return await self._prompts.exact.tokenizing(deadline, work, body)
        except trio.TooSlowError:
            message = "The router has too many prompts to tokenize."
            raise RefusalError(503, "router_unavailable", message, {"retry-after": "1"}) from None

    async def _tokenizers(self, pool: GrpcPool) -> "dict[str | None, LocalTokenizer]":
        """A request waits for the first to load, unless an HTTP worker can take it."""
        tokenizers, deadline = self._prompts.exact.tokenizers, trio.current_time() + _LOAD_SECS
        while not (loaded := tokenizers.loaded(model := pool.pools.name)):
            if pool.has_http or tokenizers.have_failed(model) or trio.current_time() > deadline:
                state = tokenizers.status().get(model, "loading")
                message = f"gRPC workers need the tokenizer of {model!r}. Its state is {state}."
                raise RefusalError(503, "tokenizer_unavailable", message)
            await trio.sleep(0.05)
        return loaded


def _none_answered(pool: GrpcPool) -> RefusalError:
    message = f"No gRPC worker for {pool.pools.name!r} has answered yet."
    return RefusalError(503, "no_available_workers", message)
