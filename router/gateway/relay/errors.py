"""Tells the client why it gets no answer: by a status, or by an event if it is too late for one."""

from contextlib import suppress

import msgspec
import trio

from router.apis import api_for
from router.engines.client import as_name, as_table
from router.gateway.dispatch.send import Answer
from router.gateway.request import OpenRequest
from router.http.link import LinkError
from router.http.wire import RefusalError, WorkerError, internal_error

FAREWELL_SECS = 1.0  # for the last words to an interrupted request's client

_LONGEST_ERROR_BYTES = 16384


class ErrorsToClient:
    """Refuses the request with the error that ends its `async with` block."""

    def __init__(self, request: OpenRequest) -> None:
        self._request = request

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        request = self._request
        try:
            if request.interruption and not (request.answer_status or request.exchange.finished):
                with trio.move_on_after(FAREWELL_SECS, shield=True), suppress(LinkError):
                    await _refuse(request, request.interruption)
            elif isinstance(error, RefusalError):
                await _refuse(request, error)
            elif isinstance(error, Exception) and not isinstance(error, LinkError):
                # A bug, which the HTTP server logs, and answers if it still can.
                note_refusal(request, internal_error())
                if request.stream_keep_alive and not request.answer_status:
                    await _refuse(request, internal_error())
        finally:
            if request.stream_keep_alive:
                request.stream_keep_alive.cancel()
        return isinstance(error, RefusalError)


def note_refusal(request: OpenRequest, refusal: RefusalError) -> None:
    ours = not isinstance(refusal, WorkerError)
    request.error_code = refusal.code if ours else "worker_error"
    request.error_message = str(refusal) if ours and refusal.status >= 500 else None
    request.refusal_status = refusal.status
    refusal.headers["x-request-id"] = request.id
    request.exchange.error_body = api_for(request.exchange.path).error_body


async def _refuse(request: OpenRequest, refusal: RefusalError) -> None:
    note_refusal(request, refusal)
    if request.stream_keep_alive:
        await request.stream_keep_alive.finish()
        await request.exchange.end(request.endpoint.api.error_events(refusal, b"", b""))
    else:
        await request.exchange.refuse(refusal)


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
