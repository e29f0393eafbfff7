"""Sends one rank a new prompt twice: the first should be announced, and the second be a hit."""

import random
from typing import Any, NamedTuple

import msgspec

from actors.probe import ProbeFailed
from messages.config import WorkerSpec
from messages.fleet import WorkerFacts
from router.engines.api import as_table
from router.http.client import HttpClient, HttpError

_ANSWER_SECS = 30.0
_USUAL_BLOCK_SIZE = 64
_MAX_WORDS = 8192


class Trial(NamedTuple):
    rank: int
    prompt: str
    cached_tokens: int | None  # as reported for the second request


async def run_trial(client: HttpClient, spec: WorkerSpec, facts: WorkerFacts, rank: int) -> Trial:
    words = min(2 * (facts.block_size or _USUAL_BLOCK_SIZE) + 32, _MAX_WORDS)
    prompt = " ".join(str(random.randrange(100, 1000)) for _ in range(words))
    body: dict[str, Any] = {"model": facts.models[0], "prompt": prompt, "max_tokens": 1}
    headers = {"content-type": "application/json"}
    if spec.api_key:
        headers["authorization"] = f"Bearer {spec.api_key}"
    if facts.ranks > 1:
        headers["x-data-parallel-rank"] = str(rank)
        if facts.framework == "sglang":
            body["routed_dp_rank"] = rank
    url, data = f"{spec.url}/v1/completions", msgspec.json.encode(body)
    try:
        for _ in range(2):
            reply = await client.fetch(
                "POST", url, body=data, headers=headers, timeout=_ANSWER_SECS
            )
            if reply.status != 200:
                raise ProbeFailed(f"POST /v1/completions answered {reply.status}")
        usage = as_table(as_table(msgspec.json.decode(reply.body)).get("usage"))
    except (HttpError, ValueError, RecursionError) as error:
        raise ProbeFailed(f"POST /v1/completions: {error}") from None
    cached = as_table(usage.get("prompt_tokens_details")).get("cached_tokens")
    return Trial(rank, prompt, cached if isinstance(cached, int) else None)
