"""One request's OpenTelemetry spans. This is imported only if tracing is on."""

import time
from typing import Any
from urllib.parse import urlsplit

import msgspec
from opentelemetry.propagate import extract, inject
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from messages.fleet import Worker
from messages.requests import FinishedRequest, Move
from messages.routing import Booking, Leg, Refusal
from router.gateway.plan.plan import Plan
from router.http.exchange import Exchange
from router.http.wire import Headers

_NANOSECONDS = 10**9
_PATH_CHARACTERS = 256
_OPERATIONS = {
    **dict.fromkeys(("/v1/chat/completions", "/v1/messages", "/v1/responses"), "chat"),
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}


class Spans:
    def __init__(self, tracer: Tracer, exchange: Exchange, scheme: str) -> None:
        self._tracer = tracer
        clients = extract(exchange.headers)
        url = {"url.scheme": scheme, "url.path": exchange.path[:_PATH_CHARACTERS]}
        self._request = tracer.start_span(exchange.method, clients, SpanKind.SERVER, url)
        self._context = set_span_in_context(self._request, clients)
        self._attempts: dict[int, Span] = {}  # those that have not ended
        self._sent: list[tuple[str, int, int]] = []  # each one's worker, attempt and time

    def selected(self, leg: Leg, answer: Booking | Refusal, secs: float, waited: bool) -> None:
        """The selector has just answered. A request that waits is placed when its wait ends."""
        now = time.time_ns()
        began = now - int(secs * _NANOSECONDS)
        placed = began
        if waited:
            queued_secs = answer.queued_secs if isinstance(answer, Booking) else secs
            placed = min(now, began + int(queued_secs * _NANOSECONDS))
            self._tracer.start_span("queue", self._context, start_time=began).end(placed)
        span = self._tracer.start_span("select", self._context, start_time=placed)
        span.set_attribute("warmroute.role", leg.role)
        if isinstance(answer, Refusal):
            _fail(span, answer.code)
        else:
            span.set_attributes(_target(answer))
        span.end(now)

    def sending(self, booking: Booking, retries: int, plan: Plan) -> Headers:
        """Gives the headers that make this attempt the parent of the engine's span."""
        attributes = _target(booking) | _connection(booking.worker, plan)
        moved = plan.routing.moved
        attributes |= (
            {"warmroute.move.cause": moved} if moved else {"http.request.resend_count": retries}
        )
        self._sent.append((booking.worker.url, booking.attempt, time.time_ns()))
        self._request.set_attribute("gen_ai.provider.name", booking.worker.facts.framework)
        span = self._tracer.start_span("attempt", self._context, SpanKind.CLIENT, attributes)
        self._attempts[booking.attempt] = span
        inject(headers := plan.headers.copy(), set_span_in_context(span, self._context))
        return headers

    def answered(self, booking: Booking, reply: int | str, whole: bool) -> None:
        """`reply` is a status, or why none came. An answer that goes on ends with the request."""
        span = self._attempts[booking.attempt]
        if isinstance(reply, int):
            span.set_attribute("http.response.status_code", reply)
        if failed := isinstance(reply, str) or reply >= 400:
            _fail(span, str(reply))
        if failed or whole:
            self._attempts.pop(booking.attempt).end()

    def end(self, finished: FinishedRequest) -> None:
        span, error = self._request, finished.error
        failed = finished.status >= 500 or (
            finished.status < 400 and error not in (None, "client_left")
        )
        for move in finished.moves:
            self._note_move(move)
        for attempt in self._attempts.values():
            if failed:
                _fail(attempt, error or str(finished.status))
            attempt.end()
        span.update_name(f"{finished.method} {finished.route}")
        attributes: dict[str, Any] = {
            "http.request.method": finished.method,
            "http.route": finished.route,
            "http.response.status_code": finished.status,
            "gen_ai.operation.name": _OPERATIONS.get(finished.route),
            "gen_ai.request.model": finished.model,
            "gen_ai.usage.input_tokens": finished.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": finished.cached_tokens,
            "gen_ai.usage.output_tokens": finished.completion_tokens,
            "warmroute.request_id": finished.id,
            "warmroute.key": finished.key,
            "warmroute.error": error,
            "warmroute.first_token_secs": finished.first_token_secs,
        }
        span.set_attributes({name: each for name, each in attributes.items() if each is not None})
        if failed:
            _fail(span, error or str(finished.status))
        span.end()

    def _note_move(self, move: Move) -> None:
        """The attempt on the worker that it left ends when the next one began."""
        left = next(
            (a for url, a, _ in self._sent if url == move.left and a in self._attempts), None
        )
        began = next((at for url, a, at in self._sent if url == move.to and a > (left or 0)), None)
        fields = msgspec.to_builtins(move)
        self._request.add_event(
            "move", {f"warmroute.move.{k}": v for k, v in fields.items()}, began
        )
        if left and not move.obstacle:
            span = self._attempts.pop(left)
            if move.cause != "drain":
                _fail(span, move.cause)
            span.end(began)


def _target(booking: Booking) -> dict[str, Any]:
    return {
        "warmroute.worker": booking.worker.url,
        "warmroute.rank": booking.rank,
        "warmroute.role": booking.worker.role,
        "warmroute.predicted_cached_tokens": booking.cached_tokens,
    }


def _connection(worker: Worker, plan: Plan) -> dict[str, Any]:
    url = urlsplit(worker.url)
    port = url.port or (443 if url.scheme.endswith("s") else 80)
    server = {"server.address": url.hostname, "server.port": port}
    if worker.transport == "grpc":
        return server | {"rpc.system.name": "grpc"}
    path = plan.target.partition("?")[0]  # a query may hold a secret
    return server | {"http.request.method": plan.method, "url.full": worker.url + path}


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
