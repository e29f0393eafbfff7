"""Small pictures of noise, as PNG."""

import base64
import struct
import zlib
from random import Random


def png(seed, side=32):
    """In base64. From a side of 130, it is long enough for the gateway to abridge."""
    random = Random(seed)
    rows = b"".join(b"\0" + random.randbytes(3 * side) for _ in range(side))
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(framed)).decode()


def data_url(seed, side=32):
    return f"data:image/png;base64,{png(seed, side)}"
