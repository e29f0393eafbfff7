"""Serves an engine's feed to each router that connects."""

import hmac
from collections.abc import Callable, Mapping
from functools import partial
from itertools import starmap

import msgspec
import structlog
import trio
from trio_websocket import (
    ConnectionClosed,
    WebSocketConnection,
    WebSocketRequest,
    wrap_server_stream,
)

from actors.runtime.supervisor import Run, Supervisor, essential, upkeep_child
from actors.subscriber.feed import EngineFeed, Follower, key_fingerprint
from actors.subscriber.zeromq import event_sources
from messages.feed import FEED_VERSION, Hello
from router.bridge.settings import BridgeSettings, required_token, tls_context
from router.storage.shared_key import load_shared_key

log = structlog.get_logger()

_SOURCE_CONNECT_SECS = 3.0
_HANDSHAKE_SECS = 5.0
_SEND_SECS = 30.0
_MAX_HANDSHAKES = 512


async def run_bridge(
    settings: BridgeSettings,
    *,
    narrate: Callable[..., object] | None = None,
    upkeep: Mapping[str, Run] = {},
    task_status: trio.TaskStatus[int] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Runs until cancelled. Unusable settings raise ValueError, and a taken port OSError.

    `narrate` logs what is no cause for concern, which a program with many bridges does not want.
    """
    narrate = narrate or log.debug  # as a default, it would be bound before logs are configured
    server = _Server(settings, narrate)
    try:
        listeners = await trio.open_tcp_listeners(settings.port, host=settings.host)
    except UnicodeError:
        raise ValueError("host: is neither a name nor an address") from None
    except OSError as error:
        raise OSError(f"cannot listen on {settings.host}:{settings.port}: {error}") from None
    port = listeners[0].socket.getsockname()[1]
    narrate("bridge listening", host=settings.host, port=port, source=settings.source)
    feed = essential("feed", partial(server.run, listeners))
    try:
        task_status.started(port)
        await Supervisor().run([feed, *starmap(upkeep_child, upkeep.items())])
    finally:
        for listener in listeners:
            listener.socket.close()


async def _log_changes(feed: EngineFeed, narrate: Callable[..., object]) -> None:
    logged = None
    while True:
        await trio.sleep(1)
        status = feed.status()
        fields = {
            "state": status.state,
            "detail": status.detail or None,
            "block_size": status.block_size,
            "incomplete_ranks": ",".join(map(str, status.incomplete_ranks)) or None,
            "unusable_cache": status.unusable_cache,
            "checkpoints": status.checkpoints,
        }
        if fields != logged:
            logged = fields
            troubled = status.detail or status.incomplete_ranks or status.unusable_cache
            (log.warning if troubled else narrate)("source changed", **fields)


class _Server:
    def __init__(self, settings: BridgeSettings, narrate: Callable[..., object]) -> None:
        self._settings, self._narrate = settings, narrate
        self._seed = load_shared_key(settings.shared_key_path).seed
        self._sources = event_sources(settings.source, settings.replay, settings.ranks)
        self._token, self._tls = required_token(settings), tls_context(settings)
        self._connections = 0

    async def run(self, listeners: list[trio.SocketListener]) -> None:
        """After a crash the feed starts afresh, and the routers connect again to the same port."""
        self._feed = EngineFeed(
            self._sources, seed=self._seed, max_blocks=self._settings.max_blocks
        )
        copies = [trio.SocketListener(each.socket.dup()) for each in listeners]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._feed.run, _SOURCE_CONNECT_SECS)
            nursery.start_soon(_log_changes, self._feed, self._narrate)
            await trio.serve_listeners(self.serve, copies)

    async def serve(self, socket: trio.SocketStream) -> None:
        """Whatever one connection does, it ends only that connection."""
        if self._connections >= self._settings.max_subscribers + _MAX_HANDSHAKES:
            return
        stream: trio.abc.Stream = socket
        if self._tls:
            stream = trio.SSLStream(socket, self._tls, server_side=True, https_compatible=True)
        self._connections += 1
        try:
            async with trio.open_nursery() as nursery:
                nursery.cancel_scope.relative_deadline = _HANDSHAKE_SECS
                request = await wrap_server_stream(nursery, stream, max_message_size=1024)
                peer = getattr(request.remote, "address", request.remote)
                if refusal := self._refusal(request):
                    status, reason = refusal
                    log.warning("subscriber refused", peer=peer, reason=reason)
                    headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []
                    await request.reject(status, extra_headers=headers, body=reason.encode())
                else:
                    with self._feed.follow() as follower:
                        connection = await request.accept()
                        self._narrate("subscriber connected", peer=peer)
                        nursery.start_soon(_discard_messages, connection)
                        await self._send_feed(connection, follower, nursery.cancel_scope)
                nursery.cancel_scope.cancel()
        except* ConnectionClosed:
            self._narrate("subscriber left")
        except* Exception as group:
            # Only the type: a parser's message may quote the request, token included.
            log.warning("connection failed", error=type(group.exceptions[0]).__name__)
        finally:
            self._connections -= 1

    def _refusal(self, request: WebSocketRequest) -> tuple[int, str] | None:
        headers = dict(request.headers)
        if self._token:
            scheme, _, presented = headers.get(b"authorization", b"").partition(b" ")
            matches = hmac.compare_digest(presented.strip(), self._token.encode())
            if not matches or scheme.lower() != b"bearer":
                return 401, "the bearer token is missing or wrong"
        elif b"origin" in headers:  # any web page can reach loopback through its reader's browser
            return 403, "browsers are not served"
        if len(self._feed.followers) >= self._settings.max_subscribers:
            return 503, "max_subscribers is reached"
        return None

    async def _send_feed(
        self, connection: WebSocketConnection, follower: Follower, life: trio.CancelScope
    ) -> None:
        heartbeat_secs = self._settings.heartbeat_secs
        fingerprint = key_fingerprint(self._seed)
        hello = Hello(
            version=FEED_VERSION, key_fingerprint=fingerprint, heartbeat_secs=heartbeat_secs
        )
        await connection.send_message(msgspec.msgpack.encode(hello))
        while True:
            life.relative_deadline = heartbeat_secs + _SEND_SECS
            update = await follower.next_update(heartbeat_secs)
            await connection.send_message(msgspec.msgpack.encode(update))


async def _discard_messages(connection: WebSocketConnection) -> None:
    """Reading is what answers pings and notices that the peer left."""
    while True:
        await connection.get_message()
