"""Sends one rank a new prompt twice: the first should be announced, and the second be a hit."""

import random
from typing import Any, NamedTuple

from messages.config import WorkerSpec
from messages.fleet import WorkerFacts
from router.engines import engine_for
from router.engines.client import EngineClient, as_table
from router.http.client import HttpClient

ANSWER_SECS = 30.0
_USUAL_BLOCK_SIZE = 64
_MAX_WORDS = 8192


class Trial(NamedTuple):
    rank: int
    prompt: str
    cached_tokens: int | None  # as reported for the second request
    tokens: bytes = b""  # packed, in place of `prompt`


def trial_length(facts: WorkerFacts) -> int:
    return min(2 * (facts.block_size or _USUAL_BLOCK_SIZE) + 32, _MAX_WORDS)


async def run_trial(client: HttpClient, spec: WorkerSpec, facts: WorkerFacts, rank: int) -> Trial:
    prompt = " ".join(str(random.randrange(100, 1000)) for _ in range(trial_length(facts)))
    body: dict[str, Any] = {"model": facts.models[0], "prompt": prompt, "max_tokens": 1}
    headers = {}
    if facts.ranks > 1:
        headers["x-data-parallel-rank"] = str(facts.pin(rank))
        body |= engine_for(facts.framework).rank_fields(rank)
    api = EngineClient(client, spec, ANSWER_SECS, headers)
    for _ in range(2):
        usage = as_table(as_table(await api.post_json("/v1/completions", body)).get("usage"))
    cached = as_table(usage.get("prompt_tokens_details")).get("cached_tokens")
    return Trial(rank, prompt, cached if isinstance(cached, int) else None)
