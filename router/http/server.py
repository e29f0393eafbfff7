"""The HTTP/1.1 server: strict parsing, limits, keep-alive, and noticing a client that left."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import httptools
import structlog
import trio

from actors.runtime.snapshots import Published
from messages.config import Config
from router.http.bodies import HeldBodies
from router.http.exchange import Exchange, RequestHead
from router.http.link import Carrier, Link, LinkError
from router.http.tls import TlsSession
from router.http.wire import Headers, RefusalError, add_header, format_head, internal_error

__all__ = ["Exchange", "Handler", "HttpServer", "RefusalError"]

Handler = Callable[[Exchange], Awaitable[None]]
Observer = Callable[[Exchange, RefusalError], None]
_Accepted = trio.SocketStream | trio.SSLStream[trio.SocketStream]

_READ_AHEAD_BYTES = 65536
_LINGER_SECS = 2.0  # after the last byte of a refused upload
_LONGEST_LINGER_SECS = 30.0

_log = structlog.get_logger()


class HttpServer:
    """Calls `handler` once a request's head is in, and cancels it if the client leaves.

    `refused` is told of each request that breaks a limit before the handler could have it.
    """

    def __init__(
        self, handler: Handler, config: Published[Config], refused: Observer | None = None
    ) -> None:
        self._refused = refused
        self._connections: set[_Connection] = set()
        self.bodies = HeldBodies()  # a handler that lets go of a body early may say so
        self._handler = handler
        self._config = config

    @property
    def open_connections(self) -> int:
        return len(self._connections)

    def close_idle(self) -> None:
        for connection in self._connections:
            if connection.idle:
                connection.present.cancel()

    def close_idle_after(self, seconds: float) -> None:
        for connection in self._connections:
            if connection.idle:
                connection.deadline = min(connection.deadline, trio.current_time() + seconds)

    async def serve(self, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
        """Run until cancelled, then close the listeners and every connection."""
        await trio.serve_listeners(self._serve_connection, list(listeners))

    async def _serve_connection(self, stream: _Accepted) -> None:
        connection = None
        try:
            carrier = _carrier_of(stream)
            self._connections.add(connection := _Connection(carrier, self._config, self.bodies))
            if self.open_connections > (limit := self._config.value.max_connections):
                message = f"The router has its limit of {limit} connections (max_connections)."
                connection.refuse(
                    RefusalError(503, "too_many_connections", message, {"retry-after": "1"})
                )
            with connection.present:
                await connection.serve(self._handler, self._refused)
        except LinkError:
            pass
        except Exception:
            _log.exception("connection failed")
        finally:
            if connection:
                self._connections.remove(connection)
                connection.dispose()


class _Connection(Link):
    def __init__(self, carrier: Carrier, config: Published[Config], bodies: HeldBodies) -> None:
        super().__init__(carrier)
        self._bodies = bodies
        self.present = trio.CancelScope()  # cancelled when the client leaves
        self._config = config
        self._parser = httptools.HttpRequestParser(self)
        self._exchanges: deque[Exchange] = deque()  # the first is being answered
        self._uploading: Exchange | None = None
        self._ahead = bytearray()  # pipelined bytes, parsed when their turn comes
        self._discarding = False
        self._in_head = False
        self._target = b""
        self._headers: Headers = {}
        self._head_size = 0
        self._offered: str | None = None  # the Upgrade header of a request that is parsed again
        self._unreported = 0  # bytes that the parser has taken since it last reported anything

    @property
    def idle(self) -> bool:
        return not (self._exchanges or self._in_head)

    @property
    def _has_whole_request(self) -> bool:
        """Then nothing more is parsed until that one has been answered."""
        return bool(self._exchanges) and self._exchanges[0].uploaded

    async def serve(self, handler: Handler, refused: Observer | None) -> None:
        patience = self._config.value.client_head_timeout_secs
        await self.secure(patience)
        while await self._await_request(patience):
            exchange = self._exchanges[0]
            if exchange.fault and refused:
                refused(exchange, exchange.fault)
            await _answer(exchange, handler)
            exchange.upload.close()
            self._bodies.release(exchange)
            if not exchange.finished or self.closed:
                return
            if not exchange.keep_alive:
                self.say_farewell()
                if self._ahead or not exchange.uploaded:
                    await self._linger()
                return
            self._exchanges.popleft()
            patience = self._config.value.client_keep_alive_secs

    def dispose(self) -> None:
        self.close()
        for exchange in self._exchanges:
            exchange.upload.close()
            self._bodies.release(exchange)
        del self._parser, self._exchanges, self._uploading  # cycles would wait for a collection

    async def _await_request(self, patience: float) -> bool:
        if self._ahead and not self._has_whole_request:
            ahead, self._ahead = bytes(self._ahead), bytearray()
            self.resume()
            self.read_at = trio.current_time()
            self.received(ahead)
        if self._exchanges:
            await trio.lowlevel.checkpoint()  # a pipelining client must not hog the thread
            return True
        head_timeout = self._config.value.client_head_timeout_secs
        self.deadline = trio.current_time() + (head_timeout if self._in_head else patience)
        while not self._exchanges:
            if not await self.wait() and not self._exchanges:
                if not self._in_head:
                    return False
                message = f"The request's head took over {head_timeout:g} s to arrive."
                self.refuse(RefusalError(408, "request_timeout", message))
        return True

    async def _linger(self) -> None:
        # Closing on unread bytes resets the connection, which may destroy the response.
        self._discarding = True
        self.resume()
        with (
            trio.move_on_after(_LONGEST_LINGER_SECS),
            suppress(trio.BrokenResourceError, trio.ClosedResourceError),
        ):
            await self.stream.send_eof()
            self.deadline = trio.current_time() + _LINGER_SECS
            while await self.wait():
                pass

    def refuse(self, refusal: RefusalError) -> None:
        """Answer the arriving request with an error, in its turn, and parse nothing more."""
        if self._uploading is None:
            self._uploading = Exchange(self, self.present, self._config.value, RequestHead())
            self._exchanges.append(self._uploading)
        self._uploading.fault = refusal
        self._uploading.upload.close()
        self._bodies.release(self._uploading)
        self._discarding = True
        self.wake()

    def received(self, data: bytes) -> None:
        if self._discarding:
            self.deadline = trio.current_time() + _LINGER_SECS
            return
        if self._has_whole_request:
            self._ahead += data
            if len(self._ahead) > _READ_AHEAD_BYTES:
                self.pause()
            return
        self._unreported += len(data)
        try:
            self._parse(data)
            self._check_head_size(self._unreported)
        except RefusalError as refusal:
            self.refuse(refusal)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, RefusalError):
                self.refuse(error.__context__)
            elif not (self._exchanges and self._is_last(self._exchanges[-1])):
                self.refuse(_malformed(str(error)))

    def ended(self, error: str | None) -> None:
        self.present.cancel()

    @staticmethod
    def _is_last(exchange: Exchange) -> bool:
        return exchange.uploaded and not exchange.keep_alive

    def _parse(self, data: bytes) -> None:
        while True:
            try:
                return self._parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                # Some clients offer h2c with every request. The parser stops short of the body
                # then, so it is given the same request without the offer.
                method, version = self._parser.get_method(), self._parser.get_http_version()
                self._offered = self._headers.pop("upgrade", None)
                if self._offered is None:
                    raise _malformed("tunnels are not supported") from None
                line = f"{method.decode()} {self._target.decode('latin-1')} HTTP/{version}"
                data = format_head(line, self._headers) + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)

    def _check_head_size(self, size: int) -> None:
        if size > (limit := self._config.value.max_head_size):
            message = f"The request's head is over {limit} bytes (max_head_size)."
            raise RefusalError(431, "head_too_large", message)

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self._in_head = True
        self._target, self._headers, self._head_size = b"", {}, 0
        self.deadline = self.read_at + self._config.value.client_head_timeout_secs

    def on_url(self, part: bytes) -> None:
        self._target += part
        self._head_size += len(part)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._unreported = 0
        self._head_size += len(name) + len(value) + 4
        self._check_head_size(self._head_size)
        if self._in_head:  # trailers are dropped
            add_header(self._headers, name, value)

    def on_headers_complete(self) -> None:
        parser, headers = self._parser, self._headers
        if parser.should_upgrade():
            return
        version = parser.get_http_version()
        if version not in ("1.1", "1.0"):
            raise RefusalError(505, "http_version_not_supported", "Use HTTP/1.1 or HTTP/1.0.")
        if version == "1.1" and "," in headers.get("host", ","):
            raise _malformed("it needs exactly one Host header")
        coding = headers.get("transfer-encoding")
        if coding is not None and (coding.lower() != "chunked" or version == "1.0"):
            raise _malformed("the only Transfer-Encoding is chunked, in HTTP/1.1")
        if self._offered:
            headers["upgrade"], self._offered = self._offered, None
        path, _, query = self._target.decode("latin-1").partition("?")
        if not path.startswith("/"):
            path = "/" + path.partition("://")[2].partition("/")[2]
        method, keep_alive = parser.get_method().decode(), parser.should_keep_alive()
        self._in_head = False
        head = RequestHead(method, path, query, headers, version, keep_alive)
        self._uploading = Exchange(self, self.present, self._config.value, head)
        self._exchanges.append(self._uploading)
        self.wake()
        declared = int(headers.get("content-length", "").lstrip("0") or 0)
        self._bodies.check(self._uploading, declared, self._config.value)

    def on_body(self, data: bytes) -> None:
        self._unreported = 0
        if self._uploading and not (upload := self._uploading.upload).closed:
            # Counted as they come: a promise of bytes takes no room.
            self._bodies.hold(self._uploading, upload.tell() + len(data), self._config.value)
            upload.write(data)

    def on_message_complete(self) -> None:
        self._unreported = 0
        if self._uploading:
            self._uploading.uploaded = True
            self._uploading = None
            self.wake()


def _carrier_of(stream: _Accepted) -> Carrier:
    if isinstance(stream, trio.SSLStream):  # which has not begun its handshake
        return TlsSession(stream.transport_stream, stream.context)
    return stream


async def _answer(exchange: Exchange, handler: Handler) -> None:
    try:
        if exchange.fault:
            raise exchange.fault
        await handler(exchange)
    except LinkError:
        raise
    except RefusalError as refusal:
        if not exchange.status:
            await exchange.refuse(refusal)
    except Exception:
        _log.exception("request failed", method=exchange.method, path=exchange.path[:200])
        if not exchange.status:
            await exchange.refuse(internal_error())


def _malformed(reason: str) -> RefusalError:
    return RefusalError(400, "malformed_request", f"The request is not valid HTTP: {reason}.")
