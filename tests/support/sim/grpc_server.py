"""A small gRPC server on h2 and trio, for the simulated engine. Messages are bytes here."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from urllib.parse import quote

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error

from router.grpc.client.wire import Code, Unframer, framed

_HEAD = [(":status", "200"), ("content-type", "application/grpc")]


class Abort(Exception):
    """Ends the call with a status. Without a code it closes the whole connection."""

    def __init__(self, code: Code | None, detail: str = "") -> None:
        super().__init__(detail)
        self.code = code


class ServerCall:
    def __init__(
        self, connection: "_ServedConnection", id: int, headers: Mapping[str, str]
    ) -> None:
        self.headers = dict(headers)
        self.method = headers[":path"]
        self.request = b""
        self.scope = trio.CancelScope()
        self.unframer = Unframer()
        self._connection, self._id = connection, id
        self._accepted = False

    def accept(self) -> None:
        if not self._accepted:
            self._accepted = True
            self._connection.h2.send_headers(self._id, _HEAD)
            self._connection.flush_soon()

    async def send(self, message: bytes) -> None:
        """Waits while the client's window is shut."""
        self.accept()
        connection, h2, data = self._connection, self._connection.h2, framed(message)
        while data:
            if room := min(h2.local_flow_control_window(self._id), h2.max_outbound_frame_size):
                h2.send_data(self._id, data[:room])
                data = data[room:]
                connection.flush_soon()
            else:
                await connection.window_opened.wait()

    def end(self, code: Code, detail: str = "") -> None:
        status = [("grpc-status", str(code.value)), ("grpc-message", quote(detail))]
        head = [] if self._accepted else _HEAD
        self._connection.h2.send_headers(self._id, head + status[: 1 + bool(detail)], True)
        self._connection.flush_soon()


Handler = Callable[[ServerCall], Awaitable[None]]


async def serve_grpc(handler: Handler, listeners: list[trio.SocketListener]) -> None:
    async def serve_one(stream: trio.SocketStream) -> None:
        try:
            await _ServedConnection(stream, handler).run()
        except* (trio.BrokenResourceError, H2Error):
            pass

    await trio.serve_listeners(serve_one, listeners)


class _ServedConnection:
    def __init__(self, stream: trio.SocketStream, handler: Handler) -> None:
        self.h2 = H2Connection(H2Configuration(client_side=False, header_encoding="latin-1"))
        self.window_opened = trio.Event()
        self._stream, self._handler = stream, handler
        self._calls: dict[int, ServerCall] = {}
        self._unsent = trio.Event()

    def flush_soon(self) -> None:
        self._unsent.set()

    async def run(self) -> None:
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(2**24)
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._write)
            async for data in self._stream:
                for event in self.h2.receive_data(data):
                    self._handle(event)
                self.flush_soon()
            self._nursery.cancel_scope.cancel()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            headers = {str(name): str(value) for name, value in event.headers}
            self._calls[event.stream_id] = ServerCall(self, event.stream_id, headers)
        elif isinstance(event, events.DataReceived):
            call = self._calls[event.stream_id]
            call.request += b"".join(call.unframer.feed(event.data))
            self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, events.StreamEnded):
            self._nursery.start_soon(self._answer, event.stream_id, self._calls[event.stream_id])
        elif isinstance(event, events.StreamReset) and event.stream_id in self._calls:
            self._calls.pop(event.stream_id).scope.cancel()
        elif isinstance(event, events.WindowUpdated):
            self.window_opened.set()
            self.window_opened = trio.Event()

    async def _answer(self, id: int, call: ServerCall) -> None:
        with call.scope, suppress(H2Error):  # the client has reset it just now
            try:
                await self._handler(call)
                call.end(Code.OK)
            except Abort as abort:
                if abort.code is None:
                    await trio.sleep(0.01)  # what was sent gets out first
                    self._nursery.cancel_scope.cancel()
                else:
                    call.end(abort.code, str(abort))
        self._calls.pop(id, None)

    async def _write(self) -> None:
        while True:
            self._unsent = trio.Event()
            if data := self.h2.data_to_send():
                await self._stream.send_all(data)
            await self._unsent.wait()
