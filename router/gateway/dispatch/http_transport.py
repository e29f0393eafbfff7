"""HTTP/1.1: the worker gets the client's own bytes, with a few fields and headers of ours."""

from messages.routing import Booking
from router.engines import engine_for
from router.gateway.large_bodies import in_thread_if_large
from router.gateway.plan.edits import Changes, edited, suffixed
from router.gateway.plan.headers import CREDENTIALS
from router.gateway.plan.plan import Plan
from router.http.client import HttpClient, Upstream
from router.http.response import Errand
from router.http.wire import Body


class HttpTransport:
    def __init__(self, client: HttpClient) -> None:
        self._open = client.open
        self.responses_from = client.responses_from

    async def send(
        self,
        plan: Plan,
        booking: Booking,
        retries: int,
        changes: Changes,
        deadline: float,
        errand: Errand,
    ) -> Upstream:
        worker, headers = booking.worker, plan.headers.copy()
        # An engine may make this the id of its own request, which can outlive a failed attempt.
        suffix = f"-retry{retries}" if retries else ""
        headers["x-request-id"] = plan.routing.id + suffix
        if worker.spec.api_key:
            for name in CREDENTIALS:
                headers.pop(name, None)
            headers["authorization"] = f"Bearer {worker.spec.api_key}"
        if worker.facts.ranks > 1:
            headers["x-data-parallel-rank"] = str(worker.facts.pin(booking.rank))
        body = await in_thread_if_large(plan.body, _body, plan, booking, suffix, changes)
        return await self._open(
            plan.method, worker.url + plan.target, headers, body, deadline, errand
        )


def _body(plan: Plan, booking: Booking, id_suffix: str, for_leg: Changes) -> Body:
    if plan.endpoint.body != "json":
        return plan.body
    changes, engine = plan.changes_for(booking.worker), engine_for(booking.worker.facts.framework)
    if booking.worker.facts.ranks > 1:
        changes |= engine.rank_fields(booking.rank)
    if id_suffix and engine.id_field and engine.id_field in plan.fields.names:
        changes |= suffixed(plan.body, engine.id_field, id_suffix)
    changes |= for_leg
    return edited(plan.body, plan.fields.names, changes) if changes else plan.body
