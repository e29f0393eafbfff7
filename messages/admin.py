"""The admin API's requests and responses."""

from typing import Any, Literal

from msgspec import Struct

from messages.cache import Checkpoints
from messages.config import Name, Role
from messages.findings import Finding
from messages.fleet import Origin
from messages.load import (
    BreakerState,
    CachePressure,
    FeedStatus,
    Health,
    RankLoad,
    Speed,
    WaitingRequest,
)

WorkerStatus = Literal["pending", "ready", "degraded", "unhealthy", "asleep", "draining"]
Lifecycle = Literal["incomplete", "schedulable", "unschedulable", "draining"]


class WorkerView(Struct, frozen=True, kw_only=True):
    """A worker: its settings, what was discovered about it, and how it is doing."""

    id: int
    url: str
    status: WorkerStatus
    in_flight: int
    available: bool
    draining: bool
    origin: Origin
    role: Role
    framework: str
    models: tuple[str, ...]
    adapters: dict[str, str]
    labels: dict[str, str]
    ranks: int
    block_size: int | None
    kv_capacity_tokens: int | None
    kept_tokens: int | None = None  # what a rank really keeps, over all its tiers
    checkpoints: Checkpoints | None = None  # None unless its model is a hybrid
    health: Health
    breaker: BreakerState
    last_error: str | None
    degraded: Finding | None
    active_tokens: int
    backlog_secs: float
    speed: Speed
    reported_load: tuple[RankLoad, ...]
    feed: FeedStatus | None
    feed_trusted: bool
    predicted_cached_tokens: int
    reported_cached_tokens: int
    prediction_accuracy: float | None
    spec: dict[str, Any]  # the settings that were given, without the secret ones
    secrets: tuple[str, ...]  # the names of those
    withdrawn: bool = False  # by its source, so it stays draining whatever an operator says
    moving: bool = False  # its streams are being moved to other workers
    idle: bool = False  # it is draining, and no request can be running there
    idle_unknown: str | None = None  # why `in_flight` may miss some, while it is draining
    rejects_with: str | None = None  # the error status of all its latest replies
    # Some of the same in Dynamo's words.
    worker_id: int
    endpoint: str
    model_name: str | None
    routing_group: str
    lifecycle: Lifecycle
    not_schedulable_reasons: tuple[str, ...]


class WorkerList(Struct, frozen=True):
    workers: list[WorkerView]


class QueueView(Struct, frozen=True):
    """Who waits in this router, and how each model's contexts fit into the caches."""

    queued: int  # held requests too
    longest_waiting: list[WaitingRequest]
    pressure: dict[str, CachePressure]  # by model


class Verdict(Struct, frozen=True):
    """How the router is doing, for the dashboard and `warmroute status` alike."""

    status: Literal["ok", "impaired", "down"]
    headline: str
    ready: bool  # whether /readiness answers 200
    findings: list[Finding]  # the gravest first


class RestartActor(Struct, frozen=True):
    name: Name


class ErrorDetail(Struct, frozen=True):
    message: str
    type: str
    code: str


class ErrorResponse(Struct, frozen=True):
    error: ErrorDetail
