"""Carries messages to another process, over a socket. Addresses and replies work across it."""

import socket
import struct
from collections.abc import Container, Sequence
from itertools import count
from typing import Any, Generic, TypeVar, get_origin
from weakref import WeakKeyDictionary, WeakValueDictionary

import msgspec
import structlog
import trio

from actors.runtime.deadlines import Waiter
from actors.runtime.mailbox import Mailbox
from actors.runtime.replies import Answers, answer
from messages.address import Reply

T = TypeVar("T")

log = structlog.get_logger()

_HEAD = struct.Struct("<IQBB")  # the message's length, its addressee, the verb, and its kind
_OFFER, _DELIVER, _ANSWER, _CLOSE = range(4)
_HOME = 0  # the addressee that is the other end itself
_READ_BYTES = 65536
_FULL_BYTES = 64 * 2**20  # unsent; `deliver` goes beyond, and the core ends a process that hangs


class RemoteAddress(Generic[T]):
    """A mailbox in the other process. If that is full, a question's reply is closed."""

    def __init__(self, link: "ProcessLink", number: int) -> None:
        self._link = link
        self._number = number

    def offer(self, message: T) -> bool:
        return self._link.send(self._number, _OFFER, message)

    def deliver(self, message: T) -> None:
        self._link.send(self._number, _DELIVER, message)

    async def send(self, message: T) -> None:
        self.deliver(message)


class RemoteReply(Generic[T]):
    def __init__(self, link: "ProcessLink", number: int) -> None:
        self.abandoned = False  # the asker is known to have left
        self._link = link
        self._number = number

    def send_nowait(self, value: T) -> None:
        if self.abandoned or not self._link.send(self._number, _ANSWER, value):
            self.close()
            raise trio.BrokenResourceError

    def close(self) -> None:
        self.abandoned = True
        self._link.send(self._number, _CLOSE, None)


class ProcessLink:
    """One end. Both ends list the same `kinds` of message; those `as_json` may hold any number."""

    def __init__(
        self, sock: socket.socket, kinds: Sequence[type], as_json: Container[type] = ()
    ) -> None:
        sock.setblocking(False)
        self.peer = RemoteAddress[Any](self, _HOME)
        self.open = True
        self._socket = sock
        self._unsent = bytearray()
        self._writer = Waiter()
        # Nothing is kept alive for the other end's sake: a message to what has gone is dropped.
        self._exported = WeakValueDictionary[int, Any]()
        self._mailbox_numbers = WeakKeyDictionary[Mailbox[Any], int]()
        self._numbers = count(_HOME + 1)
        self._encoders = {}
        self._decoders = []
        for number, kind in enumerate(kinds):
            codec: Any = msgspec.json if kind in as_json else msgspec.msgpack
            self._encoders[kind] = number, codec.Encoder(enc_hook=self._export).encode
            self._decoders.append(codec.Decoder(kind, dec_hook=self._import).decode)

    def received(self, message: Any) -> None:
        """Takes what was sent to `peer`, without waiting."""
        raise NotImplementedError

    def arriving(self, message: Any) -> Any:
        """An end may note any message that passes, or put another in its place."""
        return message

    def send(self, addressee: int, verb: int, message: object) -> bool:
        if not self.open or (verb == _OFFER and len(self._unsent) > _FULL_BYTES):
            return False
        kind, encode = self._encoders[type(message)]
        data = encode(message)
        self._unsent += _HEAD.pack(len(data), addressee, verb, kind)
        self._unsent += data
        self._writer.wake()
        return True

    def flush(self) -> None:
        """Write what the socket takes now, without waiting for the end of the loop's turn."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()  # the reader meets the end too, after what is still unread

    async def run(self) -> None:
        """Returns once the other end has closed. Nobody is then left waiting for an answer."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._write)
                await self._read()
                nursery.cancel_scope.cancel()
        finally:
            self.open = False
            self._encoders, self._decoders = {}, []  # their hooks would keep them in a cycle
            for each in list(self._exported.values()):
                if isinstance(each, Answers):
                    each.close()

    async def _write(self) -> None:
        """All that was sent in one turn of the loop goes in one write."""
        while True:
            while not self._unsent:
                await self._writer.wait()
            self.flush()
            if self._unsent:
                await trio.lowlevel.wait_writable(self._socket)

    async def _read(self) -> None:
        unread, descriptor = bytearray(), self._socket.fileno()
        while True:
            await trio.lowlevel.wait_readable(descriptor)
            try:
                data = self._socket.recv(_READ_BYTES)
            except ConnectionError:
                return
            if not data:
                return
            unread += data
            start, size = 0, len(unread)
            while (body := start + _HEAD.size) <= size:
                length, addressee, verb, kind = _HEAD.unpack_from(unread, start)
                if body + length > size:
                    break
                start = body + length
                try:
                    message = self._decoders[kind](unread[body:start])
                except msgspec.ValidationError as error:  # one odd request must not end them all
                    log.error("unreadable message between processes", error=str(error))
                else:
                    self._pass_on(addressee, verb, self.arriving(message))
            del unread[:start]

    def _pass_on(self, addressee: int, verb: int, message: Any) -> None:
        if addressee == _HOME:
            self.received(message)
            return
        target = self._exported.get(addressee)
        if verb == _OFFER:
            if (target is None or not target.offer(message)) and hasattr(message, "reply"):
                message.reply.close()
        elif target is None:
            pass
        elif verb == _DELIVER:
            target.deliver(message)
        elif verb == _ANSWER:
            answer(target, message)
        else:
            target.close()

    def _export(self, value: object) -> int:
        if isinstance(value, Answers):
            number = next(self._numbers)
        elif isinstance(value, Mailbox):
            number = self._mailbox_numbers.setdefault(value, next(self._numbers))
        else:
            raise NotImplementedError(f"a {type(value).__name__} cannot leave its process")
        self._exported[number] = value
        return number

    def _import(self, kind: Any, number: int) -> object:
        remote = RemoteReply if get_origin(kind) is Reply else RemoteAddress
        return remote(self, number)
