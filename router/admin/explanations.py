"""/explanations and /explain: why a request went where it did, and where one would go."""

import time
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import trio
from msgspec.structs import asdict, replace
from quart import request

from actors.historian import chosen_row, condense
from actors.runtime.replies import NoAnswer, ask
from messages.fleet import Target
from messages.history import (
    AttemptOutcome,
    Candidate,
    DecisionList,
    DecisionSummary,
    Excluded,
    ExplainedDecision,
    Explanation,
    NamedTarget,
    Recall,
    RecallEnds,
    Record,
)
from messages.load import InspectSelector, SelectorStatus
from messages.requests import RequestEnded, RequestView
from messages.routing import Booking, Refusal
from router.admin.api import Admin, AdminApi, inquire, invalid, request_bytes
from router.admin.reasons import numbered, with_reasons
from router.admin.requests import list_requests
from router.admin.timelines import timelines
from router.apis import find_endpoint
from router.gateway.accept.acceptor import Accepted
from router.gateway.accept.decode import decode_body
from router.gateway.dispatch.booker import DryRunBooker
from router.gateway.plan.plan import Plan
from router.gateway.plan.planner import Planner
from router.gateway.request import request_id
from router.http.wire import RefusalError

api = AdminApi("explanations")

_LISTED = 100
_ATTEMPTS = 32  # a client may use one id for many requests
_CANDIDATES = 16


@api.operation("GET", "/explanations")
async def list_decisions(
    admin: Admin, notable: bool = False, request_id: str | None = None
) -> DecisionList | Explanation:
    """The latest 100 decisions, newest first.

    With `notable=true` in the query, those of slow, failed and refused requests. With
    `request_id`, that request's explanation: a path cannot hold an id such as "..".
    """
    if request_id is not None:
        return await get_explanation(admin, request_id)
    question = partial(Recall, limit=_LISTED, notable=notable)
    records: list[Record] = await ask(admin.core.historian, question)
    return DecisionList([summarise(record) for record in records])


@api.operation("GET", "/explanations/<path:request_id>")
async def get_explanation(admin: Admin, request_id: str) -> Explanation:
    """Every attempt and leg of a recent request: its candidates, their costs, and who was out.

    For a request that is still waiting, it tells why. `moves` are the tries to move its stream.
    """
    # In this order, a request that goes on between two questions is in the answer to one.
    running: list[RequestView] = []
    with suppress(NoAnswer):
        running = (await list_requests(admin, request_id)).requests[:_ATTEMPTS]
    status = await _selector_status(admin, request_id)
    waiting = next(iter(status.longest_waiting), None) if status else None
    now, historian = trio.current_time(), admin.core.historian
    question = partial(Recall, limit=_ATTEMPTS, request_id=request_id)
    records: list[Record] = (await ask(historian, question))[::-1]
    records.sort(key=lambda each: each.decision.began or each.decision.at)
    ends: tuple[RequestEnded, ...] = await ask(
        historian, partial(RecallEnds, request_id=request_id)
    )
    if not (records or waiting or running or ends):
        message = f"no recent request has the id {request_id[:200]!r}"
        raise RefusalError(404, "explanation_not_found", message)
    since = now - waiting.waited_secs if waiting else None
    by_start = timelines(records, ends, [each.began for each in running], since, now)
    places = {began: place for place, began in enumerate(by_start)}
    attempts = numbered(
        [replace(explain(each), timeline=places.get(each.decision.began or -1)) for each in records]
    )
    latest = waiting or (attempts[-1] if attempts else None)
    pressure = status.pressure.get(latest.model) if status and latest else None
    moves = tuple(chain(*(each.moves for each in ends), *(each.moves for each in running)))
    found = [replace(each, began=_unix_time(each.began)) for each in by_start.values()]
    return Explanation(request_id, attempts, waiting, pressure, moves, tuple(running), found)


@api.operation("POST", "/explain", documented_body=dict[str, Any])
async def explain_request(admin: Admin, route: str = "/v1/chat/completions") -> Explanation:
    """Where this body, with these routing headers, would go now. Nothing is booked or generated.

    The query's `route` is the gateway's route, by default /v1/chat/completions.
    """
    plan = await _read_plan(admin, route)
    with admin.core.attempt() as attempt, DryRunBooker(admin.core, plan, attempt) as booker:
        await booker.book()
    attempts = [_explain_dry_run(answer) for answer in booker.answers]
    status = await _selector_status(admin)
    pressure = status.pressure.get(plan.routing.model) if status else None
    return Explanation(plan.routing.id, numbered(attempts), pressure=pressure)


async def _selector_status(admin: Admin, request_id: str | None = None) -> SelectorStatus | None:
    question = partial(InspectSelector, workers=True, request_id=request_id)
    return await inquire(admin.core.selector, question)


async def _read_plan(admin: Admin, route: str) -> Plan:
    endpoint, _ = find_endpoint("POST", route)
    if endpoint.body == "none":
        raise invalid("that route goes to the worker with the response")
    headers = {name.lower(): value for name, value in request.headers.items()}
    config, raw = admin.core.config.value, await request_bytes()
    body = await decode_body(
        endpoint, headers, raw, config.max_json_values, admin.prompts.turn_cache
    )
    accepted = Accepted(
        id=request_id(headers), method="POST", target=route, headers=headers, body=body
    )
    return await Planner(admin.core, admin.prompts).plan(accepted)


def _explain_dry_run(answer: Booking | Refusal) -> ExplainedDecision:
    if answer.decision is None:  # the selector did not answer
        raise RefusalError(503, "router_unavailable", "the selector is not answering")
    refusal = answer.message if isinstance(answer, Refusal) else None
    return replace(explain(condense(answer.decision)), outcome=None, refusal=refusal)


def summarise(record: Record) -> DecisionSummary:
    decision, row = record.decision, chosen_row(record.decision)
    return DecisionSummary(
        request_id=decision.request_id,
        at=_unix_time(decision.at),
        model=decision.model,
        role=decision.role,
        basis=decision.basis,
        prompt_tokens=decision.prompt_tokens,
        queued_secs=decision.queued_secs,
        chosen=None if row is None else _named(record.candidates[row]),
        cached_tokens=decision.cached_tokens,
        best_cached_tokens=decision.best_cached_tokens,
        index_fallback=decision.index_fallback,
        session=decision.session,
        held_for=decision.held_for,
        outcome=None if row is None else _outcome(record),
        moved=decision.moved,
    )


def _unix_time(at: float) -> float:
    return time.time() - (trio.current_time() - at)


def _outcome(record: Record) -> AttemptOutcome:
    began, first_token_at, end = record.decision.at, record.first_token_at, record.end
    return AttemptOutcome(
        result=end.outcome if end else "running",
        reply=end.reply if end else None,
        first_token_secs=None if first_token_at is None else max(0.0, first_token_at - began),
        duration_secs=max(0.0, end.at - began) if end else None,
        **asdict(end.usage) if end and end.usage else {},
    )


def explain(record: Record) -> ExplainedDecision:
    decision, winner = record.decision, chosen_row(record.decision)
    facts, terms = decision.facts, decision.terms
    rows: list[int] = []
    if winner is not None:
        columns = list(terms.values()) or [facts["running"], -facts["cached_tokens"]]
        ranked = sum(columns[1:], columns[0]).argsort(kind="stable")[:_CANDIDATES].tolist()
        rows = [winner, *(row for row in ranked if row != winner)][:_CANDIDATES]
    explained = ExplainedDecision(
        **asdict(summarise(record)),
        targets=record.targets,
        candidates=[
            Candidate(
                **asdict(_named(record.candidates[row])),
                chosen=row == winner,
                facts={name: float(column[row]) for name, column in facts.items()},
                terms={name: float(column[row]) for name, column in terms.items()},
                cost=float(sum(column[row] for column in terms.values())) if terms else None,
            )
            for row in rows
        ],
        excluded=[
            Excluded(reason, count, [_named(target) for target in examples])
            for reason, count, examples in record.excluded
        ],
        transfer_hint=decision.hint,
        rule=decision.rule,
    )
    return with_reasons(explained)


def _named(target: Target) -> NamedTarget:
    return NamedTarget(target.worker.id, target.worker.url, target.rank)
