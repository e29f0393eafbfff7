"""The calls of one leg, seen as the HTTP response that an engine would have sent."""

from collections.abc import Callable

import msgspec
import trio

from messages.routing import Usage
from router.grpc.client.connection import Call
from router.grpc.replies.reply import ReplyWriter
from router.http.client import HttpError
from router.http.response import WorkerResponse
from router.http.wire import JSON, WorkerError

MAX_REPLY_BYTES = 64 * 2**20  # that wait for a reply's end, or for a slow client

_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8"}


class GrpcResponse(WorkerResponse):
    """It has begun with a stream's first token, the whole of any other answer, or an error."""

    def __init__(self, reply: ReplyWriter, prompts: int, streamed: bool, deadline: float) -> None:
        super().__init__()
        self.reply = reply
        self.headers = _EVENT_STREAM if streamed else JSON
        self.deadline = deadline
        self._heard_at: float | None = None
        self.calls: list[Call] = []  # one for each prompt
        self.aborts: dict[int, Callable[[], bool]] = {}  # by prompt, while its engine works on it
        self._awaited = prompts
        self._error: HttpError | None = None
        self._paused = False

    @classmethod
    def refusing(cls, status: int, message: str) -> "GrpcResponse":
        response = cls(ReplyWriter(), 0, False, 0)
        response.refuse(status, message)
        return response

    def usage(self) -> Usage | None:
        return self.reply.usage()

    def heard_at(self) -> float | None:
        return self._heard_at

    def add(self, data: bytes, last: bool) -> None:
        """`last` is said once for each prompt."""
        if self.complete or self._error:
            return
        self._heard_at = now = trio.current_time()
        if self._idle_timeout is not None:
            self.deadline = now + self._idle_timeout
        if self.reply.held_bytes + self._buffered > MAX_REPLY_BYTES:
            self.refuse(400, f"The reply would be over {MAX_REPLY_BYTES} bytes: ask for less.")
            return
        if last:
            self._awaited -= 1
            if not self._awaited:
                data, self.complete = data + self.reply.end(), True
        if data:
            self.status = 200
            self._append(data)

    def refuse(self, status: int, message: str) -> None:
        """End with an error: as the response if none has begun, else as its last event."""
        if self.complete or self._error:
            return
        error = WorkerError(status, "worker_error", message).error | {"code": status}
        body, self.complete = msgspec.json.encode({"error": error}), True
        if self.status:
            body = b"data: %b\n\ndata: [DONE]\n\n" % body
        else:
            self.status, self.headers = status, JSON
        self._append(body)

    def fail(self, error: HttpError) -> None:
        if not (self.complete or self._error):
            self._error = error
            self.wake()

    def _append(self, data: bytes) -> None:
        self._parts.append(data)
        self._buffered += len(data)
        self._pass_on()
        if self.complete:
            self.wake()

    def pause(self) -> None:
        self._paused = True
        for call in self.calls:
            call.pause()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            for call in self.calls:
                call.resume()

    def release(self) -> None:
        self._heard_at = None
        for prompt, call in enumerate(self.calls):
            abort = self.aborts.pop(prompt, None)
            aborted = abort and abort()
            call.cancel()
            if abort and not aborted:  # a full connection has room for it now
                abort()
        self.calls.clear()

    def _failure(self) -> HttpError | None:
        return self._error
