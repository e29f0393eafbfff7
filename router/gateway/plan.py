"""Phase two: reduce a request to what an attempt needs. The parsed body ends here."""

from time import perf_counter
from typing import Any, Protocol

from msgspec import Struct

from messages.config import Config
from messages.fleet import Fleet, ModelPools
from messages.routing import Booking, Prompt, Request
from router.gateway.admit import find_model, parse_body
from router.gateway.body import Changes, edited, sized_for
from router.gateway.endpoints import Endpoint, stored_response_id
from router.gateway.headers import CREDENTIALS, forwardable, routing_hints
from router.gateway.ways import TO_OWNER, Staging, stage
from router.http.wire import Body, Headers, Rejection
from router.metrics import Metrics

_OUTPUT_LIMITS = (
    "max_completion_tokens",
    "max_tokens",
    "max_output_tokens",
    "max_new_tokens",
    "n_predict",
)


class Head(Protocol):
    method: str
    path: str
    query: str
    headers: Headers


class PromptReader(Protocol):
    @property
    def ready(self) -> bool: ...

    async def read(
        self,
        path: str,
        body: dict[str, Any],
        pools: ModelPools,
        *,
        adapter: str | None = None,
        stated_tokens: int | None = None,
    ) -> Prompt: ...


class Plan(Struct, frozen=True, kw_only=True, weakref=True):
    """Enough to send a request to any worker, any number of times."""

    endpoint: Endpoint
    method: str
    target: str  # path and query
    headers: Headers
    body: bytes
    fields: frozenset[str]  # the names at the top of the body
    rid: str | tuple[str, ...] | None  # the client's own ids for SGLang
    answers_soon: bool  # it is streamed, or asks for one token
    request: Request
    staging: Staging

    def headers_for(self, booking: Booking, retries: int) -> Headers:
        worker, headers = booking.worker, self.headers.copy()
        # vLLM makes this the id of its own request, which may outlive a failed attempt.
        headers["x-request-id"] = self.request.id + (f"-retry{retries}" if retries else "")
        if worker.spec.api_key:
            for name in CREDENTIALS:
                headers.pop(name, None)
            headers["authorization"] = f"Bearer {worker.spec.api_key}"
        if worker.facts.ranks > 1:
            headers["x-data-parallel-rank"] = str(booking.rank)
        return headers

    def body_for(self, booking: Booking, retries: int, for_leg: Changes) -> Body:
        """The client's own bytes, with any fields for this worker."""
        worker = booking.worker
        changes: dict[str, Any] = {}
        if (defaults := worker.spec.sampling_defaults) and self.endpoint.takes_sampling_defaults:
            given = self.fields
            if not given.isdisjoint(_OUTPUT_LIMITS):  # they are one setting under several names
                given = given.union(_OUTPUT_LIMITS)
            changes = {name: value for name, value in defaults.items() if name not in given}
        if worker.facts.framework == "sglang":
            if worker.facts.ranks > 1:
                changes["routed_dp_rank"] = changes["data_parallel_rank"] = booking.rank
            if retries and self.rid:  # it refuses the id of an attempt that it is still aborting
                suffix, rid = f"-retry{retries}", self.rid
                changes["rid"] = rid + suffix if isinstance(rid, str) else [r + suffix for r in rid]
        if not (changes or for_leg) or self.endpoint.body != "json":
            return self.body
        return edited(self.body, self.fields, {**changes, **for_leg})


async def make_plan(
    head: Head,
    endpoint: Endpoint,
    request_id: str,
    body: bytes,
    fleet: Fleet,
    config: Config,
    prompts: PromptReader,
    metrics: Metrics | None = None,
) -> Plan:
    began = perf_counter()
    hints = routing_hints(head.headers, config)
    stated_tokens = hints.pop("stated_tokens", None)
    if not (head.query.isascii() and head.query.isprintable()):
        raise Rejection(400, "malformed_request", "The query must be percent-encoded.")
    headers = forwardable(head.headers)
    parsed: dict[str, Any] = {}
    if endpoint.body == "none":
        model, adapter, prompt = "", None, Prompt(tokens=0)
        follows, staging = stored_response_id(head.path), TO_OWNER
    else:
        parsed = await sized_for(body, parse_body, endpoint, head.headers, body)
        pools, adapter = find_model(parsed, fleet, config.models)
        model, staging = pools.name, stage(pools, endpoint, parsed)
        follows = parsed.get("previous_response_id") if endpoint.dialect == "responses" else None
        headers.setdefault("content-type", "application/json")
        admitted = perf_counter()
        if metrics:
            metrics.parse_seconds.observe(admitted - began)
        prompt = await prompts.read(
            head.path, parsed, pools, adapter=adapter, stated_tokens=stated_tokens
        )
        if metrics:
            metrics.prompt_seconds.observe(perf_counter() - admitted)
    streamed = endpoint.generates and parsed.get("stream") is True
    return Plan(
        endpoint=endpoint,
        method=head.method,
        target=f"{head.path}?{head.query}" if head.query else head.path,
        headers=headers,
        body=body,
        fields=frozenset(parsed),
        rid=_rid(parsed["rid"]) if "rid" in parsed else None,
        answers_soon=streamed,
        staging=staging,
        request=Request(
            id=request_id,
            model=model,
            prompt=prompt,
            adapter=adapter,
            streamed=streamed,
            generates=endpoint.generates,
            follows_response=follows if follows and isinstance(follows, str) else None,
            expected_output_tokens=_output_limit(parsed),
            **hints,
        ),
    )


def _rid(given: object) -> str | tuple[str, ...] | None:
    if isinstance(given, list) and all(isinstance(rid, str) and rid.isascii() for rid in given):
        return tuple(given)
    return given if isinstance(given, str) and given.isascii() else None


def _output_limit(parsed: dict[str, Any]) -> int | None:
    nested = parsed.get("sampling_params")
    fields = nested if isinstance(nested, dict) else parsed
    for name in _OUTPUT_LIMITS:
        if type(limit := fields.get(name)) is int and 0 < limit < 2**31:
            return limit
    return None
