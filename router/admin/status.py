"""The verdict, who waits, the actors, the sources of workers, and other routers."""

from functools import partial

from quart import current_app

from actors.runtime.replies import ask
from messages.admin import QueueView, RestartActor, Verdict
from messages.cluster import ClusterStatus
from messages.discovery import SourceList
from messages.load import InspectSelector, SelectorStatus
from messages.remote_index import RemoteIndexStatus
from messages.supervision import (
    CrashList,
    CrashRecord,
    InspectCrashes,
    InspectSupervisor,
    RestartChild,
    SupervisorStatus,
)
from router.admin.api import Admin, AdminApi, inquire, invalid
from router.discovery import statuses_of
from router.http.wire import RefusalError

api = AdminApi("status")


@api.operation("GET", "/status")
async def get_status(admin: Admin) -> Verdict:
    """The dashboard's verdict and findings, and whether /readiness answers 200."""
    sampler, _ = current_app.extensions["dashboard"]
    question = partial(InspectSelector, workers=True)
    selector: SelectorStatus | None = await inquire(admin.core.selector, question)
    verdict: Verdict = sampler.judge(await sampler.survey(selector))
    return verdict


@api.operation("GET", "/queue")
async def get_queue(admin: Admin) -> QueueView:
    """The requests that have waited longest and why, and each model's cache pressure."""
    status: SelectorStatus = await ask(admin.core.selector, partial(InspectSelector, workers=True))
    return QueueView(status.queued, status.longest_waiting, status.pressure)


@api.operation("GET", "/supervisor")
async def get_supervisor(admin: Admin) -> SupervisorStatus:
    """Every actor, the latest crashes, and failure counts by kind and reason."""
    return await ask(admin.core.supervisor, InspectSupervisor)


@api.operation("GET", "/supervisor/crashes")
async def get_crashes(admin: Admin, actor: str = "") -> CrashList:
    """The recent crashes and restarts of the query's `actor`, with their tracebacks."""
    if not actor:
        raise invalid("name one actor: /supervisor/crashes?actor=NAME")
    found: list[CrashRecord] | None = await ask(
        admin.core.supervisor, partial(InspectCrashes, actor)
    )
    if found is None and actor != "supervisor":
        raise RefusalError(404, "actor_not_found", f"there is no actor named {actor[:200]!r}")
    return CrashList(found or [])


@api.operation("POST", "/supervisor/restart", status=202)
async def restart_actor(admin: Admin, body: RestartActor) -> RestartActor:
    """Restart the named actor. It recovers as it does after a crash.

    One that is pausing after a crash starts at once.
    """
    if not await ask(admin.core.supervisor, partial(RestartChild, body.name, "operator")):
        raise RefusalError(404, "actor_not_found", f"no actor named {body.name!r} can be restarted")
    return body


@api.operation("GET", "/discovery")
async def get_discovery(admin: Admin) -> SourceList:
    """Each source of workers under [[discovery]], and what is wrong with it."""
    return SourceList(statuses_of(admin.core.sources))


@api.operation("GET", "/cluster")
async def get_cluster(admin: Admin) -> ClusterStatus:
    """The store and the replicas, as this replica sees them."""
    if admin.core.cluster is None:
        raise RefusalError(404, "no_cluster", "this router runs alone; [cluster] url is not set")
    return admin.core.cluster.value


@api.operation("GET", "/remote_index")
async def get_remote_index(admin: Admin) -> RemoteIndexStatus:
    """Whether the router at `indexer_url` answers, and what is wrong with it."""
    if admin.core.remote_index is None:
        raise RefusalError(404, "no_remote_index", "this router has no indexer_url")
    return admin.core.remote_index.value
