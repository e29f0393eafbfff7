"""The pooled HTTP/1.1 client that serves requests and probes alike."""

import errno
import ssl
from collections.abc import Mapping
from functools import lru_cache
from itertools import filterfalse
from typing import NamedTuple
from urllib.parse import urlsplit
from weakref import WeakSet

import trio

from actors.runtime.deadlines import Waiter
from actors.runtime.snapshots import Published
from actors.runtime.tls import client_context
from messages.config import Config
from router.http.link import Carrier
from router.http.response import Errand, HttpError, HttpRefused, HttpTimeout, OutOfResources
from router.http.tls import TlsSession
from router.http.upstream import Upstream
from router.http.wire import Body, Headers, format_head

__all__ = ["HttpClient", "HttpError", "HttpRefused", "HttpTimeout", "OutOfResources", "Upstream"]

_MAX_IDLE_CONNECTIONS = 4096
_CONNECT_ERRORS: dict[int | None, type[HttpError]] = {
    errno.ECONNREFUSED: HttpRefused,
    **dict.fromkeys(
        (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL),
        OutOfResources,
    ),
}


class Response(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class HttpClient:
    def __init__(self, config: Published[Config]) -> None:
        self._config = config
        self._idle_since: dict[Upstream, float] = {}  # oldest first
        self._idle: dict[str, dict[Upstream, None]] = {}  # the same, by origin
        self._connections = WeakSet[Upstream]()
        self._tls: dict[str | None, tuple[Config, ssl.SSLContext]] = {}  # by protocol
        self._loading_tls = trio.CapacityLimiter(1)

    async def run(self) -> None:
        """Close idle connections as they expire, and all of them when cancelled."""
        expiry = Waiter()
        try:
            while True:
                oldest = next(iter(self._idle_since.values()), trio.current_time())
                expiry.deadline = oldest + self._config.value.upstream_pool_idle_timeout_secs
                await expiry.wait()
                for upstream in list(filterfalse(self._is_fresh, self._idle_since)):
                    self._unpool(upstream).close()
        finally:
            for upstream in list(self._idle_since):
                self._unpool(upstream).close()

    async def fetch(
        self,
        method: str,
        url: str,
        *,
        body: bytes = b"",
        headers: Mapping[str, str] = {},
        timeout: float,
        max_bytes: int = 16 * 2**20,
    ) -> Response:
        """Make a request and read its whole response. Raises only `HttpError`."""
        upstream = await self.open(method, url, headers, body, trio.current_time() + timeout)
        try:
            await upstream.fill(max_bytes + 1)
            if len(content := upstream.take()) > max_bytes:
                raise HttpError(f"the response is over {max_bytes} bytes")
            return Response(upstream.status, upstream.headers, content)
        finally:
            self.release(upstream)

    async def open(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Body,
        deadline: float,
        errand: Errand | None = None,
    ) -> Upstream:
        """Make a request and wait for its response's head. The caller must `release` the result."""
        try:
            origin, target = _split(url)
            framing = f"host: {_locate(origin).authority}\r\n"
            if body or method != "GET":
                size = len(body) if isinstance(body, bytes) else sum(map(len, body))
                framing += f"content-length: {size}\r\n"
            head = format_head(f"{method} {target} HTTP/1.1", headers, framing)
        except ValueError as error:
            raise HttpError(f"the request cannot be sent: {error}") from None
        reused = self._reuse(origin)
        while True:
            if not (upstream := reused):
                upstream = Upstream(await self.dial(origin, deadline), origin, self.release)
                self._connections.add(upstream)
            upstream.errand = errand
            try:
                await upstream.ask(head, body, deadline)
            except BaseException as error:
                upstream.close()
                # The worker may have closed the idle connection just as it was reused.
                if type(error) is not HttpError or not reused or upstream.heard:
                    raise
                reused = None
            else:
                return upstream

    def release(self, upstream: Upstream) -> None:
        """Keep the connection if its response is complete. Closing it aborts the request."""
        upstream.take()
        if upstream.closed or not upstream.reusable:
            upstream.close()
            return
        if len(self._idle_since) >= _MAX_IDLE_CONNECTIONS:
            self._unpool(next(iter(self._idle_since))).close()
        upstream.resume()
        self._idle_since[upstream] = trio.current_time()
        self._idle.setdefault(upstream.origin, {})[upstream] = None

    def responses_from(self, worker_url: str) -> list[Upstream]:
        return [u for u in self._connections if u.errand and u.errand.worker.url == worker_url]

    def _reuse(self, origin: str) -> Upstream | None:
        while idle := self._idle.get(origin):
            upstream = next(reversed(idle))
            fresh = self._is_fresh(upstream)
            self._unpool(upstream)
            if fresh:
                return upstream
            upstream.close()
        return None

    def _is_fresh(self, upstream: Upstream) -> bool:
        idle_secs = trio.current_time() - self._idle_since[upstream]
        return (
            not upstream.closed and idle_secs < self._config.value.upstream_pool_idle_timeout_secs
        )

    def _unpool(self, upstream: Upstream) -> Upstream:
        del self._idle_since[upstream]
        siblings = self._idle[upstream.origin]
        del siblings[upstream]
        if not siblings:
            del self._idle[upstream.origin]
        return upstream

    async def dial(self, origin: str, deadline: float, protocol: str | None = None) -> Carrier:
        """A new connection, outside the pool. Over TLS it asks for `protocol`."""
        place = _locate(origin)
        try:
            context = await self._tls_context(protocol) if place.encrypted else None
            limit = trio.current_time() + self._config.value.connect_timeout_secs
            with trio.move_on_at(min(deadline, limit)):
                stream = await trio.open_tcp_stream(place.host, place.port)
                try:
                    if context is None:
                        return stream
                    secured = TlsSession(stream, context, place.host)
                    await secured.shake_hands()
                    return secured
                except BaseException:
                    stream.socket.close()
                    raise
        except (OSError, ValueError, trio.BrokenResourceError) as error:
            cause = _root_cause(error)
            kind = _CONNECT_ERRORS.get(getattr(cause, "errno", None), HttpError)
            raise kind(f"cannot connect: {cause}") from None
        raise HttpTimeout("timed out connecting")

    async def _tls_context(self, protocol: str | None) -> ssl.SSLContext:
        async with self._loading_tls:  # reading the system's certificates is slow: do it once
            config = self._config.value
            if protocol not in self._tls or self._tls[protocol][0] is not config:
                self._tls[protocol] = (
                    config,
                    await trio.to_thread.run_sync(client_context, config.ca_cert_path, protocol),
                )
            return self._tls[protocol][1]


class _Place(NamedTuple):
    host: str
    port: int
    authority: str
    encrypted: bool


def _split(url: str) -> tuple[str, str]:
    if " " in url or not url.isprintable():
        raise ValueError("the URL holds a space or a control character")
    slash = url.find("/", len("https://"))
    return (url, "/") if slash < 0 else (url[:slash], url[slash:])


@lru_cache(maxsize=16384)
def _locate(origin: str) -> _Place:
    parts = urlsplit(origin)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError("the URL needs http:// or https://, and a host")
    encrypted = parts.scheme == "https"
    port = parts.port or (443 if encrypted else 80)
    return _Place(parts.hostname, port, parts.netloc.rpartition("@")[2], encrypted)


def _root_cause(error: BaseException) -> BaseException:
    if isinstance(error, BaseExceptionGroup):
        return _root_cause(error.exceptions[0])
    return _root_cause(error.__cause__) if error.__cause__ else error
