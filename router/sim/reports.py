"""What an engine says about itself: its models, its load and where its events are."""

from typing import Any

from router.sim.publisher import HIGH_WATER_MARK, Publisher
from router.sim.scheduler import Scheduler
from router.sim.settings import EngineSettings

VERSIONS = {"vllm": "0.32.0", "sglang": "1.0.1"}


def report(
    path: str,
    settings: EngineSettings,
    ranks: list[Scheduler],
    publishers: list[Publisher],
    started_at: float,
) -> Any:
    """The answer to a GET: text, JSON, or None where this framework has no such route."""
    match settings.framework, path:
        case (_, "/health" | "/health_generate") | ("sglang", "/ready"):
            return ""
        case _, "/v1/models":
            return {"object": "list", "data": _model_cards(settings, ranks[0].max_context)}
        case "vllm", "/version":
            return {"version": VERSIONS["vllm"]}
        case "vllm", "/metrics":
            return _vllm_metrics(settings, ranks, started_at)
        case "vllm", "/kv_event_sources":
            return {str(rank): _source(settings, each) for rank, each in enumerate(publishers)}
        case "sglang", "/server_info" | "/get_server_info":
            seed = {"random_seed": int(started_at * 1e6) % 2**30}
            return _server_info(settings, ranks[0].max_context, publishers) | seed
        case "sglang", "/v1/loads":
            return {"loads": [_load(rank, scheduler) for rank, scheduler in enumerate(ranks)]}
    return None


def _model_cards(settings: EngineSettings, max_context: int) -> list[dict[str, Any]]:
    common = {"object": "model", "created": 0, "owned_by": settings.framework}
    base = {"id": settings.model, **common, "root": settings.model, "parent": None}
    return [base | {"max_model_len": max_context}] + [
        {"id": name, **common, "root": f"adapters/{name}", "parent": settings.model}
        for name in settings.adapters
    ]


def _source(settings: EngineSettings, publisher: Publisher) -> dict[str, Any]:
    return {
        "enable_kv_cache_events": True,
        "publisher": "zmq",
        "endpoint": f"tcp://*:{publisher.port}",
        "replay_endpoint": f"tcp://*:{publisher.replay_port}",
        "buffer_steps": settings.replay_batches,
        "hwm": HIGH_WATER_MARK,
        "topic": "",
    }


def _server_info(
    settings: EngineSettings, capacity: int, publishers: list[Publisher]
) -> dict[str, Any]:
    window_capacity = capacity if settings.layers == "sliding_window" else None
    events = publishers and {
        "publisher": "zmq",
        "endpoint_host": "*",
        "endpoint_port_base": publishers[0].port,
        "replay_endpoint_port_base": publishers[0].replay_port,
        "topic": "",
        "block_size": settings.block_size,
        "dp_size": settings.ranks,
    }
    return {
        "version": VERSIONS["sglang"],
        "model_path": settings.model,
        "served_model_name": settings.model,
        "page_size": settings.block_size,
        "max_total_num_tokens": capacity,
        "dp_size": settings.ranks,
        "disaggregation_mode": settings.role if settings.role in ("prefill", "decode") else "null",
        "disaggregation_bootstrap_port": settings.bootstrap_port,
        "encoder_only": settings.role == "encode",
        "kv_events": events or None,
        "uses_mamba_radix_cache": settings.layers == "mamba",
        "internal_states": [{"memory_usage": {"token_capacity_swa": window_capacity}}],
    }


def _usage(scheduler: Scheduler) -> float:
    return scheduler.cache.in_use / scheduler.cache.capacity


def _load(rank: int, scheduler: Scheduler) -> dict[str, Any]:
    used = scheduler.cache.in_use * scheduler.settings.block_size
    return {
        "dp_rank": rank,
        "num_running_reqs": scheduler.running,
        "num_waiting_reqs": len(scheduler.waiting),
        "num_used_tokens": used,
        "num_total_tokens": used + sum(job.prompt_tokens for job in scheduler.waiting),
        "max_total_num_tokens": scheduler.max_context,
        "token_usage": _usage(scheduler),
    }


def _vllm_metrics(settings: EngineSettings, ranks: list[Scheduler], started_at: float) -> str:
    series: dict[str, list[float]] = {
        "num_requests_running": [rank.running for rank in ranks],
        "num_requests_waiting": [len(rank.waiting) for rank in ranks],
        "kv_cache_usage_perc": [_usage(rank) for rank in ranks],
        "prefix_cache_queries_total": [rank.prompt_tokens_total for rank in ranks],
        "prefix_cache_hits_total": [rank.cached_tokens_total for rank in ranks],
        "prompt_tokens_total": [rank.prompt_tokens_total for rank in ranks],
        "generation_tokens_total": [rank.generated_tokens_total for rank in ranks],
    }
    # A longest request needs all of a rank's blocks, and a few more for a sparse group.
    blocks = ranks[0].cache.capacity
    concurrency = blocks / (blocks + (settings.layers != "dense"))
    cache = (
        f'block_size="{settings.block_size}",enable_prefix_caching="True",'
        f'kv_cache_max_concurrency="{concurrency}",prefix_cache_retention_interval="0",'
        f'kv_cache_size_tokens="{int(concurrency * ranks[0].max_context)}",'
        f'num_gpu_blocks="{sum(rank.cache.capacity for rank in ranks)}"'
    )
    series["cache_config_info"] = [1] * len(ranks)
    lines = [f"process_start_time_seconds {started_at}"]
    for name, values in series.items():
        labels = cache if name == "cache_config_info" else _named(settings)
        lines.append(f"# TYPE vllm:{name} {'counter' if name.endswith('_total') else 'gauge'}")
        for rank, value in enumerate(values):
            lines.append(f'vllm:{name}{{engine="{rank}",{labels}}} {float(value)}')
    return "\n".join(lines) + "\n"


def _named(settings: EngineSettings) -> str:
    escaped = settings.model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'model_name="{escaped}"'
