"""Runs Hypercorn's connection handler on our own listeners.

`hypercorn.trio.serve` ends on one connection's exception, and cannot be cancelled while a client
does not read. Its handler is internal API, so the version is pinned.
"""

import logging
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import structlog
import trio
from hypercorn.config import Config as HypercornConfig
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState
from hypercorn.utils import wrap_app
from quart_trio import QuartTrio

from router.admin.connections import AdminConnection, AdminConnections

log = structlog.get_logger()

_MAX_CONNECTIONS = 1024
_UNREAD_MS = 30_000  # a client that reads nothing for so long is dropped


class _Handler(TCPServer):
    async def _read_data(self) -> None:
        await super()._read_data()
        # Hypercorn would sit out its keep-alive timer, though the client has gone. Only the
        # context's end stops that timer for good, so each connection has a context of its own.
        await self.context.terminated.set()


async def serve_admin(app: QuartTrio, listeners: Sequence[trio.abc.Listener[Any]]) -> None:
    config = HypercornConfig()
    config.errorlog = logging.getLogger("hypercorn.error")
    config.include_server_header = False
    config.keep_alive_timeout = 75  # above a front proxy's 60; also the time to send a head
    config.keep_alive_max_requests = 100_000
    config.ssl_handshake_timeout = 10
    config.websocket_max_message_size = 2**16

    asgi = wrap_app(partial(_watched, app), config.wsgi_max_body_size, "asgi")
    connections = AdminConnections(_MAX_CONNECTIONS)

    async def handle(stream: Any) -> None:
        if not (connection := connections.admit(trio.current_time())):
            return
        state = ConnectionState({"connection": connection})
        plain = getattr(stream, "transport_stream", stream)
        try:
            with connection.life:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, stream)
                    plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MS)
                    await _Handler(asgi, config, WorkerContext(None), state, stream).run()
                    nursery.cancel_scope.cancel()
        except Exception:
            log.debug("admin connection failed", exc_info=True)
        finally:
            connections.close(connection)

    await trio.serve_listeners(handle, list(listeners))


async def _watched(app: QuartTrio, scope: Any, receive: Any, send: Any) -> None:
    """Runs the application, and notes on the connection whether an answer is owed."""
    connection: AdminConnection = scope["state"]["connection"]
    arrived = False

    async def noting_arrival() -> Any:
        nonlocal arrived
        message = await receive()
        if message["type"] == "http.request" and not message.get("more_body"):
            arrived = True
            connection.answering += 1
        return message

    # Quart cancels the last `send` as Hypercorn ends the request, before it closes or idles.
    async def shielded(message: Any) -> None:
        last = message["type"] == "http.response.body" and not message.get("more_body")
        with trio.CancelScope(shield=last):
            await send(message)

    try:
        await app(scope, noting_arrival, shielded)
    finally:
        connection.answering -= arrived
        connection.used_at = trio.current_time()


async def _close_when_cancelled(stream: Any) -> None:
    """Hypercorn shields its writes, so only closing the stream ends a stuck one."""
    try:
        await trio.sleep_forever()
    finally:
        await trio.aclose_forcefully(stream)
