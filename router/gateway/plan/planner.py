"""Phase two: reduce a request to what an attempt needs. The parsed body ends here."""

from time import perf_counter
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import UNSET, Struct

from messages.config import ClientKey, Transport
from messages.fleet import Worker
from messages.routing import Booking, Prompt, Request
from router.apis import Endpoint, is_on
from router.apis.sizes import OUTPUT_LIMITS, output_limit
from router.engines import engine_for
from router.engines.handoff import connecting_field, is_one_sequence
from router.gateway.accept.decode import parse_body, with_model
from router.gateway.plan.agents import agent_of
from router.gateway.plan.allowance import (
    models_named,
    place_in_queue,
    require_models,
    require_open_labels,
)
from router.gateway.plan.billing import Billing, billing_of
from router.gateway.plan.conversation import opening_of
from router.gateway.plan.edits import aside, sized_for
from router.gateway.plan.headers import forwardable, routing_hints
from router.gateway.plan.isolation import CacheSecrets, Isolation, refuse_media_ids
from router.gateway.plan.legs import PLAIN, TO_OWNER, Legs, has_roles, legs_by_role, narrowed
from router.gateway.plan.media_survey import Surveyor
from router.gateway.plan.models import Rediscovery, find_model
from router.gateway.plan.prompt_estimate import estimate_prompt
from router.gateway.relay.stream_usage import options_with_usage
from router.http.wire import Headers, RefusalError
from router.process.metrics import Metrics
from router.process.token_counts import counts_usage
from router.prompts import Prompts
from router.prompts.turns import with_turns_decoded
from router.tree import CoreAccess

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans
    from router.grpc.requests.tokenized import Tokenized

_NAME_CHARACTERS = 1024  # more than any adapter's name or stored response's id has
_OWN_ID = "request_id"
_NO_PROMPT, _UNREAD_PROMPT = Prompt(tokens=0), Prompt(tokens=1)


class Head(Protocol):
    method: str
    path: str
    query: str
    headers: Headers


class Plan(Struct, frozen=True, kw_only=True, weakref=True):
    """Enough to send a request to any worker, any number of times."""

    endpoint: Endpoint
    method: str
    target: str  # path and query
    headers: Headers
    body: bytes
    fields: frozenset[str]  # the names at the top of the body
    answers_soon: bool  # it is streamed, or asks for one token
    holds_opening: bool  # the client need not see a stream's opening events before its content
    stores: bool = False  # its worker keeps the response, so the router keeps its owner
    isolation: Isolation | None = None  # set if any key's cache is kept apart
    spans: "Spans | None" = None  # if tracing is on
    request: Request
    legs: Legs
    tokenized: "Tokenized | None" = None  # set if gRPC workers can take it
    stream_options: dict[str, bool] | None = None  # set if only the router wants a stream's counts
    billing: Billing | None = None  # set if something wants its counts
    withheld: tuple[str, ...] = ()  # fields of the client's that no worker gets

    @property
    def transport(self) -> Transport | None:
        """The one that it is confined to."""
        return None if self.tokenized else "http"

    @property
    def is_portable(self) -> bool:
        """To another framework. Engines have routes of their own, and name adapters differently."""
        return self.endpoint.api.is_common and not self.request.adapter

    def asks_usage_of(self, worker: Worker) -> bool:
        wanted = self.stream_options is not None and self.request.streamed
        return wanted and engine_for(worker.facts.framework).stream_usage != "unasked"

    def cached_tokens(self, booking: Booking) -> int:
        """What the worker that computes the prompt is expected to report."""
        engine = engine_for(booking.worker.facts.framework)
        return 0 if self.isolation and not engine.reuses_in_isolation else booking.cached_tokens

    def changes_for(self, worker: Worker) -> dict[str, Any]:
        """The fields that this worker's settings and engine add to the client's."""
        changes: dict[str, Any] = {}
        if (defaults := worker.spec.sampling_defaults) and self.endpoint.takes_sampling_defaults:
            given = self.fields
            if not given.isdisjoint(OUTPUT_LIMITS):  # they are one setting under several names
                given = given.union(OUTPUT_LIMITS)
            changes = {name: value for name, value in defaults.items() if name not in given}
        if self.stream_options and self.asks_usage_of(worker):
            changes["stream_options"] = self.stream_options
        if self.isolation:
            changes |= self.isolation.fields_for(worker)
        if self.withheld:
            changes |= dict.fromkeys(self.withheld, UNSET)
        return changes


async def make_plan(
    head: Head,
    endpoint: Endpoint,
    request_id: str,
    body: bytes,
    core: CoreAccess,
    prompts: Prompts,
    *,
    stored_id: str | None = None,
    key: ClientKey | None = None,
    cache_secrets: CacheSecrets | None = None,
    rediscovery: Rediscovery | None = None,
    metrics: Metrics | None = None,
    is_observed: bool = False,
) -> Plan:
    began, config = perf_counter(), core.config.value
    hints = routing_hints(head.headers, config)
    if key:
        place_in_queue(key, hints)
    stated_tokens = hints.pop("stated_tokens", None)
    if not (head.query.isascii() and head.query.isprintable()):
        raise RefusalError(400, "malformed_request", "The query must be percent-encoded.")
    headers = forwardable(head.headers)
    tenant = key.name if key else ""
    parsed: dict[str, Any] = {}
    model, adapter, prompt, legs = "", None, _NO_PROMPT, TO_OWNER
    isolation, salt = None, None
    tokenized, tokens, tokenizing_secs = None, b"", 0.0
    takes_hint = False
    if endpoint.body != "none":
        parsed = await parse_body(
            endpoint, body, config.max_json_values, prompts.turn_cache, tenant
        )
        surveyor = Surveyor(parsed, prompts.turn_cache, tenant)
        if metrics:
            metrics.parse_seconds.observe(perf_counter() - began)
        if not config.allow_kv_transfer_fields and (field := connecting_field(parsed)):
            message = f"This router does not take {field!r} (allow_kv_transfer_fields)."
            raise RefusalError(400, "kv_transfer_not_allowed", message)
        name = parsed.get("model")
        if config.aliases and isinstance(name, str) and name in config.aliases:
            name = parsed["model"] = config.aliases[name]
            body = await sized_for(body, with_model, endpoint, body, name)
        if rediscovery and name and isinstance(name, str) and name not in core.fleet.value.models:
            await rediscovery.look_for(name)
        if key and key.models is not None:
            await _require_allowed(key, head, endpoint, body, parsed, core)
        pools, adapter = find_model(parsed, core.fleet.value, config)
        adapter = adapter and _for_actors(adapter)
        model, legs, prompt = pools.name, PLAIN, _UNREAD_PROMPT
        if asked := hints.get("constraints"):
            require_open_labels(asked, model, config)
        if pools.has_p2p:
            if field := connecting_field(parsed):  # or a client could write a hint of its own
                message = f"This router does not take {field!r} for a model with kv_p2p workers."
                raise RefusalError(400, "kv_transfer_not_allowed", message)
            takes_hint = endpoint.hands_over and is_one_sequence(parsed)
        if has_roles(pools):
            legs = await sized_for(body, legs_by_role, pools, endpoint, with_turns_decoded(parsed))
        if key and cache_secrets:
            await refuse_media_ids(surveyor, pools)
        if key and cache_secrets and endpoint.prefills:
            salt = cache_secrets.salt(key.key, parsed.get("cache_salt"))
            isolation = Isolation(salt, endpoint, frozenset(parsed))
            if able := isolation.able_workers(pools):
                hints["constraints"] = narrowed(hints.get("constraints"), able)
        if pools.has_grpc and not salt:
            from router.grpc.requests.plan import plan_for_grpc

            began, asked = perf_counter(), hints.get("constraints")
            tokenized, tokens, hints["constraints"] = await plan_for_grpc(
                endpoint, parsed, body, pools, adapter, key, asked, config, prompts
            )
            tokenizing_secs = perf_counter() - began
        headers.setdefault("content-type", "application/json")
    fields = frozenset(parsed)
    if endpoint.prefills:
        began = perf_counter()
        prompt = await prompts.read(
            endpoint.name,
            parsed | {"cache_salt": salt} if salt else parsed,
            pools,
            tenant=tenant,
            adapter=adapter,
            stated_tokens=stated_tokens,
            constraints=hints.get("constraints"),
            original=body,
            known=tokens,
        )
        if isolation:
            prompt = isolation.as_cached(prompt, pools)
        if metrics:
            metrics.prompt_seconds.observe(perf_counter() - began + tokenizing_secs)
    opening = None
    has_shares = model in config.models and config.models[model].shares
    if endpoint.turns_field and (has_shares or config.record_trace):
        opening = opening_of(parsed.get(endpoint.turns_field), core.key.seed)
    streamed = endpoint.generates and is_on(parsed.get("stream"))
    follows = stored_id or endpoint.api.follows(parsed)
    billing = stream_options = None
    limits_tokens = key and key.tokens_per_minute
    if endpoint.prefills and (limits_tokens or is_observed):
        billing = billing_of(
            endpoint, parsed, key, await estimate_prompt(endpoint, body, surveyor, prompt)
        )
        if streamed and endpoint.usage_on_request and (limits_tokens or counts_usage(config)):
            stream_options = options_with_usage(parsed.get("stream_options"))
    # With an id of its own choice, a key could replace another's stored response.
    chooses_id = endpoint.stores and _OWN_ID in fields and config.has_several_keys
    path = head.path if stored_id else endpoint.name
    return Plan(
        endpoint=endpoint,
        method=head.method,
        target=f"{path}?{head.query}" if head.query else path,
        headers=headers,
        body=body,
        fields=fields,
        answers_soon=streamed,
        # A background response can be cancelled only by the id in its first event.
        holds_opening=streamed and not is_on(parsed.get("background")),
        stores=endpoint.stores and parsed.get("store") is not False,
        isolation=isolation,
        legs=legs,
        tokenized=tokenized,
        stream_options=stream_options,
        billing=billing,
        withheld=(_OWN_ID,) if chooses_id else (),
        request=Request(
            id=request_id,
            model=model,
            prompt=prompt,
            adapter=adapter,
            tenant=tenant,
            agent=agent_of(head.headers, tenant, core.key.seed),
            opening=opening,
            body_bytes=len(body),
            streamed=streamed,
            generates=endpoint.generates,
            takes_hint=takes_hint,
            follows_response=follows and _for_actors(follows),
            expected_output_tokens=output_limit(endpoint, parsed),
            **hints,
        ),
    )


def _for_actors(name: str) -> str:
    """A body's string may be huge, or no valid text, but a message is small and can be encoded."""
    return name[:_NAME_CHARACTERS].encode(errors="backslashreplace").decode()


async def _require_allowed(
    key: ClientKey,
    head: Head,
    endpoint: Endpoint,
    body: bytes,
    parsed: dict[str, Any],
    core: CoreAccess,
) -> None:
    """A name is refused alike whether or not it is served."""
    if endpoint.body == "form":
        from router.gateway.accept.multipart import require_only_model  # few need its library

        content_type = head.headers.get("content-type", "")
        await aside(require_only_model, body, content_type, parsed.get("model"))
    fleet, config = core.fleet.value, core.config.value
    require_models(key, models_named(parsed), fleet, config)
    if not parsed.get("model"):
        require_models(key, [find_model(parsed, fleet, config)[0].name], fleet, config)
