"""Finds out whether an engine that has long shown no progress still computes."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec
import trio

from actors.probe import ProbeFailed, Pulse
from router.engines.client import Declined, EngineClient, NotOffered
from router.engines.prometheus import Sample, samples

Question = Callable[[], Awaitable[object]]

TRIAL_SECS = 10.0

# One of these changes with every step. During a long prefill, only the last does.
_SIGNS = ("vllm:generation_tokens_total", "vllm:prompt_tokens_total", "vllm:kv_cache_usage_perc")
_SMALLEST_REQUESTS: dict[str, dict[str, object]] = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
    "/v1/embeddings": {"input": "Hi"},
}


async def _is_answered(trial: Question) -> bool:
    """An error is an answer too: health checks and the breaker judge those."""
    with trio.move_on_after(TRIAL_SECS) as waiting, suppress(ProbeFailed):
        await trial()
    return not waiting.cancelled_caught


async def pulse_of_check(generating_check: Question) -> Pulse:
    """For an engine whose costly health check passes on any step's end."""
    return "alive" if await _is_answered(generating_check) else "stopped"


async def pulse_of(trial: Question, read_signs: Question) -> Pulse:
    """A trial may only be queued, so what changes meanwhile counts too. Empty signs are none."""
    before = await _if_told(read_signs)
    if await _is_answered(trial):
        return "alive"
    if not (before and (after := await _if_told(read_signs))):
        return "unknown"
    return "stopped" if after == before else "alive"


async def _if_told(question: Question) -> object:
    with suppress(ProbeFailed):
        return await question()
    return None


async def signs_of_work(client: EngineClient) -> list[Sample]:
    metrics = await client.metrics()
    return [sample for name in _SIGNS for sample in samples(metrics, name)]


async def ask_its_core(client: EngineClient, framework: str, model: str) -> bytes:
    """`client` must be more patient than `TRIAL_SECS`."""
    if framework == "llamacpp":
        with suppress(NotOffered):
            # Answered between two steps. A prompt would take some chat's slot, and its cache.
            return await client.get("/slots")
    for path, fields in _SMALLEST_REQUESTS.items():
        with suppress(NotOffered, Declined):
            return await client.post(path, msgspec.json.encode({"model": model, **fields}))
    return b""
