"""Makes the request with which one worker goes on with another's answer."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import msgspec
from msgspec.structs import replace

from messages.fleet import ModelPools, Worker
from router.apis import find_endpoint
from router.apis.body import OUTPUT_LIMITS, decoded_body
from router.apis.splices.splice import CannotMove, Json, Splice
from router.engines import engine_for
from router.engines.chat_format import Traits
from router.engines.client import EngineClient, NotOffered, as_count, as_table
from router.gateway.large_bodies import in_thread_if_large
from router.gateway.move.proof import Resumption, begun_answer, prefilled_chat, prefilled_completion
from router.gateway.move.seam import Seam
from router.gateway.plan.plan import Plan
from router.prompts.exact.calibration import ask_traits

if TYPE_CHECKING:
    from router.grpc.requests.preparer import GrpcPreparer

_CHAT, _ = find_endpoint("POST", "/v1/chat/completions")
_LAST_WORD = re.compile(r"(?:(?<=\w)\W+\w*|^\W*\w*)\Z")  # no token spans a word's end
_LONGEST_OVERLAP = 64


class Sequel(NamedTuple):
    seam: Seam
    plan: Plan | None  # None if nothing is left to generate


def overlap_for(splice: Splice) -> str:
    """The end of what was sent, which the second worker had better write again.

    A prompt that ends in other tokens than the model wrote leads it astray. Space is cut into
    tokens by what follows it, and an engine that looks for stop strings may send half a token.
    """
    sent = splice.text or splice.reasoning
    if splice.is_finished or not (sent[-1:].isspace() or splice.sampling().get("stop")):
        return ""
    found = _LAST_WORD.search(sent, max(0, len(sent) - _LONGEST_OVERLAP))
    return found[0] if found else ""


def _prefill(splice: Splice, overlap: str) -> tuple[str, str]:
    """Its reasoning, and its text."""
    if splice.text:
        return splice.reasoning, splice.text.removesuffix(overlap)
    return splice.reasoning.removesuffix(overlap), ""


class _AskedTokenizer(NamedTuple):
    """Implements `WorkerTokenizer`, by asking an HTTP worker."""

    client: EngineClient
    framework: str
    model: str

    async def tokens(self, request: Json) -> list[int]:
        engine = engine_for(self.framework)
        if "messages" in request:
            request = engine.chat_format.tokenize_request(request)
        return await engine.tokenize(self.client, {"model": self.model, **request})

    async def text(self, tokens: list[int]) -> str:
        return await engine_for(self.framework).detokenize(self.client, self.model, tokens)


async def sequel_over_http(
    worker: Worker, client: EngineClient, plan: Plan, splice: Splice, overlap: str
) -> Sequel:
    """Raises `CannotMove`, or `ProbeFailed` if the worker does not answer."""
    engine, body = engine_for(worker.facts.framework), splice.sampling()
    tokenizer = _AskedTokenizer(client, worker.facts.framework, plan.routing.model)
    reasoning, text = _prefill(splice, overlap)
    if splice.api == "completion":
        resumption = await prefilled_completion(tokenizer, body, text)
    elif splice.api != "chat" and splice.body.get(engine.extra_arguments):
        raise CannotMove("special_prompt")  # the chat would lack them
    else:
        traits = Traits() if splice.api == "chat" else await ask_traits(*tokenizer)
        restate = engine.chat_format.restate
        chat = await in_thread_if_large(plan.body, restate, splice.api, splice.body, traits)
        is_on_budget = "thinking_budget_tokens" in chat and not text  # it would start anew
        if chat.get("continue_final_message") or is_on_budget:
            raise CannotMove("special_prompt")
        resumption = await prefilled_chat(tokenizer, engine, chat, reasoning, text)
        await _check_restatement(client, splice, resumption, engine.restates_exactly)
        body |= chat
    return await _sequel(worker, plan, splice, body, resumption, overlap)


async def sequel_over_grpc(
    worker: Worker,
    grpc: "GrpcPreparer",
    pools: ModelPools,
    plan: Plan,
    splice: Splice,
    overlap: str,
) -> Sequel:
    """The router makes the prompt's tokens, and so adds to them. May raise `RefusalError`."""
    tokenizer, body, written = grpc.tokenizer_of(worker, pools), splice.sampling(), ""
    reasoning, text = _prefill(splice, overlap)
    if splice.api == "completion":
        resumption = await prefilled_completion(tokenizer, body, text)
    else:
        old, begun, sent = await begun_answer(tokenizer, body, reasoning, text)
        resumption, written = Resumption({}, len(old), len(sent)), begun.written
    sequel = await _sequel(worker, plan, splice, body, resumption, overlap)
    if rest := sequel.plan:
        fields = await in_thread_if_large(rest.body, msgspec.json.decode, rest.body)
        decoded = decoded_body(rest.endpoint, rest.body, fields)
        rest.tokenized, _ = await grpc.prepare(decoded, pools, None, written)
        if not rest.tokenized:
            raise CannotMove("refused")
    return sequel


async def _sequel(
    worker: Worker, plan: Plan, splice: Splice, body: Json, resumption: Resumption, overlap: str
) -> Sequel:
    limit = _limit_of(splice.body)
    if splice.api == "completion" and "max_tokens" not in body:
        limit = limit or engine_for(worker.facts.framework).default_completion_tokens
    if splice.is_finished:  # at its limit, or else with a token that is not shown
        counted = limit if splice.ran_out and limit else resumption.sent_tokens + 1
        resumption = resumption._replace(sent_tokens=counted)
    seam = Seam(splice, resumption, body.get("stop"), overlap)
    if splice.is_finished or (limit and limit <= resumption.sent_tokens):
        return Sequel(seam, None)
    rest = _rest_of(body, resumption, limit)
    return Sequel(seam, await in_thread_if_large(plan.body, _plan_for, plan, rest, splice.api))


async def _check_restatement(
    client: EngineClient, splice: Splice, resumption: Resumption, is_known: bool
) -> None:
    """Another API's request has become a chat, which must have the same prompt."""
    if not splice.counting_route:
        return
    if (counted := splice.prompt_tokens) is None:
        with suppress(NotOffered):
            reply = await client.post_json(splice.counting_route, splice.body)
            counted = as_count(as_table(reply).get("input_tokens"))
    if not (counted == resumption.prompt_tokens if counted else is_known):
        raise CannotMove("unproven")


def _limit_of(body: Json) -> int | None:
    limit = next((body[name] for name in OUTPUT_LIMITS if body.get(name) is not None), 0)
    return max(int(float(limit)), 0) or None


def _rest_of(body: Json, resumption: Resumption, limit: int | None) -> Json:
    rest = {name: value for name, value in body.items() if name not in OUTPUT_LIMITS}
    options = as_table(body.get("stream_options")) | {"include_usage": True}
    rest |= resumption.fields | {"stream": True, "stream_options": options}
    if limit or "prompt" in body:  # a completion without this field would stop at the default
        rest["max_tokens"] = limit and limit - resumption.sent_tokens
    if body.get("min_tokens"):
        rest["min_tokens"] = max(0, int(body["min_tokens"]) - resumption.sent_tokens)
    return rest


def _plan_for(plan: Plan, body: Json, api: str) -> Plan:
    endpoint = plan.endpoint if api == "completion" else _CHAT
    fields = decoded_body(endpoint, b"", body).fields
    isolation = plan.isolation and replace(plan.isolation, endpoint=endpoint, given=fields.names)
    return replace(
        plan,
        endpoint=endpoint,
        target=plan.target if endpoint is plan.endpoint else endpoint.name,
        body=msgspec.json.encode(body),
        fields=fields,
        isolation=isolation,
        stream_options=None,
    )
