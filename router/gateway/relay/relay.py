"""Copies a worker's response to the client, and reports on it to the selector."""

from contextlib import suppress

import trio

from messages.config import Config
from router.apis.usage import TAIL_BYTES, response_id
from router.gateway.accept.cors import without_cors
from router.gateway.dispatch.send import Answer
from router.gateway.relay.errors import FAREWELL_SECS, error_in_place_of_stream
from router.gateway.request import OpenRequest
from router.http.client import HttpError, HttpTimeout
from router.http.link import LinkError
from router.http.wire import Headers, RefusalError, end_to_end
from router.process.metrics import Metrics


class Relay:
    """For a response that is no stream of events. `StreamRelay` extends it."""

    def __init__(
        self, request: OpenRequest, answer: Answer, config: Config, metrics: Metrics
    ) -> None:
        self._request, self._answer, self._config, self._metrics = request, answer, config, metrics
        self._exchange, self._attempt = request.exchange, request.attempt
        self._meter = request.meter if answer.status < 400 else None
        self._awaits_id = request.stores and answer.status == 200
        self._tail = b""

    async def run(self) -> None:
        request, answer = self._request, self._answer
        if answer.prefill and self._meter:
            self._meter.prefilled_elsewhere(answer.prefill_usage)
        try:
            if request.stream_keep_alive:
                if not answer.streamed:
                    self._attempt.finish("declined")
                    raise error_in_place_of_stream(answer)
                await request.stream_keep_alive.finish()
            request.answer_status = answer.status
            await self._relay()
        except HttpError as error:
            await self._break_off(self._worker_failed(error))
        finally:
            self._leave_worker()
            if request.interruption and request.answer_status:
                with trio.move_on_after(FAREWELL_SECS, shield=True), suppress(LinkError):
                    await self._break_off(request.interruption)

    def _leave_worker(self) -> None:
        if errand := self._answer.response.errand:
            errand.move = None
        self._answer.response.release()
        self._attempt.finish("cancelled")

    def _headers(self) -> Headers:
        request, answer = self._request, self._answer
        headers = end_to_end(answer.response.headers)
        if "origin" in self._exchange.headers:
            headers = without_cors(headers)
        headers["x-request-id"] = request.id
        headers["x-warmroute-worker"] = answer.booking.worker.url
        if answer.status < 400:  # or a refused request would be a free look into the cache
            headers["x-warmroute-cached-tokens"] = str(request.predicted_cached_tokens)
        if answer.prefill:
            headers["x-warmroute-prefill-worker"] = answer.prefill.worker.url
        if answer.streamed:
            headers["x-accel-buffering"] = "no"
        return headers

    async def _relay(self) -> None:
        response = self._answer.response
        if response.complete:
            body = self._inspect_body(response.take())
            self._finish_body()
            await self._exchange.respond(response.status, self._headers(), self._amend(body))
        else:
            self._exchange.start(response.status, self._headers())
            await response.copy_to(self._exchange, self._inspect_body)
            self._finish_body()
            await self._exchange.end()

    def _inspect_body(self, data: bytes) -> bytes:
        if self._awaits_id:
            self._look_for_id(data)
        if self._meter:
            self._meter.read_body(data)
        self._tail = self._tail[-TAIL_BYTES:] + data[-TAIL_BYTES:]
        return data

    def _finish_body(self) -> None:
        usage = self._request.endpoint.api.usage(b"", self._tail)
        self._attempt.finish(self._answer.outcome, usage)
        if self._meter:
            self._meter.note(usage)
            self._meter.saw_end = True

    def _look_for_id(self, data: bytes) -> bytes:
        if stored := response_id(data):
            self._awaits_id = False
            self._attempt.response_stored(stored)
        return data

    def _amend(self, data: bytes) -> bytes:
        return self._answer.amend(data) if self._answer.amend else data

    def _worker_failed(self, error: HttpError) -> RefusalError:
        worker, timed_out = self._answer.booking.worker, isinstance(error, HttpTimeout)
        # An engine also breaks off when a request makes it raise.
        if not timed_out and self._attempt.booking:
            self._attempt.blame(worker, proven=False)
        self._attempt.finish("failed" if timed_out else "declined")
        code = "worker_timeout" if timed_out else "worker_failed"
        return RefusalError(502, code, f"The worker {worker.url} failed: {error}.")

    async def _break_off(self, reason: RefusalError) -> None:
        """The response is left to be cut."""
        if not self._exchange.finished:
            self._request.error_code, self._request.error_message = reason.code, str(reason)
