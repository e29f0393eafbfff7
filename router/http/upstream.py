"""One connection to a worker, and the response that is arriving on it."""

import math
from collections.abc import Callable

import httptools
import trio

from router.http.exchange import Exchange
from router.http.link import Link, LinkError
from router.http.wire import Body, Headers, add_header

_MAX_HEAD_BYTES = 262144
_READ_AHEAD_BYTES = 65536
_ONE_PACKET_BYTES = 65536


class HttpError(Exception):
    """A request got no complete response. The message says why, and quotes no secret."""


class HttpTimeout(HttpError):
    """The peer was too slow."""


class HttpRefused(HttpError):
    """Nothing listens on the peer's port."""


class OutOfResources(HttpError):
    """This process lacks descriptors, ports or memory. It is no fault of the peer's."""


class Upstream(Link):
    """Every wait ends at `deadline`. Waits that fail raise `HttpError`."""

    usage = None  # as a `WorkerResponse`, it leaves the counting to the body

    def __init__(
        self, stream: trio.abc.Stream, origin: str, pool: Callable[["Upstream"], None]
    ) -> None:
        super().__init__(stream)
        self._pool = pool
        self.origin = origin
        self.worker: str | None = None  # the URL of the worker that the request is for
        self.status = 0
        self.headers: Headers = {}
        self.complete = True
        self.reusable = False
        self.heard = False  # some byte of the response has arrived
        self._idle_timeout: float | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._error = "the connection closed before the response was complete"
        self._parts: list[bytes] = []
        self._buffered = 0
        self._overhead = 0  # bytes read since the last byte of a body
        self._wanted = 0
        self._copying: tuple[Exchange, Callable[[bytes], bytes]] | None = None
        self._blocked = False  # the client has not taken all that was copied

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
        while not self.status:
            await self._await_more()

    async def fill(self, size: int) -> None:
        """Wait until the body is complete, or `size` bytes of it are there to `take`."""
        self._wanted = size
        while not self.complete and self._buffered < size:
            self.resume()
            await self._await_more()

    def expect_bytes_every(self, seconds: float) -> None:
        """From now on, each arrival moves the deadline on."""
        self._idle_timeout = seconds
        self.deadline = trio.current_time() + seconds

    @property
    def heard_at(self) -> float | None:
        """When its body last grew; None unless that is under way."""
        if self.complete or self.closed or self._idle_timeout is None:
            return None
        return self.deadline - self._idle_timeout

    def peek(self) -> bytes:
        return b"".join(self._parts)

    def take(self) -> bytes:
        data = b"".join(self._parts)
        self._parts.clear()
        self._buffered = 0
        return data

    async def copy_to(self, exchange: Exchange, inspect: Callable[[bytes], bytes]) -> None:
        """Pass the rest of the body through `inspect` to the client.

        The reading task does the copying. This one wakes only when the client cannot take more
        at once, and the worker is not read again until it has. The last part waits for the caller
        to `end` the response.
        """
        self._copying, self._blocked = (exchange, inspect), False
        try:
            self.resume()
            self._forward(self.take())
            while self._blocked or not self.complete:
                if self._blocked:
                    self._blocked, since = False, trio.current_time()
                    await exchange.flush()
                    self.deadline += trio.current_time() - since  # not the worker's delay
                    if not self._blocked:
                        self.resume()
                else:
                    await self._await_more()
        finally:
            self._copying = None

    def _forward(self, data: bytes) -> None:
        assert self._copying
        exchange, inspect = self._copying
        if not exchange.write(inspect(data), more=self.complete):
            self._blocked = True
            self.pause()
            self.wake()

    def release(self) -> None:
        self._pool(self)

    def close(self) -> None:
        if not self.closed:
            del self._parser  # or the two would wait for a full collection
        super().close()

    async def _await_more(self) -> None:
        if self.closed:
            raise HttpError(self._error)
        if not await self.wait() and not self.complete:
            raise HttpTimeout("timed out waiting for the response")

    def received(self, data: bytes) -> None:
        self.heard = True
        self._overhead += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail("the response is not valid HTTP")
        if self._idle_timeout is not None:
            self.deadline = self.read_at + self._idle_timeout
        if self._overhead:
            if self._overhead > _MAX_HEAD_BYTES:
                self._fail("the response's head is too large")
        elif self._copying:
            self._forward(self.take())
        elif self._buffered >= self._wanted:
            self.wake()
            if self._buffered > _READ_AHEAD_BYTES:
                self.pause()

    def ended(self, error: str | None) -> None:
        framed = "content-length" in self.headers or "transfer-encoding" in self.headers
        if error:
            self._error = f"the connection broke: {error}"
        elif self.status and not framed:
            self.complete = True

    def _fail(self, reason: str) -> None:
        self._error = reason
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
