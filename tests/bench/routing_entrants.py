"""The routers that the routing benchmark compares, and the settings tried for each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from router.sim.settings import EngineSettings
from tests.bench import peers

ENGINE = EngineSettings(tokens_per_chunk=32)  # so that several fleets fit on two cores
TUNED_DYNAMO = {
    "prefill_load_scale": 16,
    "kv_overlap_score_credit": 4,
    "queue_threshold": 0.1,
    "queue_policy": "wspt",
}


class Entrant(NamedTuple):
    form: str  # "tokens", with KV events, or "text", without
    start: Callable  # takes the fleet's workers and `log`
    framework: str = "vllm"


def _warmroute(workers, log, flags=()):
    # It finds each engine's publisher by itself, if there is one.
    return peers.warmroute(*flags, "--worker-urls", *(worker.url for worker in workers), log=log)


def _smg(flags, workers, log):
    urls = [worker.url for worker in workers]
    return peers.smg(urls, "--load-monitor-interval", 1, *flags.split(), log=log)


def _vllm_router(flags, workers, log):
    flags = flags.split()
    if "kv_aware" in flags:
        flags += ["--kv-event-block-size", ENGINE.block_size, "--kv-event-model", ENGINE.model]
        for worker in workers:
            flags += ["--kv-event-source", f"{worker.url}={worker.events}"]
            flags += ["--kv-event-replay-source", f"{worker.url}={worker.replay}"]
    return peers.vllm_router([worker.url for worker in workers], *flags, log=log)


def _dynamo(settings, workers, log):
    records = [
        {
            "worker_id": number,
            "endpoint": worker.url,
            "model_name": ENGINE.model,
            "block_size": ENGINE.block_size,
            "kv_events_endpoints": [worker.events],
            "replay_endpoint": worker.replay,
            "max_num_batched_tokens": 8192,
            "total_kv_blocks": ENGINE.kv_capacity_tokens // ENGINE.block_size,
        }
        for number, worker in enumerate(workers, 1)
    ]
    return peers.dynamo(records, dynamo_environment(settings), log=log)


def dynamo_environment(settings):
    return {f"DYN_ROUTER_{name.upper()}": str(value) for name, value in settings.items()}


def _smg_entrant(flags):
    # Over HTTP it takes neither token ids nor events, and it reads SGLang's loads best.
    return Entrant("text", partial(_smg, flags), "sglang")


def _dynamo_entrant(**settings):
    return Entrant("tokens", partial(_dynamo, settings))


ENTRANTS = {
    "warmroute": Entrant("tokens", _warmroute),
    "warmroute-2": Entrant("tokens", partial(_warmroute, flags=("--gateway-processes", 2))),
    "warmroute-text": Entrant("text", _warmroute),
    "vllm-router": Entrant("tokens", partial(_vllm_router, "--policy kv_aware")),
    "dynamo": _dynamo_entrant(),
    "dynamo-queue": _dynamo_entrant(
        prefill_load_scale=16, kv_overlap_score_credit=2, queue_threshold=0.5, queue_policy="wspt"
    ),
    "dynamo-queue-credit4": _dynamo_entrant(**TUNED_DYNAMO),
    "dynamo-queue-early": _dynamo_entrant(
        prefill_load_scale=64, kv_overlap_score_credit=2, queue_threshold=0.1, queue_policy="wspt"
    ),
    "dynamo-prefill16": _dynamo_entrant(prefill_load_scale=16, kv_overlap_score_credit=2),
    "smg": _smg_entrant(""),
    "smg-tight": _smg_entrant(
        "--cache-threshold 0.1 --balance-abs-threshold 8 --balance-rel-threshold 1.2"
    ),
    "smg-unguarded": _smg_entrant(
        "--worker-overload-waiting-requests 1000 --worker-overload-token-usage 1"
    ),
    "smg-waiting2": _smg_entrant("--worker-overload-waiting-requests 2"),
}

# Each peer at its best. No one setting of Dynamo's is best on all figures, so it has two.
DEFAULT = (
    "warmroute",
    "warmroute-text",
    "vllm-router",
    "dynamo-queue",
    "dynamo-queue-credit4",
    "smg-unguarded",
)
