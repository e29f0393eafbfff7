"""/requests: list the open ones, and end one."""

import structlog

from messages.requests import RequestFilter, RequestList, RequestView
from router.admin.api import Admin, AdminApi, invalid
from router.config.workers import worker_url
from router.http.wire import RefusalError

log = structlog.get_logger()
api = AdminApi("requests")

_LISTED = 100


@api.operation("GET", "/requests")
async def list_requests(
    admin: Admin, request_id: str | None = None, worker: str | None = None
) -> RequestList:
    """The 100 oldest open requests. The query may give `request_id`, or a `worker`'s URL."""
    url = None if worker is None else worker_url(worker.strip(), "worker")
    return _listed(
        await admin.find_requests(RequestFilter(request_id=request_id, worker=url), False)
    )


@api.operation("DELETE", "/requests")
async def end_request(
    admin: Admin, request_id: str = "", handle: str | None = None, all: bool = False
) -> RequestList:
    """End the open request with that `request_id`, and stop its engine's work on it.

    Clients may choose ids. If several requests have this one, give a `handle`, or `all=true`.
    """
    if not request_id:
        raise invalid("name one request: /requests?request_id=ID")
    handles = None if handle is None else frozenset([handle])
    found = await admin.find_requests(RequestFilter(request_id=request_id, handles=handles), False)
    if len(found) > 1 and not all:
        message = f"{len(found)} open requests have that id: give all=true, or one's handle"
        raise RefusalError(409, "request_id_ambiguous", f"{message} from GET /requests")
    seen = RequestFilter(request_id=request_id, handles=frozenset(each.handle for each in found))
    if not (ended := await admin.find_requests(seen, True)):
        place = "this replica" if admin.core.cluster else "this router"
        message = f"no request with the id {request_id[:200]!r} is open in {place}"
        raise RefusalError(404, "request_not_found", message)
    log.info("request ended through the API", request=request_id, count=len(ended))
    return _listed(ended)


def _listed(found: list[RequestView]) -> RequestList:
    return RequestList(len(found), sorted(found, key=lambda each: -each.age_secs)[:_LISTED])
