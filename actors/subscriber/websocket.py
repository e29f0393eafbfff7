"""The subscriber's end of the feed protocol."""

import math
import os
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn, TypeVar, cast
from urllib.parse import urlsplit

import msgspec
import trio
from trio_websocket import (
    ConnectionClosed,
    ConnectionRejected,
    WebSocketConnection,
    wrap_client_stream,
)

from actors.runtime.failure import ActorFailure, open_helpers
from actors.runtime.pacing import take_turn
from actors.runtime.tls import client_context
from actors.subscriber.feed import key_fingerprint
from messages.cache import MAX_KEYS_PER_EVENT, Cleared
from messages.config import Config
from messages.feed import FEED_VERSION, MAX_FEED_MESSAGE_BYTES, MAX_RANKS, FeedHead, Hello, Update

T = TypeVar("T")

_HEARTBEATS_MISSED = 2.5
_PING_SECS = 5.0
_MESSAGE_TOO_BIG = 1009
_READ_SIZE = 65536


class FeedChecker:
    """Decodes one connection's messages, and raises `ActorFailure` at any breach. No I/O."""

    def __init__(self, greeting: bytes | str, seed: int) -> None:
        version = _decode(greeting, FeedHead).version
        if version != FEED_VERSION:
            detail = f"the feed speaks version {version}, and this router version {FEED_VERSION}"
            raise ActorFailure("incompatible", detail)
        hello = _decode(greeting, Hello)
        if hello.key_fingerprint != key_fingerprint(seed):
            raise ActorFailure(
                "incompatible",
                "the feed's block keys differ from this router's: give the bridge and the router "
                "the same file as shared_key_path",
            )
        self.patience = hello.heartbeat_secs * _HEARTBEATS_MISSED
        self._epoch = -1
        self._seq = -1

    def read(self, message: bytes | str) -> Update:
        update = _decode(message, Update)
        starts_epoch = update.epoch > self._epoch and update.seq == 0
        if not starts_epoch and (update.epoch, update.seq) != (self._epoch, self._seq + 1):
            detail = f"update {update.epoch}.{update.seq} followed {self._epoch}.{self._seq}"
            raise ActorFailure("lost", detail)
        self._epoch, self._seq = update.epoch, update.seq
        for event in update.events:
            keys = () if isinstance(event, Cleared) else event.keys + event.checkpoints
            if not 0 <= (event.rank or 0) < MAX_RANKS:
                raise ActorFailure("incompatible", f"an event names rank {event.rank}")
            if len(keys) > MAX_KEYS_PER_EVENT or min(keys, default=0) < 0:
                detail = f"an event must hold at most {MAX_KEYS_PER_EVENT} keys, all unsigned"
                raise ActorFailure("incompatible", detail)
        return update


def _decode(message: bytes | str, kind: type[T]) -> T:
    if isinstance(message, str):
        raise ActorFailure("incompatible", "the feed sent text where MessagePack is due")
    try:
        return msgspec.msgpack.decode(message, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ActorFailure("incompatible", f"unreadable message: {error}") from None


class _Pinger:
    quiet_since = math.inf  # while a message is being handled, a pong may wait behind the next

    async def run(
        self, connection: WebSocketConnection, await_doubt: Callable[[], Awaitable[None]]
    ) -> None:
        while True:
            await await_doubt()
            sent_at = trio.current_time()
            with trio.move_on_after(_PING_SECS) as waiting, suppress(ConnectionClosed):
                await connection.ping()
            if waiting.cancelled_caught and self.quiet_since <= sent_at:
                detail = f"the bridge has stalled, and answered no ping in {_PING_SECS:g} s"
                raise ActorFailure("silent", detail)


async def read_bridge(
    url: str,
    token: str | None,
    config: Config,
    seed: int,
    handle: Callable[[Update], Awaitable[None]],
    await_room: Callable[[], Awaitable[None]] = take_turn,
    await_doubt: Callable[[], Awaitable[None]] = trio.sleep_forever,
) -> NoReturn:
    """Pass on every update, until the connection fails with `ActorFailure`.

    The bridge is pinged whenever `await_doubt` returns, since its heartbeats are far apart.
    """
    async with _connected(url, token, config) as (connection, helpers):
        checker = FeedChecker(await _receive(connection, config.connect_timeout_secs), seed)
        pinger = _Pinger()
        helpers.start_soon(pinger.run, connection, await_doubt)
        while True:
            pinger.quiet_since = trio.current_time()
            message = await _receive(connection, checker.patience)
            pinger.quiet_since = math.inf
            await await_room()
            await handle(checker.read(message))
            del message  # or each idle feed would keep its last


@asynccontextmanager
async def _connected(
    url: str, token: str | None, config: Config
) -> AsyncIterator[tuple[WebSocketConnection, trio.Nursery]]:
    """It ends without a closing handshake, for which a stalled bridge would keep it waiting."""
    host, port, resource, secure = _parse(url)
    if token and not token.isprintable():
        raise ActorFailure("misconfigured", "kv_events_token holds a control character")
    headers = [(b"authorization", f"Bearer {token}".encode())] if token else []
    tls = await trio.to_thread.run_sync(tls_context, config.ca_cert_path) if secure else None
    stream: trio.abc.Stream | None = None
    try:
        async with open_helpers() as helpers:
            with trio.move_on_after(config.connect_timeout_secs) as connecting:
                stream = await _connect(host, port, tls)
                connection = await wrap_client_stream(
                    helpers,
                    cast(trio.SocketStream, stream),  # any stream will do
                    f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
                    resource,
                    extra_headers=headers,
                    max_message_size=MAX_FEED_MESSAGE_BYTES,
                    receive_buffer_size=_READ_SIZE,
                )
            if connecting.cancelled_caught:
                raise ActorFailure("refused", f"no websocket handshake from {host}:{port}")
            yield connection, helpers
    except* ConnectionRejected as group:
        raise _handshake_failure(group.exceptions[0]) from None
    finally:
        if stream:
            await trio.aclose_forcefully(stream)


def _parse(url: str) -> tuple[str, int, str, bool]:
    try:
        parts = urlsplit(url)
        secure = parts.scheme == "wss"
        port = parts.port or (443 if secure else 80)
        host = (parts.hostname or "").encode("idna").decode()
    except ValueError as error:
        raise ActorFailure("misconfigured", f"kv_events is not a URL: {error}") from None
    if not host:
        raise ActorFailure("misconfigured", "kv_events names no host")
    return host, port, (parts.path or "/") + (f"?{parts.query}" if parts.query else ""), secure


def tls_context(ca_path: str | None) -> ssl.SSLContext:
    try:
        return client_context(ca_path)
    except OSError as error:
        raise ActorFailure("misconfigured", f"cannot load ca_cert_path: {error}") from None


async def _connect(host: str, port: int, tls: ssl.SSLContext | None) -> trio.abc.Stream:
    try:
        stream = _PacedStream(await trio.open_tcp_stream(host, port))
    except OSError as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        raise ActorFailure("refused", f"cannot connect to {host}:{port}: {cause}") from None
    if tls is None:
        return stream
    secured = trio.SSLStream(stream, tls, server_hostname=host, https_compatible=True)
    try:
        await secured.do_handshake()
    except BaseException as error:
        await trio.aclose_forcefully(stream)
        if isinstance(error, trio.BrokenResourceError):
            raise ActorFailure("tls", f"{host}:{port}: {error.__cause__ or error}") from None
        raise
    return secured


class _PacedStream(trio.abc.Stream):
    """A socket that is read in its turn among the feeds."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        while (fd := self._stream.socket.fileno()) >= 0:
            await trio.lowlevel.wait_readable(fd)
            await take_turn()
            try:
                return os.read(fd, max_bytes or _READ_SIZE)
            except BlockingIOError:
                continue
            except OSError as error:
                raise trio.BrokenResourceError from error
        raise trio.ClosedResourceError

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        await self._stream.send_all(data)

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


async def _receive(connection: WebSocketConnection, patience: float) -> bytes | str:
    message, failure = None, ("silent", f"nothing from the feed for {patience:g} s")
    with trio.move_on_after(patience):
        try:
            message = await connection.get_message()
        except ConnectionClosed as closed:
            failure = "lost", "the feed closed the connection"
            if closed.reason and closed.reason.code == _MESSAGE_TOO_BIG:
                failure = "incompatible", f"a message passed {MAX_FEED_MESSAGE_BYTES} bytes"
    await take_turn()  # to handle the message, or to take the connection down
    if message is None:
        raise ActorFailure(*failure)
    return message


def _handshake_failure(error: BaseException) -> ActorFailure:
    status = error.status_code if isinstance(error, ConnectionRejected) else 0
    if status in (401, 403):
        return ActorFailure(
            "unauthorised", f"HTTP {status}: set kv_events_token to the bridge's token"
        )
    if status >= 500:
        return ActorFailure("refused", f"the feed answered HTTP {status}")
    return ActorFailure("incompatible", f"HTTP {status} where a feed's websocket is due")
