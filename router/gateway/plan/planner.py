"""Makes the plan, one concern after another. The decoded body ends here."""

from functools import cached_property
from time import perf_counter
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from messages.config import Config
from messages.fleet import ModelPools
from messages.routing import Prompt, Request
from router.apis.body import DecodedBody
from router.engines.handoff import connecting_field
from router.gateway.accept.acceptor import Accepted
from router.gateway.large_bodies import in_thread_if_large
from router.gateway.plan.agents import agent_of
from router.gateway.plan.allowance import place_in_queue, require_allowed, require_open_labels
from router.gateway.plan.billing import billing_of, estimate_prompt
from router.gateway.plan.contents import FoundMedia, media_of
from router.gateway.plan.conversation import conversation_key
from router.gateway.plan.edits import with_model
from router.gateway.plan.headers import forwardable, routing_hints
from router.gateway.plan.isolation import Isolation, refuse_media_ids
from router.gateway.plan.legs import TO_OWNER, legs_by_role
from router.gateway.plan.models import find_model
from router.gateway.plan.plan import Plan
from router.gateway.plan.rediscovery import Rediscovery
from router.gateway.relay.stream_usage import options_with_usage
from router.http.wire import RefusalError
from router.process.metrics import Metrics
from router.process.token_counts import counts_usage
from router.prompts import Prompts
from router.tree import CoreAccess

if TYPE_CHECKING:
    from router.grpc.requests.preparer import GrpcPreparer

_NAME_CHARACTERS = 1024  # more than any adapter's name or stored response's id has
_OWN_ID = "request_id"
_NO_PROMPT, _UNREAD_PROMPT = Prompt(tokens=0), Prompt(tokens=1)


class Planner:
    def __init__(
        self,
        core: CoreAccess,
        prompts: Prompts,
        rediscovery: Rediscovery | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        self._core, self._prompts = core, prompts
        self._rediscovery, self._metrics = rediscovery, metrics

    async def plan(self, accepted: Accepted, wants_counts: bool = False) -> Plan:
        config, body = self._core.config.value, accepted.body
        hints = routing_hints(accepted.headers, config)
        stated_tokens = hints.pop("stated_tokens", None)
        if body.endpoint.body == "none":
            plan = self._begin(accepted, "", None, hints)
            plan.legs = TO_OWNER
            return plan
        pools, adapter = await self._find_model(accepted)
        if body.fields.model in config.aliases:
            body = await with_model(body, accepted.headers, config.aliases[body.fields.model])
            accepted = replace(accepted, body=body)
        plan = self._begin(accepted, pools.name, adapter, hints)
        if plan.routing.constraints:
            require_open_labels(plan.routing.constraints, pools.name, config)
        _check_transfers(plan, body, pools, config)
        if pools.has_roles:
            plan.legs = await in_thread_if_large(body.raw, legs_by_role, pools, body)
        limits_tokens = accepted.key and accepted.key.tokens_per_minute
        is_billed, media = body.endpoint.prefills and (limits_tokens or wants_counts), None
        turn_cache = self._prompts.turn_cache
        if is_billed or accepted.cache_secrets:
            media = await media_of(body, turn_cache)
        if media and accepted.cache_secrets:
            _isolate(plan, accepted, pools, media)
        await self._read_prompt(plan, body, pools, stated_tokens)
        if media and is_billed:
            prompt_tokens = await estimate_prompt(body, media, plan.routing.prompt, turn_cache)
            _prepare_billing(plan, accepted, prompt_tokens, config)
        return plan

    async def _find_model(self, accepted: Accepted) -> tuple[ModelPools, str | None]:
        core, fields, key = self._core, accepted.body.fields, accepted.key
        config = core.config.value
        if self._rediscovery and fields.model and fields.model not in core.fleet.value.models:
            await self._rediscovery.look_for(config.aliases.get(fields.model, fields.model))
        if key and key.models is not None:
            require_allowed(key, accepted, core.fleet.value, config)
        return find_model(fields.model, fields.lora_path, core.fleet.value, config)

    def _begin(
        self, accepted: Accepted, model: str, adapter: str | None, hints: dict[str, Any]
    ) -> Plan:
        """All that follows from the head and the routing fields."""
        body, tenant, key = accepted.body, accepted.tenant, accepted.key
        endpoint, fields, headers = body.endpoint, body.fields, forwardable(accepted.headers)
        if endpoint.body != "none":
            headers.setdefault("content-type", "application/json")
        follows = accepted.stored_id or fields.follows
        routing = Request(
            id=accepted.id,
            began=accepted.began,
            asked_at=accepted.asked_at if endpoint.prefills else None,
            model=model,
            prompt=_NO_PROMPT if endpoint.body == "none" else _UNREAD_PROMPT,
            adapter=adapter and adapter[:_NAME_CHARACTERS],
            tenant=tenant,
            agent=agent_of(accepted.headers, tenant, self._core.shared_key.seed),
            conversation=self._conversation(body, model),
            body_bytes=len(body.raw),
            streamed=fields.streamed,
            generates=endpoint.generates,
            follows_response=follows and follows[:_NAME_CHARACTERS],
            expected_output_tokens=fields.output_limit,
            **body.sequence_counts(),
            **(place_in_queue(key, hints) if key else hints),
        )
        # With an id of its own choice, a key could replace another's stored response.
        chooses_id = endpoint.stores and _OWN_ID in fields.names
        return Plan(
            endpoint=endpoint,
            method=accepted.method,
            target=accepted.target,
            headers=headers,
            body=body.raw,
            fields=fields,
            routing=routing,
            answers_soon=fields.streamed,
            withheld=(_OWN_ID,) if chooses_id and self._core.config.value.has_several_keys else (),
        )

    def _conversation(self, body: DecodedBody, model: str) -> int | None:
        """Only canaries and the recorded trace need to recognise one."""
        config, field = self._core.config.value, body.endpoint.turns_field
        has_shares = model in config.models and config.models[model].shares
        if field and (has_shares or config.record_trace):
            return conversation_key(body, self._core.shared_key.seed)
        return None

    async def _read_prompt(
        self, plan: Plan, body: DecodedBody, pools: ModelPools, stated_tokens: int | None
    ) -> None:
        began, tokens = perf_counter(), None
        if salt := plan.isolation and plan.isolation.salt:
            body = replace(body, parsed=body.parsed | {"cache_salt": salt})
        elif pools.has_grpc:
            plan.tokenized, tokens = await self.grpc.prepare(body, pools, plan.routing.adapter)
            if plan.tokenized and plan.tokenized.workers is not None:
                plan.confine_to(plan.tokenized.workers)
        if not body.endpoint.prefills:
            return
        prompt = await self._prompts.read(
            body,
            pools,
            adapter=plan.routing.adapter,
            stated_tokens=stated_tokens,
            constraints=plan.routing.constraints,
            tokens=tokens,
        )
        if plan.isolation:
            prompt = plan.isolation.as_cached(prompt, pools)
        plan.routing = replace(plan.routing, prompt=prompt)
        if self._metrics:
            self._metrics.prompt_seconds.observe(perf_counter() - began)

    @cached_property
    def grpc(self) -> "GrpcPreparer":
        from router.grpc.requests.preparer import GrpcPreparer  # few routers need it

        return GrpcPreparer(self._core.config, self._prompts)


def _check_transfers(plan: Plan, body: DecodedBody, pools: ModelPools, config: Config) -> None:
    """Refuse fields that make an engine connect elsewhere, and say if the router may add one."""
    allowed = config.allow_kv_transfer_fields
    if (pools.has_p2p or not allowed) and (field := connecting_field(body.parsed)):
        # With kv_p2p workers, a client could write a hint of its own.
        why = "for a model with kv_p2p workers" if allowed else "(allow_kv_transfer_fields)"
        message = f"This router does not take {field!r} {why}."
        raise RefusalError(400, "kv_transfer_not_allowed", message)
    # A transfer has one id, so an engine refuses it for a batch, or would mix up the copies.
    is_one_sequence = body.fields.sequences == 1 and not body.fields.searches_beams
    if pools.has_p2p and body.endpoint.hands_over and is_one_sequence:
        plan.routing = replace(plan.routing, takes_hint=True)


def _isolate(plan: Plan, accepted: Accepted, pools: ModelPools, media: FoundMedia) -> None:
    assert accepted.key and accepted.cache_secrets
    refuse_media_ids(media, pools)
    if plan.endpoint.prefills:
        salt = accepted.cache_secrets.salt(accepted.key.key, accepted.body.parsed.get("cache_salt"))
        plan.isolation = Isolation(salt, plan.endpoint, plan.fields.names)
        if able := plan.isolation.able_workers(pools):
            plan.confine_to(able)


def _prepare_billing(plan: Plan, accepted: Accepted, prompt_tokens: int, config: Config) -> None:
    body, key = accepted.body, accepted.key
    plan.billing = billing_of(body, key, prompt_tokens)
    needs_true_counts = (key and key.tokens_per_minute) or counts_usage(config)
    if body.fields.streamed and body.endpoint.usage_on_request and needs_true_counts:
        plan.stream_options = options_with_usage(body.parsed.get("stream_options"))
