"""The connections to one gRPC server, and calls that a task reads message by message."""

from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from actors.runtime.deadlines import Waiter
from router.grpc.client.connection import STREAM_WINDOW, Call, Connection, Metadata, Receiver
from router.grpc.client.wire import Status
from router.http.client import HttpClient, HttpError, HttpTimeout

MAX_CONNECTIONS = 64  # to one server; further calls wait for room

_GREETING_SECS = 10.0


class CallFailed(Exception):
    """The server ended a call with a status other than OK."""

    def __init__(self, status: Status) -> None:
        detail = " ".join(status.detail.split())[:300]
        super().__init__(status.code.name + (f": {detail}" if detail else ""))
        self.code = status.code


class Channel:
    """It connects when it is used, and a connection closes itself when it is not."""

    def __init__(self, client: HttpClient, url: str) -> None:
        self.connections: dict[Connection, None] = {}
        self._held = Counter[str]()  # the open calls of batches, by each of their owners
        self._client = client
        self._origin = "http" + url.removeprefix("grpc")
        scheme, _, authority = self._origin.encode().partition(b"://")
        self._place = ((b":method", b"POST"), (b":scheme", scheme), (b":authority", authority))
        self._connecting = False
        self._failure: tuple[type[HttpError], str] | None = None  # of the last try to connect
        self._news: trio.Event | None = None  # exists while some call waits for room

    async def call(
        self,
        head: Metadata,
        request: bytes,
        receiver: Receiver,
        deadline: float,
        owners: tuple[str, ...] = (),
        further: bool = False,
    ) -> Call:
        """Start a call, without waiting for its answer. Raises `HttpError`.

        A batch's `owners` are its key and itself. A `further` call of it waits while they hold, on
        average, as many calls as are free. So there is always room for other keys and batches.
        """
        while True:
            has_share = not further or self._has_share(owners)
            if has_share and (connection := self._with_room()):
                break
            await self._make_room(has_share, deadline)
        call = connection.call(head, request, receiver)
        if owners and call.id in connection.calls:
            self._held.update(owners)
            call.on_end = partial(self._release, owners)
        return call

    def _has_share(self, owners: tuple[str, ...]) -> bool:
        if not self.connections:
            return True
        room = MAX_CONNECTIONS * max(each.most_calls for each in self.connections)
        free = room - sum(len(each.calls) for each in self.connections)
        return sum(self._held[owner] for owner in owners) < free * len(owners)

    def _release(self, owners: tuple[str, ...]) -> None:
        for owner in owners:
            self._held[owner] -= 1
            if not self._held[owner]:
                del self._held[owner]

    def tell(self, method: str, request: bytes, key: str | None) -> bool:
        """A call whose answer is not wanted. False if no connection has room for it now."""
        if connection := self._with_room():
            connection.tell(self.head(method, key), request)
        return connection is not None

    def _with_room(self) -> Connection | None:
        return next((each for each in self.connections if each.has_room), None)

    def head(self, method: str, key: str | None) -> Metadata:
        head = [
            *self._place,
            (b":path", method.encode()),
            (b"content-type", b"application/grpc"),
            (b"te", b"trailers"),
        ]
        if key:
            head.append((b"authorization", f"Bearer {key}".encode()))
        return head

    @asynccontextmanager
    async def replies(
        self, method: str, request: bytes, key: str | None, deadline: float
    ) -> AsyncIterator["Replies"]:
        """Leaving the block cancels the call."""
        replies = Replies()
        replies.deadline = deadline
        replies.call = await self.call(self.head(method, key), request, replies, deadline)
        try:
            yield replies
        finally:
            replies.call.cancel()

    async def ask(self, method: str, request: bytes, key: str | None, timeout: float) -> bytes:
        """A call with one reply. Raises `HttpError` or `CallFailed`."""
        async with self.replies(method, request, key, trio.current_time() + timeout) as replies:
            reply = await anext(replies, None)
            if reply is None or await anext(replies, None) is not None:
                raise HttpError("it did not answer with one message")
            return reply

    def close(self) -> None:
        for connection in list(self.connections):
            connection.fail(HttpError("the connection was closed"))

    async def _make_room(self, has_share: bool, deadline: float) -> None:
        is_full = not has_share or len(self.connections) >= MAX_CONNECTIONS
        if is_full or self._connecting:
            if self._news is None:
                self._news = trio.Event()
            with trio.move_on_at(deadline):
                await self._news.wait()
                if self._failure and not is_full:  # or each would wait out a dead host in its turn
                    raise self._failure[0](self._failure[1])
                return
            raise HttpTimeout("timed out waiting for a connection with room")
        self._connecting, self._failure = True, None
        try:
            await self._connect(deadline)
        except HttpError as error:
            if trio.current_time() < deadline:
                self._failure = type(error), str(error)
            raise
        finally:
            self._connecting = False
            self._announce()

    async def _connect(self, deadline: float) -> None:
        stream = await self._client.dial(self._origin, deadline, "h2")
        connection = Connection(stream, self._changed)
        try:
            with trio.move_on_at(min(deadline, trio.current_time() + _GREETING_SECS)):
                await connection.greeted.wait()
            if not connection.greeted.is_set():
                raise HttpTimeout("timed out connecting")
            if not connection.has_room:
                raise HttpError(connection.error if connection.closed else "it takes no calls")
        except BaseException:
            connection.close()
            raise
        self.connections[connection] = None

    def _changed(self, connection: Connection) -> None:
        if connection.closed:
            self.connections.pop(connection, None)
        if self._news is not None and (connection.closed or connection.has_room):
            self._announce()

    def _announce(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None


class Replies(Waiter):
    """A call's messages. The server is made to wait while they are not taken.

    Iterating raises `HttpError`, also at `deadline`, or `CallFailed`.
    """

    call: Call

    def __init__(self) -> None:
        self._messages = deque[bytes]()
        self._held_bytes = 0
        self._end: Status | HttpError | None = None

    def received(self, messages: list[bytes]) -> None:
        self._messages += messages
        self._held_bytes += sum(map(len, messages)) + len(messages)
        if self._held_bytes > STREAM_WINDOW:
            self.call.pause()
        self.wake()

    def ended(self, end: Status | HttpError) -> None:
        self._end = end
        self.wake()

    async def accepted(self, patience: float) -> None:
        """Wait a while for the response's head. Raises if the call has failed by then."""
        with trio.move_on_after(patience):
            while self.call.unframer is None and self._end is None:
                await self.wait()
        if not self._messages:
            self._raise_failure()

    def _raise_failure(self) -> None:
        if isinstance(self._end, HttpError):
            raise self._end
        if self._end and self._end.code:
            raise CallFailed(self._end)

    def __aiter__(self) -> "Replies":
        return self

    async def __anext__(self) -> bytes:
        while not self._messages:
            if self._end:
                self._raise_failure()
                raise StopAsyncIteration
            self._held_bytes = 0
            self.call.resume()
            if not await self.wait():
                raise HttpTimeout("timed out waiting for the response")
        return self._messages.popleft()
