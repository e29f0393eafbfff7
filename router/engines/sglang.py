"""SGLang tells its shape at /server_info. Its /health generates a token, so /ready comes first."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from messages.config import Role
from messages.fleet import EventSource, WorkerFacts
from messages.load import RankLoad
from router.engines.client import (
    MAX_BLOCK_SIZE,
    MAX_PORT,
    MAX_RANKS,
    EngineClient,
    NotOffered,
    as_amount,
    as_count,
    as_name,
    as_table,
    as_tables,
)
from router.engines.engine import EVENT_SOCKETS, Engine
from router.engines.event_sockets import reachable
from router.engines.prometheus import by_rank
from router.engines.releases import release_before
from router.engines.sglang_chat import SglangChat
from router.engines.sglang_handoff import SglangHandoff

_GENERATING_CHECK_SECS = 25.0  # /health gives its scheduler 20 s
_ROLES: dict[str | None, Role] = {"prefill": "prefill", "decode": "decode"}
_PAIRS_SINCE = {"/v1/responses": (0, 5, 20), "/v1/messages": (0, 5, 22)}
_SALTED_SINCE = {  # the oldest release known to read `cache_salt` there
    **dict.fromkeys(("/v1/chat/completions", "/v1/completions", "/v1/responses"), (0, 5, 9)),
    "/invocations": (0, 5, 9),
    "/generate": (0, 5, 19),
    "/v1/messages": (1, 0, 1),
}


class Sglang(Engine):
    health_paths = ("/ready", "/health")
    failing_paths = ("/health",)  # its scheduler is stuck
    details_required = True  # a prefill worker must not be taken for a regular one
    misreported_errors = (  # `response.failed` calls every error a server_error
        (b"exceeds the maximum allowed length", 400),
        (b"maximum context length", 400),
        (b"is longer than the model's context length", 400),
        (b"queue is full", 503),
    )
    prefixes_adapters = reads_shared_store = True
    decodes_alone = False
    chat_format = SglangChat()
    handoff = SglangHandoff
    calls_encoders = health_generates = restates_exactly = True
    detokenized_field = "text"
    mirrors_reasoning = True
    stream_usage = "last_chunk"
    partly_counted_routes = ("/v1/rerank",)
    trusts_media_ids = False
    uncached_routes = ("/v1/images/",)
    id_field = "rid"  # it refuses the id of an attempt that it is still aborting
    events_flag = f"--kv-events-config '{{{EVENT_SOCKETS}}}'"
    usage_flag = "--enable-cache-report"
    load_flag = "--enable-metrics"
    cache_remedy = "Drop the engine's --disable-radix-cache."

    def rank_fields(self, rank: int) -> dict[str, Any]:
        return {"routed_dp_rank": rank, "data_parallel_rank": rank}  # its new name, and its old

    def takes_salt(self, path: str, given: frozenset[str], version: str | None) -> bool:
        if path == "/invocations" and given.isdisjoint(("messages", "prompt")):  # an embedding
            return False
        return path in _SALTED_SINCE and not release_before(_SALTED_SINCE[path], version)

    def cannot_hand_over(self, path: str, facts: WorkerFacts) -> str | None:
        if (needed := _PAIRS_SINCE.get(path)) and (old := release_before(needed, facts.version)):
            since = ".".join(map(str, needed))
            return f"SGLang {old} cannot split {path} between workers; that needs {since}."
        return None

    async def describe(self, client: EngineClient) -> WorkerFacts:
        info = as_table(await client.first_json("/server_info", "/get_server_info"))
        # It draws a seed at each start, unless it is given one. Newer releases also time the start.
        took = as_amount(as_table(info.get("startup_time")).get("scheduler_e2e"))
        client.history.saw_mark("start", took or as_count(info.get("random_seed")))
        events = as_table(info.get("kv_events"))
        replicas = (as_count(info.get("dp_size")) or 1) * (as_count(info.get("attn_dp_size")) or 1)
        ranks = as_count(events.get("dp_size") or replicas, MAX_RANKS) or 1
        role = _ROLES.get(as_name(info.get("disaggregation_mode")))
        bootstrap_port = as_count(info.get("disaggregation_bootstrap_port"), MAX_PORT)
        return WorkerFacts(
            block_size=as_count(events.get("block_size") or info.get("page_size"), MAX_BLOCK_SIZE),
            kv_capacity_tokens=as_count(info.get("max_total_num_tokens")),
            caches_prompts=info.get("disable_radix_cache") is not True,
            checkpoints="presumed" if _is_hybrid(info) else None,
            version=as_name(info.get("version")),
            ranks=ranks,
            event_sources=tuple(_sources(events, ranks, client.spec.url)),
            role="encode" if info.get("encoder_only") is True else role,
            bootstrap_port=bootstrap_port if role == "prefill" else None,
        )

    async def check_health(self, client: EngineClient, stalled: bool) -> None:
        # /ready is only a flag. After /health fails, it says 503 until /health passes.
        if not client.history.stuck:
            await super().check_health(client, stalled)
        if stalled or client.history.stuck:
            client.history.stuck = True
            client.timeout = max(client.timeout, _GENERATING_CHECK_SECS)
            with suppress(NotOffered):
                await self._ask_health(client, "/health")
            client.history.stuck = False

    async def read_load(self, client: EngineClient) -> tuple[RankLoad, ...]:
        reply = await client.first_json("/v1/loads?include=core", "/get_load")
        if reply is None:
            if not (reported := _from_metrics(await client.metrics())):
                client.not_offered.setdefault("/metrics", "/metrics holds no load")
            return reported
        rows = as_tables(reply.get("loads") if isinstance(reply, dict) else reply, MAX_RANKS)
        loads = {load.rank: load for load in map(_from_row, rows)}
        return tuple(loads[rank] for rank in sorted(loads))


def _is_hybrid(info: dict[str, Any]) -> bool:
    memory = (
        as_table(each.get("memory_usage")) for each in as_tables(info.get("internal_states"), 1)
    )
    has_windows = any(each.get("token_capacity_swa") for each in memory)
    return has_windows or info.get("uses_mamba_radix_cache") is True


def _sources(events: dict[str, Any], ranks: int, worker_url: str) -> Iterator[EventSource]:
    def endpoint(port_key: str, rank: int) -> str | None:
        host, base = as_name(events.get("endpoint_host")), as_count(events.get(port_key))
        return reachable(f"tcp://{host}:{base + rank}", worker_url) if host and base else None

    topic = as_name(events.get("topic")) or ""
    for rank in range(ranks if events.get("publisher") == "zmq" else 0):
        if live := endpoint("endpoint_port_base", rank):
            yield EventSource(rank, live, endpoint("replay_endpoint_port_base", rank), topic)


def _from_row(row: dict[str, Any]) -> RankLoad:
    def whole(key: str) -> int:
        return int(as_amount(row.get(key)))

    waiting = whole("num_waiting_reqs")
    queued_tokens = max(whole("num_total_tokens") - whole("num_used_tokens"), 0)
    return RankLoad(
        rank=as_count(row.get("dp_rank"), MAX_RANKS - 1) or 0,
        # The older /get_load counts the waiting among `num_reqs`.
        running=whole("num_running_reqs") or max(whole("num_reqs") - waiting, 0),
        waiting=waiting,
        waiting_tokens=whole("num_waiting_uncached_tokens") or queued_tokens,
        kv_usage=as_amount(row.get("token_usage"), 1.0),
        tokens_per_second=as_amount(row.get("gen_throughput")),
    )


def _from_metrics(metrics: bytes) -> tuple[RankLoad, ...]:
    running, waiting, usage, speed = (
        by_rank(metrics, f"sglang:{name}", "dp_rank")
        for name in ("num_running_reqs", "num_queue_reqs", "token_usage", "gen_throughput")
    )
    return tuple(
        RankLoad(
            rank=rank,
            running=int(running[rank]),
            waiting=int(waiting.get(rank, 0)),
            kv_usage=min(usage.get(rank, 0.0), 1.0),
            tokens_per_second=speed.get(rank, 0.0),
        )
        for rank in sorted(running)
    )
