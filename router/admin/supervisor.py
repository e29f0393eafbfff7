"""/supervisor: the actors, and restarting one."""

from functools import partial

from actors.runtime.replies import ask
from messages.admin import RestartActor
from messages.supervision import InspectSupervisor, RestartChild, SupervisorStatus
from router.admin.api import Admin, Api, ApiError

api = Api("supervisor")


@api.operation("GET", "/supervisor")
async def get_supervisor(admin: Admin) -> SupervisorStatus:
    """Every actor, the latest crashes, and failure counts by kind and reason."""
    return await ask(admin.core.supervisor, InspectSupervisor)


@api.operation("POST", "/supervisor/restart", status=202)
async def restart_actor(admin: Admin, body: RestartActor) -> RestartActor:
    """Restart the named actor. It recovers as it does after a crash."""
    if not await ask(admin.core.supervisor, partial(RestartChild, body.name, "operator")):
        raise ApiError(404, "actor_not_found", f"no actor named {body.name!r} can be restarted")
    return body
