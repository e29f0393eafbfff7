"""One connection to a worker, and the response that is arriving on it."""

import math
from collections.abc import Callable

import httptools
import trio

from router.http.link import Carrier, Link, LinkError
from router.http.response import HttpError, HttpTimeout, WorkerResponse
from router.http.wire import Body, add_header

_MAX_HEAD_BYTES = 262144
_ONE_PACKET_BYTES = 65536


class Upstream(Link, WorkerResponse):
    def __init__(self, carrier: Carrier, origin: str, pool: Callable[["Upstream"], None]) -> None:
        Link.__init__(self, carrier)
        WorkerResponse.__init__(self)
        self._pool = pool
        self.origin = origin
        self.complete = True
        self.reusable = False
        self.heard = False  # some byte of the response has arrived
        self._parser = httptools.HttpResponseParser(self)
        self._error: HttpError | None = None
        self._overhead = 0  # bytes read since the last byte of a body

    async def ask(self, head: bytes, body: Body, deadline: float) -> None:
        """Send a request, and wait for the head of its response."""
        self.status, self.headers, self.deadline, self._idle_timeout = 0, {}, deadline, None
        self.complete = self.reusable = self.heard = False
        self._wanted = self._overhead = 0
        self.take()
        if isinstance(body, bytes) and len(body) <= _ONE_PACKET_BYTES:
            sent = self.write(head + body)
        else:
            sent = self.write(head)
            for part in (body,) if isinstance(body, bytes) else body:
                sent = self.write(part)
        if not sent:
            try:
                with trio.move_on_at(deadline) as sending:
                    await self.flush(math.inf)
                if sending.cancelled_caught:
                    raise HttpTimeout("timed out sending the request")
            except LinkError:
                pass  # a refusal may have come before the whole body was sent
        await self.begun()

    def heard_at(self) -> float | None:
        if self.complete or self.closed or self._idle_timeout is None:
            return None
        return self.deadline - self._idle_timeout

    def release(self) -> None:
        self._pool(self)

    def close(self) -> None:
        if not self.closed:
            del self._parser  # or the two would wait for a full collection
        super().close()

    def _failure(self) -> HttpError | None:
        if self.closed and not self._error:
            return HttpError("the connection closed before the response was complete")
        return self._error

    def received(self, data: bytes) -> None:
        self.heard = True
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.fail(HttpError("the response is not valid HTTP"))
        if self._idle_timeout is not None:
            self.deadline = self.read_at + self._idle_timeout
        if not self._overhead:
            self._pass_on()
        elif self._overhead > _MAX_HEAD_BYTES:
            self.fail(HttpError("the response's head is too large"))

    def ended(self, error: str | None) -> None:
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        if error:
            self._error = HttpError(f"the connection broke: {error}")
        elif self.status and not framed:
            self.complete = True

    def fail(self, error: HttpError) -> None:
        self._error = error
        self.close()

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        if self.complete:
            raise HttpError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # trailers are dropped
            add_header(self.headers, name, value)

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.headers = {}
        else:
            self.status = status
            self.wake()

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)
        self._buffered += len(data)
        self._overhead = 0

    def on_message_complete(self) -> None:
        if self.status:
            self.complete = True
            self.reusable = self._parser.should_keep_alive()
            self.wake()
