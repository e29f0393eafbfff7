"""One HTTP/2 connection to a gRPC server, and the calls that are open on it.

h2 keeps the protocol's state, but never sees two kinds of incoming frame. DATA carries every token,
and costs several times as much through h2, so its flow control is done here. After GOAWAY, h2 would
refuse the frames of calls that the server still means to finish.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from struct import Struct
from typing import Protocol

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from router.grpc.client.wire import Code, Status, Unframer, framed, status_in
from router.http.link import Carrier, Link, LinkError
from router.http.response import HttpError, HttpTimeout

STREAM_WINDOW = 2**16  # the most that a paused call can still be sent
MAX_CALLS = 256  # h2 visits every open stream to start another, so more get a second connection
QUIET_SECS = 30.0  # then it pings, or closes if it has no call; engines allow a ping every 10 s

_CONNECTION_WINDOW = 2**30  # renewed whatever calls do, so that a paused one holds up no other
_FIRST_WINDOW = 65535
_MAX_FRAME_BYTES = 16384
_LAST_STREAM_ID = 2**31 - 1
_FRAME = Struct(">IBI")  # length and type; flags; stream
_WINDOW_UPDATE = Struct(">IBII")
_DATA, _GOAWAY, _END_STREAM, _PADDED = 0, 7, 1, 8
_CONFIGURATION = H2Configuration(
    validate_outbound_headers=False,
    normalize_outbound_headers=False,
    validate_inbound_headers=False,
    normalize_inbound_headers=False,
)
_NOT_TAKEN = Status(Code.UNAVAILABLE, "The worker did not take the call.")

Metadata = Sequence[tuple[bytes, bytes]]


class Receiver(Protocol):
    """Neither method may wait. After `ended`, or once the call is cancelled, nothing follows."""

    def received(self, messages: list[bytes]) -> None:
        """First called without any, for the response's head. `HttpError` fails this call alone."""

    def ended(self, end: Status | HttpError) -> None: ...


class _Unheard:
    """Receives for a call that no task waits on, and that no task would ever cancel."""

    def __init__(self) -> None:
        self.deadline = trio.current_time() + QUIET_SECS

    def received(self, messages: list[bytes]) -> None:
        pass

    def ended(self, end: Status | HttpError) -> None:
        pass


class Call:
    __slots__ = ("connection", "id", "on_end", "owed", "paused", "receiver", "unframer", "unsent")

    def __init__(self, connection: "Connection", id: int, receiver: Receiver) -> None:
        self.connection, self.id, self.receiver = connection, id, receiver
        self.unframer: Unframer | None = None  # set by the response's head
        self.unsent = memoryview(b"")
        self.owed = 0  # bytes that have arrived since its window was last renewed
        self.paused = False
        self.on_end: Callable[[], None] | None = None

    def pause(self) -> None:
        """The server stops once it has used up this call's window."""
        self.paused = True

    def resume(self) -> None:
        self.paused = False
        self.connection.renew_window(self)

    def cancel(self) -> None:
        """The server cancels its handler. Harmless once the call has ended."""
        self.connection.forget(self, reset=True)


class _H2(H2Connection):
    MAX_CLOSED_STREAMS = 4096  # the default takes megabytes on a connection that lasts


class Connection(Link):
    def __init__(self, carrier: Carrier, changed: Callable[["Connection"], None]) -> None:
        """`changed` is called when it has closed, or may have room for another call."""
        super().__init__(carrier)
        self.calls: dict[int, Call] = {}
        self.greeted = trio.Event()  # the server has told its limits, or has gone
        self.error = "the connection closed"
        self.retiring = False
        self._changed = changed
        self._sending: dict[int, Call] = {}  # those that wait for a window
        self._held = b""  # the start of the next frame
        self._owed = 0
        self._pinged_at = -math.inf
        self.most_calls = 0
        self._h2 = _H2(_CONFIGURATION)
        self._h2.local_settings = Settings(
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW,
                SettingCodes.MAX_HEADER_LIST_SIZE: _H2.DEFAULT_MAX_HEADER_LIST_SIZE,
            }
        )
        self._h2.initiate_connection()
        self._send(_window_update(0, _CONNECTION_WINDOW - _FIRST_WINDOW))
        self.read_at = trio.current_time()
        trio.lowlevel.spawn_system_task(self._tend)

    @property
    def has_room(self) -> bool:
        return len(self.calls) < self.most_calls and not (self.retiring or self.closed)

    def call(self, head: Metadata, request: bytes, receiver: Receiver) -> Call:
        """Only while it `has_room`."""
        call = Call(self, self._h2.get_next_available_stream_id(), receiver)
        call.unsent = memoryview(framed(request))
        self.retiring = call.id == _LAST_STREAM_ID
        self.calls[call.id] = self._sending[call.id] = call
        self._h2.send_headers(call.id, head)
        self._send_request(call)
        self._send()
        return call

    def tell(self, head: Metadata, request: bytes) -> None:
        """A call whose answer is not wanted. Only while it `has_room`."""
        self.call(head, request, _Unheard())

    def forget(self, call: Call, reset: bool) -> bool:
        if self.calls.pop(call.id, None) is None:
            return False
        if call.on_end:
            call.on_end()
        del call.receiver  # so that a large reply need not wait for a collection
        call.unsent = memoryview(b"")
        if (self._sending.pop(call.id, None) or reset) and not self.closed:
            with suppress(H2Error):  # the server may have closed the stream just now
                self._h2.reset_stream(call.id, ErrorCodes.CANCEL)
            self._send()
        if self.retiring and not self.calls:
            self.close()
        self._changed(self)
        return True

    def renew_window(self, call: Call) -> None:
        if call.owed >= STREAM_WINDOW // 2 and call.id in self.calls:
            owed, call.owed = call.owed, 0
            self._send(_window_update(call.id, owed))

    def fail(self, error: HttpError) -> None:
        self.error = str(error)
        self.close()
        for call in list(self.calls.values()):
            self._finish(call, type(error)(self.error))

    def close(self) -> None:
        super().close()
        self.greeted.set()
        self._changed(self)

    def ended(self, error: str | None) -> None:
        reason = f"the connection broke: {error}" if error else "the connection closed"
        self.fail(HttpError(reason))

    def received(self, data: bytes) -> None:
        if self._held:
            data = self._held + data
        start, size, calls = 0, len(data), self.calls
        while size - start >= 9 and not self.closed:
            word, flags, stream_id = _FRAME.unpack_from(data, start)
            if (length := word >> 8) > _MAX_FRAME_BYTES:
                self.fail(HttpError("it does not speak gRPC; is this its HTTP port?"))
                return
            if (end := start + 9 + length) > size:
                break
            if (kind := word & 255) == _DATA:
                self._owed += length
                if call := calls.get(stream_id):
                    self._take_data(call, data[start + 9 : end], flags)
            elif kind == _GOAWAY:
                self._go_away(int.from_bytes(data[start + 9 : end][:4]) & _LAST_STREAM_ID)
            else:
                self._take_frame(data[start:end])
            start = end
        self._held = data[start:]
        if self._owed >= _CONNECTION_WINDOW // 2:
            owed, self._owed = self._owed, 0
            self._send(_window_update(0, owed))

    def _take_data(self, call: Call, data: bytes, flags: int) -> None:
        call.owed += len(data)
        try:
            if call.unframer is None or call.owed > STREAM_WINDOW:
                raise HttpError("it sent data out of turn")
            if flags & _PADDED and data:
                data = data[1 : max(len(data) - data[0], 1)]
            if messages := call.unframer.feed(data):
                call.receiver.received(messages)
            if flags & _END_STREAM:
                raise HttpError("the call ended without a gRPC status")
        except HttpError as error:
            self._finish(call, error.with_traceback(None), reset=True)
        if call.owed >= STREAM_WINDOW // 2 and not call.paused:
            self.renew_window(call)

    def _take_frame(self, frame: bytes) -> None:
        try:
            for event in self._h2.receive_data(frame):
                self._handle(event)
        except H2Error as error:
            self.fail(HttpError(f"it broke the rules of HTTP/2 ({type(error).__name__})"))
        self._send()

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.ResponseReceived | events.TrailersReceived):
            if call := self.calls.get(event.stream_id):
                self._take_headers(call, dict(event.headers), event.stream_ended is not None)
        elif isinstance(event, events.StreamReset):
            if call := self.calls.get(event.stream_id):
                refused = event.error_code == ErrorCodes.REFUSED_STREAM
                self._finish(call, _NOT_TAKEN if refused else HttpError("the call was reset"))
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            if isinstance(event, events.RemoteSettingsChanged):
                self.most_calls = min(self._h2.remote_settings.max_concurrent_streams, MAX_CALLS)
                self.greeted.set()
                self._changed(self)
            for call in list(self._sending.values()):
                self._send_request(call)

    def _take_headers(self, call: Call, headers: dict[bytes, bytes], last: bool) -> None:
        if call.unframer is None and not (last and b"grpc-status" in headers):
            status, kind = headers.get(b":status", b""), headers.get(b"content-type", b"")
            if status != b"200" or not kind.startswith(b"application/grpc"):
                error = HttpError(f"it answered HTTP {status[:3].decode('latin-1')}, not gRPC")
                self._finish(call, error, reset=True)
                return
        if not last:
            call.unframer = Unframer()
            call.receiver.received([])
            return
        end = status_in(headers)
        if call.unframer and call.unframer.held and isinstance(end, Status) and not end.code:
            end = HttpError("the call ended within a message")
        self._finish(call, end)

    def _go_away(self, last_taken: int) -> None:
        self.retiring = True
        for call in [call for call in self.calls.values() if call.id > last_taken]:
            self._finish(call, _NOT_TAKEN, reset=True)
        if not self.calls:
            self.close()

    def _finish(self, call: Call, end: Status | HttpError, reset: bool = False) -> None:
        if call.id in self.calls:
            receiver = call.receiver
            self.forget(call, reset)
            receiver.ended(end)

    def _send_request(self, call: Call) -> None:
        h2 = self._h2
        while (room := min(h2.local_flow_control_window(call.id), h2.max_outbound_frame_size)) > 0:
            part, call.unsent = call.unsent[:room], call.unsent[room:]
            h2.send_data(call.id, bytes(part), end_stream=not call.unsent)
            if not call.unsent:
                call.unsent = memoryview(b"")  # an empty slice would keep the whole request
                del self._sending[call.id]
                return

    def _send(self, frame: bytes = b"") -> None:
        data = self._h2.data_to_send() + frame
        if data and not self.closed and not self.write(data):
            self.wake()

    async def _tend(self) -> None:
        """Send what the socket did not take at once, and notice a host that has vanished."""
        try:
            while not self.closed:
                self._cancel_overdue()
                await self.flush(2 * QUIET_SECS)
                now, awaits_pong = trio.current_time(), self._pinged_at > self.read_at
                self.deadline = max(self.read_at, self._pinged_at) + QUIET_SECS
                if now < self.deadline:
                    await self.wait()
                elif awaits_pong or not self.calls:
                    self.fail(HttpTimeout("it answered no ping"))
                else:
                    self._pinged_at = now
                    self._h2.ping(bytes(8))
                    self._send()
        except (LinkError, H2Error) as error:
            self.fail(HttpError(str(error)))
        finally:
            self.close()

    def _cancel_overdue(self) -> None:
        now = trio.current_time()
        for call in list(self.calls.values()):
            if isinstance(call.receiver, _Unheard) and call.receiver.deadline <= now:
                call.cancel()


def _window_update(stream_id: int, size: int) -> bytes:
    return _WINDOW_UPDATE.pack(4 << 8 | 8, 0, stream_id, size)
