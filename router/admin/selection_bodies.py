"""Turns the selection API's bodies into the selector's terms, and asks it."""

import math
from typing import get_args

from msgspec.structs import replace
from quart import request as http_request

from actors.attempt import Attempt
from messages.config import Role
from messages.fleet import ModelPools
from messages.routing import DEFAULT_BLOCK_SIZE, Booking, Constraints, Leg, Prompt, Refusal, Request
from messages.selection import DEFAULT, Overrides, PromptBody
from router.admin.api import Admin, invalid
from router.admin.guard import refuse_read_token
from router.apis import find_endpoint
from router.apis.body import DecodedBody, decoded_body
from router.engines.rendering import spans_of
from router.gateway.dispatch.refusals import REFUSAL_STATUS
from router.gateway.plan.models import find_model
from router.http.wire import RefusalError

GROUP_LABEL = "routing_group"

_CHAT, _ = find_endpoint("POST", "/v1/chat/completions")
_COMPLETION, _ = find_endpoint("POST", "/v1/completions")
_ANYWHERE = Constraints()
_STATUS = REFUSAL_STATUS | {"queue_timeout": 429}  # as Dynamo answers
_ROLES: dict[str, Role] = {role: role for role in get_args(Role)} | {DEFAULT: "regular"}


def block_size_of(pools: ModelPools) -> int:
    """The model's, or the largest if its workers differ."""
    sizes = pools.block_sizes or [target.worker.facts.block_size or 0 for target in pools.targets]
    return max(sizes, default=0) or DEFAULT_BLOCK_SIZE


def model_named(admin: Admin, name: str) -> tuple[ModelPools, str | None]:
    """Also gives the adapter, if that is what was named."""
    fleet, config = admin.core.fleet.value, admin.core.config.value
    is_the_only_one = name == DEFAULT and name not in config.aliases and len(fleet.models) == 1
    return find_model("" if is_the_only_one else name, None, fleet, config)


def group_of(routing_group: str) -> tuple[Role, Constraints | None]:
    """A group is a role's name, or else the value of a label on regular workers."""
    if role := _ROLES.get(routing_group):
        return role, None
    return "regular", Constraints(required_labels=(f"{GROUP_LABEL}={routing_group}",))


async def request_of(
    admin: Admin, body: PromptBody, name: str = "", asked: Constraints = _ANYWHERE
) -> tuple[Request, Leg]:
    pools, adapter = model_named(admin, body.model_name)
    adapter = body.lora_name or adapter
    role, group = group_of(body.routing_group)
    if group:
        asked = replace(asked, required_labels=group.required_labels + asked.required_labels)
    constraints = None if asked == _ANYWHERE else asked
    if body.features and body.token_ids is None:
        raise invalid("features needs token_ids")
    if chat := _chat_of(body):
        prompt = await admin.prompts.read(chat, pools, adapter=adapter, constraints=constraints)
    else:
        prompt = await _prompt_of(admin, body, pools, adapter)
    given = body.router_config_override or Overrides()
    overrides = {
        "router_kv_overlap_score_credit": given.overlap_score_credit,
        "router_prefill_load_scale": given.prefill_load_scale,
        "router_temperature": given.router_temperature,
        "shared_cache_multiplier": given.shared_cache_multiplier,
    }
    prefills = given.track_prefill_tokens
    request = Request(
        id=name,
        model=pools.name,
        prompt=prompt,
        adapter=adapter,
        streamed=True,  # `prefill_complete` stands for the first token
        takes_hint=pools.has_p2p,
        constraints=constraints,
        overrides={setting: value for setting, value in overrides.items() if value is not None},
        **(chat.sequence_counts() if chat else {}),
    )
    prefills = role != "decode" if prefills is None else prefills
    return request, Leg(role=role, prefills=prefills, spares_caches=False)


async def choose(attempt: Attempt, request: Request, leg: Leg) -> Booking:
    answer = await attempt.select(request, leg)
    if isinstance(answer, Refusal):
        raise RefusalError(_STATUS[answer.code], answer.code, answer.message)
    return answer


def _chat_of(body: PromptBody) -> DecodedBody | None:
    if body.chat is None:
        return None
    refuse_read_token(http_request, "a chat can make a worker fetch a URL")
    if body.token_ids or body.sequence_hashes or not body.chat.get("messages"):
        raise invalid("chat needs messages, and goes without token_ids and sequence_hashes")
    return decoded_body(_CHAT, b"", {"cache_salt": body.cache_salt} | body.chat)


async def _prompt_of(
    admin: Admin, body: PromptBody, pools: ModelPools, adapter: str | None
) -> Prompt:
    if body.token_ids is None:
        return _hashed_prompt(body, pools)
    try:
        spans = spans_of(body.features, len(body.token_ids)) if body.features else []
    except ValueError as error:
        raise invalid(str(error)) from None
    fields = {"prompt": body.token_ids, "cache_salt": body.cache_salt}
    return await admin.prompts.read_rendered(
        decoded_body(_COMPLETION, b"", fields), spans, pools, adapter
    )


def _hashed_prompt(body: PromptBody, pools: ModelPools) -> Prompt:
    hashes, tokens = body.sequence_hashes, body.isl_tokens
    if hashes is None or tokens is None:
        raise invalid("give token_ids, or sequence_hashes and isl_tokens, or chat")
    if body.block_hashes is not None and len(body.block_hashes) != len(hashes):
        raise invalid("block_hashes and sequence_hashes must have the same length")
    if min(hashes, default=0) < -(2**63) or max(hashes, default=0) >= 2**64:
        raise invalid("sequence_hashes must be 64-bit integers")
    sizes = pools.block_sizes or {t.worker.facts.block_size or 0 for t in pools.targets} - {0}
    fitting = [size for size in sizes or (1,) if len(hashes) <= math.ceil(tokens / size)]
    if not fitting:
        raise invalid(f"{tokens} isl_tokens do not fill {len(hashes)} blocks")
    size = max(fitting) if sizes else tokens // (len(hashes) or 1)
    keys = [key % 2**64 for key in hashes[: tokens // size]]
    return Prompt(
        tokens=tokens,
        counted=True,
        chains={size: keys} if pools.block_sizes else {},
        rough=keys if pools.indexer else [],
        tokens_per_rough_block=size,
        head=keys[min(len(keys), math.ceil(256 / size)) - 1] if keys else None,
    )
