"""TLS that never waits once its handshake is done, so that a chunk costs no task switch."""

import ssl
from contextlib import suppress

import trio

_RECORD_BYTES = 16384  # the most that one record holds


class TlsSession:
    """On a connected socket. With a `hostname` it is the client's end, and else the server's."""

    def __init__(
        self, stream: trio.SocketStream, context: ssl.SSLContext, hostname: str | None = None
    ) -> None:
        self.stream = stream
        self.established = False
        self.ended = False  # the peer has said that it will send no more
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._ssl = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)

    async def shake_hands(self) -> None:
        """Raises `OSError`, or a stream's errors. What followed the handshake awaits `decrypt`."""
        while True:
            try:
                with suppress(ssl.SSLWantReadError):
                    self._ssl.do_handshake()
                    self.established = True
            except ssl.SSLError:
                with suppress(trio.BrokenResourceError):
                    await self.stream.send_all(self.replies())  # the alert, which says why
                raise
            await self.stream.send_all(self.replies())
            if self.established:
                return
            if data := await self.stream.receive_some():
                self._incoming.write(data)
            else:
                self._incoming.write_eof()

    def encrypt(self, data: bytes | memoryview) -> bytes:
        self._ssl.write(data)
        return self._outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """What the records that are now whole hold."""
        self._incoming.write(data)
        parts = []
        try:
            while self._incoming.pending and not self.ended:
                parts.append(part := self._ssl.read(_RECORD_BYTES))
                self.ended = not part
        except ssl.SSLWantReadError:
            pass
        return b"".join(parts)

    def farewell(self) -> bytes:
        """The alert by which the peer tells a whole response from one that was cut off."""
        with suppress(ssl.SSLError):  # it would wait for the peer's
            self._ssl.unwrap()
        return self.replies()

    def replies(self) -> bytes:
        """What the protocol itself has to send."""
        return self._outgoing.read() if self._outgoing.pending else b""
