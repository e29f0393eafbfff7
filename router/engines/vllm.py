"""vLLM tells its shape through metric labels, and its publishers at /kv_event_sources."""

import math
import secrets
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from actors.probe import Asleep, ProbeFailed
from messages.fleet import EventSource, WorkerFacts
from messages.load import RankLoad
from messages.routing import TransferHint
from router.engines.client import (
    MAX_BLOCK_SIZE,
    MAX_RANKS,
    EngineClient,
    as_count,
    as_name,
    as_table,
)
from router.engines.engine import EVENT_SOCKETS, Engine
from router.engines.event_sockets import reachable
from router.engines.prometheus import Sample, by_rank, samples
from router.engines.releases import release_before
from router.engines.vllm_handoff import VllmHandoff

_UNSALTED = ("/v1/audio/", "/v2/embed", "/cohere/")
_SALTED_SINCE = {  # the oldest release known to read `cache_salt` there
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), (0, 10, 0)),
    **dict.fromkeys(("/v1/embeddings", "/pooling"), (0, 17, 0)),
    "/v1/chat/completions/batch": (0, 26, 0),
    "/v1/messages": (0, 27, 0),
    **dict.fromkeys(("/generative_scoring", "/v1/systemone", "/v1/decisions"), (0, 32, 0)),
}
_OTHERS_SALTED_SINCE = (0, 22, 0)


class Vllm(Engine):
    failing_paths = ("/health",)  # its core has died
    handoff = VllmHandoff
    extra_arguments = "vllm_xargs"
    takes_transfer_hints = restates_exactly = True
    stream_usage = "last_chunk"
    uncached_routes = ("/v1/images/",)
    render_fields = MappingProxyType({"mm_payload": "none"})  # or it sends the tensors too
    events_flag = f"--kv-events-config '{{\"enable_kv_cache_events\":true,{EVENT_SOCKETS}}}'"
    usage_flag = "--enable-prompt-tokens-details"
    cache_flag = "--enable-prefix-caching"

    def kept_of_billing(self, text: str) -> str:
        return text.partition("\n")[2]

    def takes_salt(self, path: str, given: frozenset[str], version: str | None) -> bool:
        needed = _SALTED_SINCE.get(path, _OTHERS_SALTED_SINCE)
        return not (path.startswith(_UNSALTED) or release_before(needed, version))

    def chat_from_ids(self, tokens: list[int]) -> dict[str, Any]:
        return {"kv_transfer_params": {"prompt_token_ids": tokens}, "return_token_ids": True}

    def with_hint(self, fields: Mapping[str, Any], hint: TransferHint) -> dict[str, Any]:
        source = {
            "remote_host": hint.host,
            "remote_port": hint.port,
            "kv_request_id": secrets.token_hex(16),  # not the request's id, which a client chooses
        }
        hand_off = as_table(fields.get("kv_transfer_params"))  # of a prefill leg
        return {**fields, "kv_transfer_params": hand_off | {"remote_kv_source": source}}

    async def describe(self, client: EngineClient) -> WorkerFacts:
        metrics = await client.metrics()
        publishers = _publishers(await client.first_json("/kv_event_sources"))
        # Ranks count from 0 here, also where a server holds a later part of a larger group.
        engines = sorted(_gauge(metrics, "num_requests_running") or publishers or [0])
        cache = next(iter(samples(metrics, "vllm:cache_config_info")), Sample(b"", 0))
        block_size = as_count(cache.label("block_size"), MAX_BLOCK_SIZE)
        capacity = as_count(cache.label("kv_cache_size_tokens"))
        if not capacity and block_size and (blocks := as_count(cache.label("num_gpu_blocks"))):
            capacity = as_count(blocks * block_size // len(engines))
        sources = (
            _source(rank, publishers.get(engine, {}), client.spec.url)
            for rank, engine in enumerate(engines)
        )
        release = as_table(await client.first_json("/version"))
        return WorkerFacts(
            block_size=block_size,
            kv_capacity_tokens=capacity,
            caches_prompts=cache.label("enable_prefix_caching") != "False",
            checkpoints="presumed" if _keeps_few_checkpoints(cache, len(engines)) else None,
            version=as_name(release.get("version")),
            ranks=len(engines),
            first_rank=engines[0],
            pins_by_group="rust_frontend_version" in release,
            event_sources=tuple(filter(None, sources)),
        )

    async def check_health(self, client: EngineClient, stalled: bool) -> None:
        await super().check_health(client, stalled)
        # /health passes while it sleeps, and /is_sleeping waits for the end of a long prefill.
        try:
            if not client.history.known_awake:
                await self.read_load(client)
        except Asleep:
            raise
        except ProbeFailed:
            pass  # broken metrics do not stop it from serving
        client.history.known_awake = False

    async def read_load(self, client: EngineClient) -> tuple[RankLoad, ...]:
        metrics, history = await client.metrics(), client.history
        started = samples(metrics, "process_start_time_seconds")
        history.saw_mark("start", [sample.value for sample in started])
        history.saw_work_done(list(_gauge(metrics, "prompt_tokens_total").values()))
        states = samples(metrics, "vllm:engine_sleep_state")
        history.known_awake = all(s.value for s in states if s.label("sleep_state") == "awake")
        if not history.known_awake:
            raise Asleep("the engine is asleep")
        running = _gauge(metrics, "num_requests_running")
        if not running:
            client.not_offered.setdefault("/metrics", "/metrics holds no load")
        waiting = _gauge(metrics, "num_requests_waiting")
        usage = _gauge(metrics, "kv_cache_usage_perc") or _gauge(metrics, "gpu_cache_usage_perc")
        return tuple(
            RankLoad(
                rank=rank,
                running=int(running[engine]),
                waiting=int(waiting.get(engine, 0)),
                kv_usage=min(usage.get(engine, 0.0), 1.0),
            )
            for rank, engine in enumerate(sorted(running))
        )


def _keeps_few_checkpoints(cache: Sample, ranks: int) -> bool:
    """No label names sliding windows, but they show in the blocks that a longest request needs."""
    if not cache.label("prefix_cache_retention_interval").isdigit():  # it keeps them all
        return False
    try:
        concurrency = float(cache.label("kv_cache_max_concurrency"))
        longest = int(cache.label("kv_cache_size_tokens")) / concurrency
        needed = int(cache.label("num_gpu_blocks")) / ranks / concurrency
        dense = math.ceil(longest / int(cache.label("block_size")))
    except (ValueError, ArithmeticError):
        return False
    return needed > dense + 0.5 + (ranks > 1) * dense / 100  # ranks' caches differ a little


def _gauge(metrics: bytes, name: str) -> dict[int, float]:
    return by_rank(metrics, f"vllm:{name}", "engine")


def _publishers(reply: object) -> dict[int, dict[str, object]]:
    table = as_table(reply)
    if not table:
        return {}
    return {rank: as_table(table[str(rank)]) for rank in range(MAX_RANKS) if str(rank) in table}


def _source(rank: int, publisher: dict[str, object], worker_url: str) -> EventSource | None:
    if publisher.get("publisher") != "zmq" or publisher.get("enable_kv_cache_events") is False:
        return None
    endpoint = reachable(publisher.get("endpoint"), worker_url)
    replay = reachable(publisher.get("replay_endpoint"), worker_url)
    topic = as_name(publisher.get("topic")) or ""
    return EventSource(rank, endpoint, replay, topic) if endpoint else None
