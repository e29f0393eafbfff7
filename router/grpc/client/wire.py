"""What gRPC adds to HTTP/2: the framing of messages, and the status that ends a call."""

from collections.abc import Mapping
from enum import IntEnum
from struct import Struct
from typing import NamedTuple
from urllib.parse import unquote

from router.http.response import HttpError

MAX_MESSAGE_BYTES = 32 * 2**20

_PREFIX = Struct(">BI")  # whether it is compressed, and its length
_LONGEST_DETAIL = 4096


class Code(IntEnum):
    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


_CODES = {b"%d" % code: code for code in Code}


class Status(NamedTuple):
    code: Code
    detail: str = ""  # the server's words, which may quote a prompt
    trailers: Mapping[bytes, bytes] = {}


def status_in(trailers: Mapping[bytes, bytes]) -> Status | HttpError:
    if (code := trailers.get(b"grpc-status")) is None:
        return HttpError("the call ended without a gRPC status")
    detail = unquote(trailers.get(b"grpc-message", b"")[:_LONGEST_DETAIL])
    return Status(_CODES.get(code, Code.UNKNOWN), detail, trailers)


def framed(message: bytes) -> bytes:
    return _PREFIX.pack(0, len(message)) + message


class Unframer:
    """Finds the messages in a stream's data, which frames split and join at will."""

    __slots__ = ("_max_bytes", "held")

    def __init__(self, max_bytes: int = MAX_MESSAGE_BYTES) -> None:
        self.held = bytearray()  # the start of the next message
        self._max_bytes = max_bytes

    def feed(self, data: bytes) -> list[bytes]:
        """Raises `HttpError` for a message that is too long, as soon as its length is known."""
        held, start, messages = self.held, 0, []
        if not held and len(data) > 4 and _PREFIX.unpack_from(data) == (0, len(data) - 5):
            return [data[5:]]  # as nearly every token comes
        held += data
        while len(held) - start >= _PREFIX.size:
            compressed, length = _PREFIX.unpack_from(held, start)
            if compressed:
                raise HttpError("a message is compressed, or is not gRPC")
            if length > self._max_bytes:
                raise HttpError(f"a message is over {self._max_bytes} bytes")
            if len(held) < (end := start + _PREFIX.size + length):
                break
            messages.append(bytes(held[end - length : end]))
            start = end
        del held[:start]
        return messages
