"""Tokenizing that a request cannot do without, because a gRPC worker takes nothing else."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import trio

from messages.fleet import ModelPools
from router.grpc.services.pool import GrpcPool
from router.http.wire import RefusalError
from router.prompts.exact.tokens import ExactTokens
from router.prompts.turn_cache import Recall, TurnCache

if TYPE_CHECKING:
    from router.prompts.exact.local import LocalTokenizer

T = TypeVar("T")

_TOKENIZE_SECS = 60.0  # `tokenize_timeout_secs` is for requests that can be routed without


class RequiredTokens:
    def __init__(self, exact: ExactTokens, turn_cache: TurnCache, seed: int) -> None:
        self._exact, self._turn_cache, self._seed = exact, turn_cache, seed

    def pool(self, pools: ModelPools) -> GrpcPool:
        """Only of a model that `has_grpc`."""
        pool = self._exact.sources(pools).grpc
        assert pool
        return pool

    async def make(
        self, pool: GrpcPool, tenant: str, work: Callable[["LocalTokenizer", Recall, int], T]
    ) -> T:
        """`work` runs in a thread, and its last argument is the root key. Raises `RefusalError`."""
        if pool.framework is None:
            message = f"No gRPC worker for {pool.model!r} has answered yet."
            raise RefusalError(503, "no_available_workers", message)
        # While it loads, HTTP workers can serve without it.
        local = await self._exact.tokenizers.awaited(pool.model, patient=not pool.has_http)
        if isinstance(local, str):
            message = f"gRPC workers need the tokenizer of {pool.model!r}. Its state is {local}."
            raise RefusalError(503, "tokenizer_unavailable", message)
        deadline = trio.current_time() + _TOKENIZE_SECS
        try:
            with self._turn_cache.recalling(tenant) as recall:
                return await self._exact.tokenizing(deadline, work, local, recall, self._seed)
        except trio.TooSlowError:
            message = "The router has too many prompts to tokenize."
            raise RefusalError(503, "router_unavailable", message, {"retry-after": "1"}) from None
