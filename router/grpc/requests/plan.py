"""Decides whether a model's gRPC workers can take a request, and if so has it tokenized."""

from functools import partial

from messages.config import Config
from messages.fleet import ModelPools
from messages.routing import Request
from router.apis.body import DecodedBody
from router.grpc.requests.tokenized import Tokenized, carried_kind, tokenize
from router.http.wire import RefusalError
from router.prompts import Prompts


async def tokenize_for_grpc(
    body: DecodedBody, pools: ModelPools, request: Request, config: Config, prompts: Prompts
) -> tuple[Tokenized | None, bytes]:
    """Also gives the first prompt's packed tokens. None leaves the request to HTTP workers.

    Raises `RefusalError` if the model has none of those either.
    """
    pool = prompts.required.pool(pools)
    try:
        kind = carried_kind(body.endpoint.name, body.parsed, request.adapter)
        work = partial(tokenize, kind, body.parsed, body.raw, pool, config.models.get(pool.model))
        return await prompts.required.make(pool, request.tenant, work)
    except RefusalError:
        if not pool.has_http:
            raise
        return None, b""
