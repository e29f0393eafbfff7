"""The calls of one leg, seen as the HTTP response that an engine would have sent."""

from collections.abc import Callable

import msgspec
import trio

from actors.runtime.deadlines import Waiter
from messages.routing import Usage
from router.grpc.client.connection import Call
from router.grpc.replies.reply import ReplyWriter
from router.http.client import HttpError, HttpTimeout
from router.http.exchange import Exchange
from router.http.wire import JSON, Headers, WorkerError

MAX_REPLY_BYTES = 64 * 2**20  # that wait for a reply's end, or for a slow client

_EVENT_STREAM = {"content-type": "text/event-stream; charset=utf-8"}
_READ_AHEAD_BYTES = 65536


class GrpcResponse(Waiter):
    """Implements `WorkerResponse`. Every wait ends at `deadline`, with `HttpTimeout`."""

    def __init__(self, reply: ReplyWriter, prompts: int, streamed: bool, deadline: float) -> None:
        self.reply = reply
        self.status = 0
        self.headers: Headers = _EVENT_STREAM if streamed else JSON
        self.complete = False
        self.deadline = deadline
        self.heard_at: float | None = None
        self.calls: list[Call] = []  # one for each prompt
        self.aborts: dict[int, Callable[[], bool]] = {}  # by prompt, while its engine works on it
        self._awaited = prompts
        self._error: HttpError | None = None
        self._parts: list[bytes] = []
        self._buffered = self._wanted = 0
        self._idle_timeout: float | None = None
        self._copying: tuple[Exchange, Callable[[bytes], bytes]] | None = None
        self._paused = False  # the client has not taken all that there is

    @classmethod
    def refusing(cls, status: int, message: str) -> "GrpcResponse":
        response = cls(ReplyWriter(), 0, False, 0)
        response.refuse(status, message)
        return response

    @property
    def usage(self) -> Usage | None:
        return self.reply.usage()

    # What the calls tell it.

    def add(self, data: bytes, last: bool) -> None:
        """`last` is said once for each prompt."""
        if self.complete or self._error:
            return
        self.heard_at = now = trio.current_time()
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
            self._pass_on(data)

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
        self._pass_on(body)

    def fail(self, error: HttpError) -> None:
        if not (self.complete or self._error):
            self._error = error
            self.wake()

    def _pass_on(self, data: bytes) -> None:
        if self._copying and not self._paused:
            exchange, inspect = self._copying
            if not exchange.write(inspect(data), more=self.complete):
                self._pause()
                self.wake()
            elif self.complete:
                self.wake()
            return
        self._parts.append(data)
        self._buffered += len(data)
        if self.complete or self._buffered >= self._wanted:
            self.wake()
            if self._buffered > _READ_AHEAD_BYTES and not self._copying:
                self._pause()

    def _pause(self) -> None:
        self._paused = True
        for call in self.calls:
            call.pause()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            for call in self.calls:
                call.resume()

    # What the request's task asks of it.

    async def begun(self) -> None:
        """Wait for a stream's first token, for the whole of any other answer, or for an error."""
        while not self.status:
            await self._await_more()

    async def fill(self, size: int) -> None:
        self._wanted = size
        while not self.complete and self._buffered < size:
            self._resume()
            await self._await_more()

    def peek(self) -> bytes:
        return b"".join(self._parts)

    def take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        self._buffered = 0
        return data

    def expect_bytes_every(self, seconds: float) -> None:
        self._idle_timeout = seconds
        self.deadline = trio.current_time() + seconds

    async def copy_to(self, exchange: Exchange, inspect: Callable[[bytes], bytes]) -> None:
        """The connection's reader does the copying. This task wakes only for a slow client."""
        self._copying = exchange, inspect
        try:
            self._resume()
            self._pass_on(self.take())
            while self._paused or not self.complete:
                if not self._paused:
                    await self._await_more()
                    continue
                left = self.deadline - trio.current_time()
                await exchange.flush()  # which is not the worker's delay
                self.deadline = max(self.deadline, trio.current_time() + left)
                self._resume()
                self._pass_on(self.take())
        finally:
            self._copying = None

    def release(self) -> None:
        self.heard_at = None
        for prompt, call in enumerate(self.calls):
            abort = self.aborts.pop(prompt, None)
            aborted = abort and abort()
            call.cancel()
            if abort and not aborted:  # a full connection has room for it now
                abort()
        self.calls.clear()

    async def _await_more(self) -> None:
        if self._error:
            raise self._error
        if not await self.wait() and not self.complete:
            raise HttpTimeout("timed out waiting for the response")
