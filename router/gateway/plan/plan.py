"""What the planner makes of a request, and the dispatcher sends."""

from typing import TYPE_CHECKING, Any

from msgspec import UNSET, Struct
from msgspec.structs import replace

from messages.config import TransportName
from messages.fleet import Worker
from messages.routing import Booking, Request
from router.apis import Endpoint
from router.apis.body import OUTPUT_LIMITS, RoutingFields
from router.engines import engine_for
from router.gateway.plan.billing import Billing
from router.gateway.plan.isolation import Isolation
from router.gateway.plan.legs import PLAIN, Legs, narrowed
from router.http.wire import Headers

if TYPE_CHECKING:
    from router.grpc.requests.preparer import Prepared


class Plan(Struct, kw_only=True, weakref=True):
    """Enough to send a request to any worker, any number of times."""

    endpoint: Endpoint
    method: str
    target: str  # path and query
    headers: Headers
    body: bytes
    fields: RoutingFields
    routing: Request  # all that the actors learn of it
    answers_soon: bool  # it is streamed, or asks for one token
    legs: Legs = PLAIN
    isolation: Isolation | None = None  # set if any key's cache is kept apart
    tokenized: "Prepared | None" = None  # set if gRPC workers can take it
    stream_options: dict[str, bool] | None = None  # set if only the router wants a stream's counts
    billing: Billing | None = None  # set if something wants its counts
    withheld: tuple[str, ...] = ()  # fields of the client's that no worker gets

    def confine_to(self, workers: frozenset[int]) -> None:
        constraints = narrowed(self.routing.constraints, workers)
        self.routing = replace(self.routing, constraints=constraints)

    @property
    def holds_opening(self) -> bool:
        """Whether the client can wait for a stream's opening events until its content comes."""
        # A background response can be cancelled only by the id in its first event.
        return self.fields.streamed and not self.fields.background

    @property
    def transport(self) -> TransportName | None:
        """The one that it is confined to."""
        return None if self.tokenized else "http"

    @property
    def is_portable(self) -> bool:
        """To another framework. Engines have routes of their own, and name adapters differently."""
        return self.endpoint.api.is_common and not self.routing.adapter

    def asks_usage_of(self, worker: Worker) -> bool:
        wanted = self.stream_options is not None and self.routing.streamed
        return wanted and engine_for(worker.facts.framework).stream_usage != "unasked"

    def cached_tokens(self, booking: Booking) -> int:
        """What the worker that computes the prompt is expected to report."""
        engine = engine_for(booking.worker.facts.framework)
        return 0 if self.isolation and not engine.reuses_in_isolation else booking.cached_tokens

    def sampling_defaults(self, worker: Worker) -> dict[str, Any]:
        """Those of the worker's that the client has left open."""
        if not (worker.spec.sampling_defaults and self.endpoint.takes_sampling_defaults):
            return {}
        given = self.fields.names
        if not given.isdisjoint(OUTPUT_LIMITS):  # they are one setting under several names
            given = given.union(OUTPUT_LIMITS)
        defaults = worker.spec.sampling_defaults.items()
        return {name: value for name, value in defaults if name not in given}

    def changes_for(self, worker: Worker) -> dict[str, Any]:
        """The fields that this worker's settings and engine add to the client's."""
        changes = self.sampling_defaults(worker)
        if self.stream_options and self.asks_usage_of(worker):
            changes["stream_options"] = self.stream_options
        if self.isolation:
            changes |= self.isolation.fields_for(worker)
        if self.withheld:
            changes |= dict.fromkeys(self.withheld, UNSET)
        return changes
