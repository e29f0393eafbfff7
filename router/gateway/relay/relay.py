"""Phase four: pass a worker's response to the client, and report on it to the selector."""

from contextlib import suppress

import msgspec
import trio

from actors.attempt import Attempt
from messages.config import Config
from router.apis import Endpoint
from router.apis.usage import TAIL_BYTES, response_id
from router.engines import engine_for
from router.engines.client import as_name, as_table
from router.gateway.accept.cors import without_cors
from router.gateway.dispatch.blame import FAULTS
from router.gateway.dispatch.send import Answer, event_status
from router.gateway.relay.events import EventStream
from router.gateway.relay.meter import Meter
from router.gateway.relay.stream_usage import without_usage_chunk, without_usage_fields
from router.gateway.request import OpenRequest
from router.http.client import HttpError, HttpTimeout
from router.http.wire import RefusalError, WorkerError, end_to_end
from router.process.metrics import Metrics

_LONGEST_ERROR_BYTES = 16384


class Relay:
    def __init__(
        self,
        request: OpenRequest,
        endpoint: Endpoint,
        answer: Answer,
        attempt: Attempt,
        config: Config,
        metrics: Metrics,
        hides_usage: bool,
    ) -> None:
        self.failure: str | None = None  # why the response went wrong after it had begun
        self.failure_code: str | None = None
        self.first_token_secs: float | None = None
        self.status = answer.status
        self._meter = request.meter if answer.status < 400 else None
        self._hides_usage = hides_usage  # the router asked for it, and the client did not
        self._hides_fields = (
            hides_usage
            and engine_for(answer.booking.worker.facts.framework).stream_usage == "every_chunk"
        )
        self._endpoint, self._model, self._began = endpoint, request.model, request.began
        self._awaits_token = answer.status == 200
        self._exchange = exchange = request.exchange
        self._answer = answer
        self._attempt = attempt
        self._config = config
        self._metrics = metrics
        self._events = EventStream(endpoint.api) if answer.streamed else None
        self._awaits_id = request.stores and answer.status == 200
        self._passes_through = False  # nothing more is wanted of its events
        self._tail = b""
        self._chunks = self._reported_chunks = 0
        self._headers = end_to_end(answer.response.headers)
        if "origin" in exchange.headers:
            self._headers = without_cors(self._headers)
        self._headers["x-request-id"] = request.id
        self._headers["x-warmroute-worker"] = answer.booking.worker.url
        if answer.status < 400:  # or a refused request would be a free look into the cache
            self._headers["x-warmroute-cached-tokens"] = str(request.predicted_cached_tokens)
        if answer.prefill:
            self._headers["x-warmroute-prefill-worker"] = answer.prefill.worker.url
            if self._meter:
                self._meter.prefilled_elsewhere(answer.prefill_usage)

    @property
    def delivered(self) -> bool:
        """Clients hang up as soon as they have a stream's last event."""
        return self._exchange.finished or bool(self._events and self._events.ended)

    async def run(self) -> None:
        response = self._answer.response
        try:
            if self._events:
                await self._relay_events(self._events)
            elif response.complete:
                body = self._inspect_body(response.take())
                self._finish_body()
                if self._answer.amend:
                    body = self._answer.amend(body)
                await self._exchange.respond(response.status, self._headers, body)
            else:
                self._exchange.start(response.status, self._headers)
                await response.copy_to(self._exchange, self._inspect_body)
                self._finish_body()
                await self._exchange.end()
        except HttpError as error:
            worker, timed_out = self._answer.booking.worker, isinstance(error, HttpTimeout)
            # An engine also breaks off when a request makes it raise.
            if not timed_out:
                self._attempt.blame(worker, proven=False)
            self._attempt.finish("failed" if timed_out else "declined")
            code = "worker_timeout" if timed_out else "worker_failed"
            message = f"The worker {worker.url} failed: {error}."
            await self.break_off(RefusalError(502, code, message))

    async def break_off(self, reason: RefusalError) -> None:
        """End a stream with an error event. Any other response is left to be cut."""
        if self._exchange.finished:
            return
        if self._events and self._events.ended:
            await self._exchange.end()
            return
        self.failure, self.failure_code = str(reason), reason.code
        self._metrics.broken_responses.labels(reason.code).inc()
        if self._events:
            await self._exchange.end(self._events.error_events(reason))

    def _inspect_body(self, data: bytes) -> bytes:
        if self._awaits_id:
            self._look_for_id(data)
        if self._meter:
            self._meter.read_body(data)
        self._tail = self._tail[-TAIL_BYTES:] + data[-TAIL_BYTES:]
        return data

    def _finish_body(self) -> None:
        usage = self._endpoint.api.usage(b"", self._tail)
        self._attempt.finish(self._answer.outcome, usage)
        if self._meter:
            self._meter.note(usage)
            self._meter.saw_end = True

    async def _relay_events(self, events: EventStream) -> None:
        if not self._exchange.status:  # else keep-alives have begun the response
            self._headers["x-accel-buffering"] = "no"
            self._exchange.start(200, self._headers)
        rest = b""
        try:
            await self._answer.response.copy_to(self._exchange, self._inspect_events)
            rest = events.finish()
            if self._meter:
                rest = self._metered(self._meter, rest)
        except HttpError:
            if not events.ended and not events.error():
                raise
        finally:
            # Also when cancelled: clients hang up as soon as they have the last event.
            usage = self._answer.response.usage or events.usage()
            if error := events.error():
                self._finish_with_error(error)
            elif events.ended:
                self._attempt.finish("ok", usage)
            if self._meter:
                self._meter.note(usage)
                self._meter.saw_end = events.ended
        if not events.ended and not error:
            raise HttpError("the stream ended before its last event")
        await self._exchange.end(rest)

    def _finish_with_error(self, error: bytes) -> None:
        booking = self._answer.booking
        status = event_status(booking, error)
        self._attempt.finish("declined")
        # An error that opened the stream has been judged already.
        if status in FAULTS and self._answer.status == 200 and self._endpoint.prefills:
            self._attempt.blame(booking.worker, proven=False)
        self.failure = f"The worker sent an error event with status {status}."
        self.failure_code = "worker_error"
        self._metrics.broken_responses.labels("worker_error").inc()

    def _inspect_events(self, data: bytes) -> bytes:
        events = self._events
        assert events is not None
        data = events.feed(data)
        if self._passes_through:
            return data
        if self._awaits_id:
            self._look_for_id(data)
        if self._awaits_token and events.generating:
            self._awaits_token = False
            self.first_token_secs = trio.current_time() - self._began
            self._metrics.first_token(self._model, self.first_token_secs)
            self._attempt.first_token()
            self._answer.response.expect_bytes_every(self._config.idle_timeout_secs)
        if (every := self._answer.booking.progress_every) and events.generating:
            self._chunks += data.count(b"data:")  # an event stands for a token
            if self._chunks - self._reported_chunks >= every:
                self._reported_chunks = self._chunks
                self._attempt.progress(self._chunks)
        if self._meter:
            data = self._metered(self._meter, data)
        self._passes_through = not (
            self._awaits_id or self._awaits_token or every or self._answer.amend or self._meter
        )
        return self._answer.amend(data) if self._answer.amend else data

    def _metered(self, meter: Meter, events: bytes) -> bytes:
        if meter.read_events(events) and self._hides_usage:
            events = without_usage_chunk(events)
        return without_usage_fields(events) if self._hides_fields else events

    def _look_for_id(self, data: bytes) -> None:
        if stored := response_id(data):
            self._awaits_id = False
            self._attempt.response_stored(stored)


def error_in_place_of_stream(answer: Answer) -> RefusalError:
    """For a client that was promised a stream. Agents recover by an error's words, so they stay."""
    if answer.status < 400:
        message = f"The worker {answer.booking.worker.url} did not answer with a stream."
        return RefusalError(502, "worker_failed", message)
    text, error = answer.response.peek()[:_LONGEST_ERROR_BYTES].decode(errors="replace"), {}
    with suppress(ValueError, RecursionError):
        body = as_table(msgspec.json.decode(text))
        error = as_table(body.get("error")) or body
    message = str(error.get("message") or text or f"The worker answered {answer.status}.")
    return WorkerError(answer.status, as_name(error.get("code")) or "worker_error", message)
