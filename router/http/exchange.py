"""One request and its response, as a handler sees them."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from io import BytesIO

import trio
from msgspec import Struct

from messages.config import Config
from router.http.link import Link
from router.http.wire import Headers, RefusalError, format_head

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}


class RequestHead(Struct, gc=False):
    method: str = "GET"
    path: str = ""  # as sent, not percent-decoded
    query: str = ""
    headers: Headers = {}
    version: str = "1.1"
    keep_alive: bool = False


class Exchange:
    """Answer with `respond`, or with `start`, any number of `send`, and `end`.

    A response that the handler leaves unfinished is cut, so the client sees that it is incomplete.
    """

    # A handler may set these.
    tenant: str | None = None  # whose share of the room for bodies this one takes
    added_headers: Headers | None = None  # for whatever response is sent
    error_body: Callable[[RefusalError], bytes] | None = None

    def __init__(
        self, link: Link, present: trio.CancelScope, config: Config, head: RequestHead
    ) -> None:
        self.method, self.path, self.query = head.method, head.path, head.query
        self.headers = head.headers
        self.keep_alive = head.keep_alive
        self.status = 0  # 0 until the response has begun
        self.finished = False
        # The connection fills these three as the request arrives.
        self.upload = BytesIO()
        self.uploaded = False
        self.fault: RefusalError | None = None
        self._link = link
        self._present = present
        self._config = config
        self._chunked = head.version == "1.1"
        self._held = b""  # the head, or the last chunk, which shares a packet with what follows

    def interrupt(self) -> None:
        """Cancel the handler, as if the client had left. It may still answer, under a shield."""
        self.keep_alive = False
        self._present.cancel()

    async def read_body(self) -> bytes:
        """Hand over the whole body, once. The exchange keeps no reference to it."""
        if not self.uploaded and not self.fault:
            if self._chunked and self.headers.get("expect", "").lower() == "100-continue":
                self._link.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                await self.flush()
            seconds = self._config.client_body_timeout_secs
            self._link.deadline = trio.current_time() + seconds
            while not self.uploaded and not self.fault:
                if not await self._link.wait():
                    message = f"The request's body took over {seconds:g} s to arrive."
                    self.fault = RefusalError(408, "request_timeout", message)
        if self.fault:
            self.upload.close()
            raise self.fault
        with self.upload:
            return self.upload.getvalue()

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes = b"") -> None:
        bodiless = status in (204, 304)
        head = self._begin(status, headers, "" if bodiless else f"content-length: {len(body)}\r\n")
        self.finished = True
        if not self._link.write(head if bodiless or self.method == "HEAD" else head + body):
            await self.flush()

    async def refuse(self, refusal: RefusalError) -> None:
        # Its frames hold the body, which must be freed with its share of max_total_payload_size.
        refusal.__traceback__ = refusal.__context__ = None
        body = self.error_body(refusal) if self.error_body else refusal.body
        await self.respond(refusal.status, refusal.headers, body)

    def start(self, status: int, headers: Mapping[str, str]) -> None:
        """Begin a response of unknown length. The head leaves with the first write, even of b""."""
        self.keep_alive &= self._chunked
        framing = "transfer-encoding: chunked\r\n" if self._chunked else ""
        self._held = self._begin(status, headers, framing)

    def write(self, data: bytes, more: bool = False) -> bool:
        """Send without waiting. After False, `flush` before writing more.

        With `more`, it leaves with the next write, which must follow soon.
        """
        if data and self._chunked:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if more:
            self._held += data
            return True
        if self._held:
            data, self._held = self._held + data, b""
        return not data or self._link.write(data)

    async def flush(self) -> None:
        await self._link.flush(self._config.idle_timeout_secs)

    async def send(self, data: bytes) -> None:
        if not self.write(data):
            await self.flush()

    async def end(self, data: bytes = b"") -> None:
        self.write(data, more=True)
        self.finished = True
        if self._chunked:
            self._held += b"0\r\n\r\n"
        self.write(b"")
        await self.flush()

    def _begin(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        self.keep_alive &= self.uploaded
        if added := self.added_headers:  # as lines of their own, since a worker may send `vary` too
            framing += "".join(f"{name}: {value}\r\n" for name, value in added.items())
        if not self.keep_alive:
            framing += "connection: close\r\n"
        elif not self._chunked:
            framing += "connection: keep-alive\r\n"
        head = format_head(_STATUS_LINES.get(status) or f"HTTP/1.1 {status} ", headers, framing)
        self.status = status
        return head
