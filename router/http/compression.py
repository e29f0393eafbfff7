"""Inflates a request's body in short steps, so that it can be refused as it grows."""

import sys
import zlib
from collections.abc import Callable
from functools import partial
from io import BytesIO
from typing import Any

import trio

from router.http.wire import RefusalError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_READ_BYTES = 2**16
_STEP_BYTES = 2**18
# 8 MiB, which RFC 9659 sets for HTTP.
_ZSTD_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 23}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "zstd": lambda: zstd.ZstdDecompressor(options=_ZSTD_WINDOW),
    "gzip": partial(zlib.decompressobj, 16 + zlib.MAX_WBITS),
    "deflate": zlib.decompressobj,
}


async def inflated(body: bytes, coding: str, grows_to: Callable[[int], None]) -> bytes:
    """`grows_to` is told each new size, and raises if that is too much."""
    if (coding := coding.lower()) == "identity":
        return body
    if coding not in _DECOMPRESSORS:
        known = ", ".join(_DECOMPRESSORS)
        message = f"Send the request's body uncompressed, or in one of: {known}."
        raise RefusalError(415, "unsupported_encoding", message, {"accept-encoding": known})
    decompressor, source, unread = _DECOMPRESSORS[coding](), BytesIO(body), b""
    with BytesIO() as plain:
        while not decompressor.eof:
            try:
                step = decompressor.decompress(unread, _STEP_BYTES)
            except (zlib.error, zstd.ZstdError) as error:
                raise _invalid(coding, str(error)) from None
            grows_to(max(len(body), plain.tell() + len(step)))
            plain.write(step)
            unread = getattr(decompressor, "unconsumed_tail", b"")  # zstd keeps its own
            wants_more = not (unread or decompressor.eof or len(step) == _STEP_BYTES)
            if wants_more and not (unread := source.read(_READ_BYTES)):
                raise _invalid(coding, "it is cut short")
            await trio.lowlevel.checkpoint()
        if decompressor.unused_data or source.read(1):
            raise _invalid(coding, "more follows its first frame")
        return plain.getvalue()


def _invalid(coding: str, reason: str) -> RefusalError:
    return RefusalError(400, "malformed_request", f"The body is not valid {coding}: {reason}.")
