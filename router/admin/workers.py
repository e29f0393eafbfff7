"""/workers: list, add, change, drain and remove."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import structlog
import trio
from msgspec import UNSET, UnsetType, defstruct
from msgspec.structs import replace

from actors.runtime.replies import ask
from messages.address import Reply
from messages.admin import WorkerList, WorkerStatus, WorkerView
from messages.config import WorkerSpec
from messages.fleet import AddWorker, EditRefusal, RemoveWorker, UpdateWorker, Worker
from messages.inboxes import RegistryInbox
from messages.load import InspectSelector, Load, SelectorStatus, WorkerLoad
from messages.selection import DEFAULT
from router.admin.api import Admin, AdminApi, invalid
from router.admin.dynamo_workers import (
    is_dynamos,
    lifecycle_of,
    read_dynamos,
    routing_group_of,
    settings_from,
)
from router.admin.idleness import why_idle_is_unknown
from router.config.convert import convert, convert_values
from router.config.schema import settings_of, stated
from router.config.workers import checked_new_worker, checked_worker, secrets_of, worker_url
from router.http.wire import RefusalError

log = structlog.get_logger()
api = AdminApi("workers")

_SPEC = settings_of(WorkerSpec)
_STATUS_CODES = {"worker_not_found": 404, "worker_exists": 409, "invalid_worker": 400}
_VIEWS_PER_SLICE = 200

_WorkerPatch = defstruct(
    "WorkerPatch",
    [(name, s.annotation | UnsetType, UNSET) for name, s in _SPEC.items()]
    + [(name, bool | UnsetType, UNSET) for name in ("draining", "moving")],
)
_PATCHABLE = _SPEC | settings_of(defstruct("Drain", [("draining", bool), ("moving", bool)]))


@api.operation("GET", "/workers")
async def list_workers(
    admin: Admin,
    url: str | None = None,
    model_name: str = DEFAULT,
    routing_group: str | None = None,
) -> WorkerList | WorkerView:
    """The workers, in the order of their ids. The query may give `model_name`, `routing_group`.

    With `url`, the answer is that one worker.
    """
    if url is not None:
        return await get_worker(admin, _id_by_url(admin, url))
    loads = await _loads(admin)
    views = []
    for _, worker in sorted(admin.core.fleet.value.workers.items()):
        if model_name not in (DEFAULT, *worker.facts.models):
            continue
        if routing_group not in (None, routing_group_of(worker)):
            continue
        views.append(view_of(standing_of(admin, worker, loads)))
        if len(views) % _VIEWS_PER_SLICE == 0:
            await trio.lowlevel.checkpoint()
    return WorkerList(views)


@api.operation("POST", "/workers", status=201, documented_body=WorkerSpec)
async def add_worker(admin: Admin, body: dict[str, Any]) -> WorkerView:
    """Add a worker. It is pending until its engine answers.

    A body in Dynamo's shape, with an `endpoint`, changes that worker if it is known.
    """
    if is_dynamos(body):
        given, fleet = read_dynamos(body), admin.core.fleet.value
        url = worker_url(given.endpoint or "", "endpoint")
        if known := next((each for each in fleet.workers.values() if each.url == url), None):
            return await update_worker(admin, known.id, body)
        body = settings_from(given, fleet.next_worker_id, None)
    spec = convert(body, WorkerSpec)
    _require_sealing(admin, spec)
    worker = await _order(admin, partial(AddWorker, checked_new_worker(spec)))
    log.info("worker added through the API", worker=worker.url)
    return view_of(standing_of(admin, worker, {}))


@api.operation("GET", "/workers/<int:id>")
async def get_worker(admin: Admin, id: int) -> WorkerView:
    """One worker."""
    return view_of(standing_of(admin, _find(admin, id), await _loads(admin)))


@api.operation("PATCH", "/workers/<int:id>", documented_body=_WorkerPatch)
async def update_worker(admin: Admin, id: int, body: dict[str, Any]) -> WorkerView:
    """Replace the given settings; null restores a default.

    `draining` stops new requests. `moving` does so too, and moves the open streams elsewhere.
    """
    was_draining = _find(admin, id).draining
    loads = await _loads(admin)  # first, so that a failure here changes nothing
    current = _find(admin, id).spec
    if is_dynamos(body):
        body = settings_from(read_dynamos(body), id, _find(admin, id))
    given = {name: value for name, value in body.items() if value is not None or name not in _SPEC}
    values = convert_values(given, _PATCHABLE, "")
    moving = values.get("moving")
    draining = values.get("draining", moving or None)
    if moving and not draining:
        raise invalid("only a draining worker's streams can be moved")
    merged = {
        name: value
        for name, value in (stated(current) | body).items()
        if name in _SPEC and value is not None
    }
    spec = checked_worker(convert(merged, WorkerSpec))
    if spec != current and _find(admin, id).origin == "api":
        _require_sealing(admin, spec)
    settings = {name: getattr(spec, name) for name in body if name in _SPEC}
    order = partial(UpdateWorker, id, settings=settings, draining=draining, moving=moving)
    worker = await _order(admin, order)
    log.info("worker changed through the API", worker=worker.url, fields=", ".join(body))
    view = view_of(standing_of(admin, worker, loads))
    return view if was_draining else replace(view, idle=False)  # `loads` are from before


@api.operation("DELETE", "/workers/<int:id>")
async def remove_worker(admin: Admin, id: int) -> WorkerView:
    """Remove a worker, and show it as it was. Its open requests finish."""
    loads = await _loads(admin)
    worker = await _order(admin, partial(RemoveWorker, id))
    log.info("worker removed through the API", worker=worker.url)
    return view_of(standing_of(admin, worker, loads))


@api.operation("PATCH", "/workers", documented_body=_WorkerPatch)
async def update_worker_by_url(admin: Admin, body: dict[str, Any], url: str = "") -> WorkerView:
    """Change the worker that `url` names, as by its id."""
    return await update_worker(admin, _id_by_url(admin, url), body)


@api.operation("DELETE", "/workers")
async def remove_worker_by_url(admin: Admin, url: str = "") -> WorkerView:
    """Remove the worker that `url` names, as by its id."""
    return await remove_worker(admin, _id_by_url(admin, url))


class Standing(NamedTuple):
    worker: Worker
    condition: WorkerLoad
    status: WorkerStatus
    idle_unknown: str | None = None

    @property
    def available(self) -> bool:
        return self.condition.available and not self.worker.draining


def standing_of(admin: Admin, worker: Worker, loads: Mapping[int, WorkerLoad]) -> Standing:
    """A worker that the selector has not heard of yet is pending."""
    condition = loads.get(worker.id) or WorkerLoad(Load(worker_id=worker.id), False, 0, 0, 0.0)
    unknown = why_idle_is_unknown(admin, worker) if worker.draining else None
    return Standing(worker, condition, status_of(worker, condition.load), unknown)


def status_of(worker: Worker, load: Load) -> WorkerStatus:
    if worker.draining:
        return "draining"
    if load.health != "ready":
        return load.health
    if load.breaker == "open" or load.keeps_failing:
        return "unhealthy"
    return "degraded" if load.degraded else "ready"


def view_of(standing: Standing) -> WorkerView:
    worker, condition, status, unknown = standing
    load, facts, spec = condition.load, worker.facts, stated(worker.spec)
    return WorkerView(
        id=worker.id,
        url=worker.url,
        status=status,
        in_flight=condition.in_flight,
        available=standing.available,
        draining=worker.draining,
        origin=worker.origin,
        role=worker.role,
        framework=facts.framework,
        models=facts.models,
        adapters=facts.adapters,
        labels=worker.spec.labels,
        ranks=facts.ranks,
        block_size=facts.block_size,
        kv_capacity_tokens=facts.kv_capacity_tokens,
        checkpoints=facts.checkpoints,
        kept_tokens=condition.kept_tokens,
        health=load.health,
        breaker=load.breaker,
        last_error=load.last_error,
        degraded=load.degraded,
        active_tokens=condition.active_tokens,
        backlog_secs=condition.backlog_secs,
        speed=load.speed,
        reported_load=load.report,
        feed=load.feed,
        feed_trusted=load.feed_trusted,
        predicted_cached_tokens=load.predicted_cached_tokens,
        reported_cached_tokens=load.reported_cached_tokens,
        prediction_accuracy=load.prediction_accuracy,
        spec={name: value for name, value in spec.items() if not _SPEC[name].shape.secret},
        secrets=secrets_of(worker.spec),
        worker_id=worker.id,
        endpoint=worker.url,
        model_name=next(iter(facts.models), None),
        routing_group=routing_group_of(worker),
        lifecycle=lifecycle_of(status, standing.available),
        not_schedulable_reasons=() if standing.available else (load.last_error or status,),
        withdrawn=worker.withdrawn,
        moving=worker.is_vacated(time.time()),
        idle=worker.draining and not (condition.in_flight or unknown),
        idle_unknown=unknown,
        rejects_with=load.rejects_with,
    )


def _require_sealing(admin: Admin, spec: WorkerSpec) -> None:
    if admin.core.cluster and not admin.core.shared_key.sealing and (names := secrets_of(spec)):
        raise RefusalError(
            400,
            "shared_key_required",
            f"{names[0]} would be in the cluster's store in clear: set shared_key_path on every "
            "replica, or list this worker in their configuration files",
        )


def _find(admin: Admin, worker_id: int) -> Worker:
    if worker := admin.core.fleet.value.workers.get(worker_id):
        return worker
    raise RefusalError(404, "worker_not_found", f"there is no worker {worker_id}")


def _id_by_url(admin: Admin, url: str) -> int:
    if not url:
        raise invalid("name one worker: /workers?url=URL or /workers/ID")
    url = worker_url(url.strip(), "url")
    for worker in admin.core.fleet.value.workers.values():
        if worker.url == url:
            return worker.id
    raise RefusalError(404, "worker_not_found", f"there is no worker {url}")


async def _loads(admin: Admin) -> dict[int, WorkerLoad]:
    status: SelectorStatus = await ask(admin.core.selector, partial(InspectSelector, workers=True))
    return status.workers


async def _order(
    admin: Admin, order: Callable[[Reply[Worker | EditRefusal]], RegistryInbox]
) -> Worker:
    if admin.core.handing_over:
        raise RefusalError(503, "upgrading", "the router is being upgraded; try again in a moment")
    result = await ask(admin.core.registry, order)
    if isinstance(result, EditRefusal):
        raise RefusalError(_STATUS_CODES.get(result.code, 500), result.code, result.message)
    return result
