"""Decides whether a model's gRPC workers can take a request, and if so has it tokenized."""

from functools import partial
from typing import Any, NamedTuple

from messages.config import ClientKey, Config
from messages.fleet import ModelPools
from messages.routing import Constraints
from router.apis import Endpoint
from router.gateway.plan.legs import narrowed
from router.grpc.requests.tokenized import Tokenized, carried_kind, tokenize
from router.http.wire import RefusalError
from router.prompts import Prompts


class ForGrpc(NamedTuple):
    tokenized: Tokenized | None  # None leaves the request to HTTP workers
    tokens: bytes  # of its first prompt, packed
    constraints: Constraints | None


async def plan_for_grpc(
    endpoint: Endpoint,
    body: dict[str, Any],
    original: bytes,
    pools: ModelPools,
    adapter: str | None,
    key: ClientKey | None,
    constraints: Constraints | None,
    config: Config,
    prompts: Prompts,
) -> ForGrpc:
    """Raises `RefusalError` if they cannot, and the model has no HTTP worker."""
    pool = prompts.required.pool(pools)
    try:
        kind = carried_kind(endpoint.name, body, adapter)
        work = partial(tokenize, kind, body, original, pool, config.models.get(pool.model))
        tokenized, tokens = await prompts.required.make(pool, key.name if key else "", work)
    except RefusalError:
        if not pool.has_http:
            raise
        return ForGrpc(None, b"", constraints)
    if tokenized.workers is not None:
        constraints = narrowed(constraints, tokenized.workers)
    return ForGrpc(tokenized, tokens, constraints)
