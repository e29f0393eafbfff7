"""Workers in the words of Dynamo's selection service, for the bodies and views of /workers."""

from typing import Annotated, Any

from msgspec import Meta

from actors.subscriber.zeromq import event_sources
from messages.admin import Lifecycle, WorkerStatus
from messages.config import Count, Labels, Name, Ranks, Settings, WorkerSpec
from messages.fleet import Worker
from messages.selection import DEFAULT
from router.admin.selection_bodies import GROUP_LABEL, group_of
from router.config.convert import ConfigError, convert


class DynamoWorker(Settings, frozen=True, kw_only=True):
    worker_id: Annotated[int, Meta(ge=0)] | None = None
    endpoint: Name | None = None
    model_name: Name | None = None
    routing_group: Name | None = None
    block_size: Count | None = None
    total_kv_blocks: Count | None = None
    data_parallel_start_rank: Annotated[int, Meta(ge=0)] | None = None
    data_parallel_size: Ranks | None = None
    kv_events_endpoint: Name | None = None
    kv_events_endpoints: dict[Name, Name] | None = None  # by rank
    replay_endpoint: Name | None = None
    taints: tuple[Name, ...] | None = None
    topology_domains: Labels | None = None
    # Accepted and ignored: nothing here depends on them.
    max_num_batched_tokens: Count | None = None
    stable_routing_id: Name | None = None
    is_eagle: bool | None = None


_ONLY_DYNAMOS = frozenset(DynamoWorker.__struct_fields__) - set(WorkerSpec.__struct_fields__)


def is_dynamos(body: dict[str, Any]) -> bool:
    """A body with our `url` is ours, so that a stray key in it is named as unknown."""
    return "url" not in body and not _ONLY_DYNAMOS.isdisjoint(body)


def read_dynamos(body: dict[str, Any]) -> DynamoWorker:
    given = {name: value for name, value in body.items() if value is not None}
    return convert(given, DynamoWorker)


def settings_from(given: DynamoWorker, worker_id: int, known: Worker | None) -> dict[str, Any]:
    """Our settings, for the fields that are given. Raises `ConfigError`."""
    # Or a later DELETE /workers/ID, meant for this worker, would remove another.
    if given.worker_id not in (None, worker_id):
        raise ConfigError(
            "worker_id",
            f"the router numbers its workers, and this one's is {worker_id}: "
            "leave it out, and use the worker_id of the reply",
        )
    if given.data_parallel_start_rank:
        raise ConfigError(
            "data_parallel_start_rank", "must be 0: each endpoint's ranks start there"
        )
    settings: dict[str, Any] = {
        "url": given.endpoint,
        "models": None if given.model_name in (None, DEFAULT) else [given.model_name],
        "block_size": given.block_size,
        "ranks": given.data_parallel_size,
        "kv_events": _first_publisher(given.kv_events_endpoints) or given.kv_events_endpoint,
        "kv_replay": given.replay_endpoint,
    }
    if given.total_kv_blocks:
        if not (block_size := given.block_size or (known.facts.block_size if known else None)):
            raise ConfigError("total_kv_blocks", "needs block_size")
        settings["kv_capacity_tokens"] = given.total_kv_blocks * block_size
    if given.routing_group:
        settings["role"] = group_of(given.routing_group)[0]
    if (labels := _labels(given, known.spec.labels if known else {})) is not None:
        settings["labels"] = labels
    return {name: value for name, value in settings.items() if value is not None}


def routing_group_of(worker: Worker) -> str:
    return worker.spec.labels.get(GROUP_LABEL, DEFAULT) if worker.role == "regular" else worker.role


def lifecycle_of(status: WorkerStatus, available: bool) -> Lifecycle:
    if status == "draining":
        return status
    if available:
        return "schedulable"
    return "incomplete" if status == "pending" else "unschedulable"


def _first_publisher(by_rank: dict[str, str] | None) -> str | None:
    if not by_rank:
        return None
    try:
        sources = event_sources(by_rank.get("0", ""), None, len(by_rank))
    except ValueError as error:
        raise ConfigError("kv_events_endpoints", f"rank 0: {error}") from None
    if by_rank != {str(source.rank): source.endpoint for source in sources}:
        raise ConfigError("kv_events_endpoints", "rank N must publish on rank 0's port plus N")
    return sources[0].endpoint


def _labels(given: DynamoWorker, old: dict[str, str]) -> dict[str, str] | None:
    """Taints replace all labels but the group's."""
    if given.taints is None and not (given.topology_domains or given.routing_group):
        return None
    labels = {name: old[name] for name in old if given.taints is None or name == GROUP_LABEL}
    labels.update(taint.partition("=")[::2] for taint in given.taints or ())
    labels.update(given.topology_domains or {})
    if given.routing_group:
        labels.pop(GROUP_LABEL, None)
        if group_of(given.routing_group)[1]:
            labels[GROUP_LABEL] = given.routing_group
    return labels
