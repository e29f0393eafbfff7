"""Counts a request that has ended, and passes its record to whatever reads those."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING

import trio

from messages.config import Config
from messages.requests import FinishedRequest, RequestEnded
from messages.routing import Usage
from messages.tallies import LEAST_TELLING_WAIT_SECS
from router.gateway.plan.plan import Plan
from router.gateway.report.failure_log import CLIENT_LEFT, FailureLog
from router.gateway.report.trace import outline, trace_row
from router.gateway.request import OpenRequest
from router.http.exchange import Exchange
from router.process.metrics import Metrics
from router.process.token_counts import counts_usage
from router.process.tracing import tracer
from router.tree import CoreAccess

if TYPE_CHECKING:
    from router.gateway.report.spans import Spans

PROBES = ("/health", "/readiness")
ENDED_BY_OPERATOR = "ended_by_operator"
_WAITED_IN_VAIN = ("client_left", "request_timeout", "worker_timeout", "queue_timeout")


class Reporter:
    def __init__(self, core: CoreAccess, metrics: Metrics) -> None:
        self._core, self._metrics = core, metrics
        self.log = FailureLog(core.config)
        self._start_spans = _span_starter()
        self._configured: Config | None = None
        self._readers: list[Callable[[FinishedRequest], None]] = []

    @property
    def readers(self) -> list[Callable[[FinishedRequest], None]]:
        """What wants each request's record. With none, the request path makes none."""
        if (config := self._core.config.value) is not self._configured:
            self._configured, self._readers = config, []
            self._metrics.access_log.write_to(config.access_log)
            self._metrics.recording.write_to(config.record_trace)
            if counts_usage(config):
                self._readers.append(self._metrics.tokens.add)
            if config.access_log:
                self._readers.append(self._metrics.access_log.write)
        return self._readers

    def begin(self, request: OpenRequest) -> None:
        if self._start_spans:
            scheme = "https" if self._core.config.value.tls_cert_path else "http"
            request.spans = self._start_spans(request.exchange, scheme)

    def wants_counts(self, request: OpenRequest) -> bool:
        return bool(self.readers or request.spans or self._core.config.value.record_trace)

    def note_plan(self, request: OpenRequest, plan: Plan) -> None:
        if plan.endpoint.prefills and self._core.config.value.record_trace:
            request.outline = outline(plan.routing, self._core.shared_key.recording)

    def report(self, request: OpenRequest) -> FinishedRequest | None:
        """Gives the request's record, if it had a meter or there are readers."""
        seconds, finished = trio.current_time() - request.began, None
        status = request.exchange.status or request.refusal_status or CLIENT_LEFT
        if request.counted:
            self._count(request, status, seconds)
        wanted = (readers := self.readers) or request.meter or request.spans
        if wanted and request.exchange.path not in PROBES:
            finished = _finished(request, status, seconds)
            for read in readers:
                read(finished)
            if request.spans:
                request.spans.end(finished)
            if request.outline and (row := trace_row(request.outline, finished)):
                self._metrics.recording.write(row)
        if request.error_code and (request.answer_status or request.stream_keep_alive):
            self._metrics.broken_responses[request.error_code] += 1
            status = request.refusal_status or status  # the client has a 200, and an error event
        self.log.write(request, status, seconds)
        return finished

    def _count(self, request: OpenRequest, status: int, seconds: float) -> None:
        metrics, model, key = self._metrics, request.model, request.key_name
        metrics.request_ended(request.endpoint.name, model, key, status, seconds)
        error = _error_of(request)
        is_unanswered = request.streamed and request.first_token_secs is None
        if is_unanswered and error in _WAITED_IN_VAIN and seconds >= LEAST_TELLING_WAIT_SECS:
            metrics.first_token(model, key, seconds)
        if error or request.moves:  # of any other, the selector has heard enough
            metrics.count_moves(request.moves)
            times, was_planned = (request.began, request.began + seconds), bool(model)
            ended = RequestEnded(request.id, *times, status, error, was_planned, request.moves)
            self._core.selector.offer(ended)


def _error_of(request: OpenRequest) -> str | None:
    if request.error_code:
        return request.error_code
    if request.answer_status:  # clients hang up as soon as they have a stream's last event
        delivered = request.exchange.finished or request.had_last_event
    else:
        delivered = bool(request.exchange.status) and not request.stream_keep_alive
    return None if delivered else "client_left"


def _span_starter() -> "Callable[[Exchange, str], Spans] | None":
    if not (found := tracer()):
        return None
    from router.gateway.report.spans import Spans  # it needs the extra

    return partial(Spans, found)


def _finished(request: OpenRequest, status: int, seconds: float) -> FinishedRequest:
    meter, error, exchange = request.meter, request.error_code, request.exchange
    if request.answer_status:
        worked = request.answer_status < 400
    else:  # without an answer, an engine worked on it unless the attempts failed
        worked = error in (None, "request_timeout", ENDED_BY_OPERATOR)
    used, estimated = Usage(), False
    if meter and request.attempts and worked:
        used, estimated = meter.used(request.predicted_cached_tokens or 0)
    return FinishedRequest(
        time=datetime.now(UTC) - timedelta(seconds=seconds),
        id=request.id,
        key=request.key_name,
        method=exchange.method,
        route=request.endpoint.name,
        model=request.model or None,
        streamed=request.streamed,
        status=status,
        error=_error_of(request),
        worker=request.worker,
        attempts=request.attempts - sum(move.to is not None for move in request.moves),
        queue_secs=round(request.queued_secs, 6),
        first_token_secs=request.first_token_secs and round(request.first_token_secs, 6),
        duration_secs=round(seconds, 6),
        predicted_prompt_tokens=meter.predicted_prompt_tokens if meter else None,
        predicted_cached_tokens=request.predicted_cached_tokens,
        prompt_tokens=used.prompt_tokens,
        cached_tokens=used.cached_tokens,
        completion_tokens=used.output_tokens,
        estimated=estimated,
        moves=request.moves,
    )
