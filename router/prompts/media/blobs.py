"""Long base64 strings in a body, which routing replaces with digests before it decodes the rest."""

import re
from collections.abc import Iterator

from xxhash import xxh3_128_hexdigest

_BLOB_BYTES = 65536
_BLOB = re.compile(rb'"data(?::[\w.+/-]{1,99};base64,|": ?")(?=[\w+/\\]{%d})' % _BLOB_BYTES)
_DIGEST = re.compile(rb'(;base64,|"data":")([0-9a-f]{32})(?=")')
_ABRIDGED = re.compile(r"(?:data:[\w.+/-]{1,99};base64,)?([0-9a-f]{32})")
_BACKSLASH = ord("\\")
_SEARCH_BYTES = 2**20  # at a time, since no other thread runs meanwhile


def abridged(body: bytes) -> bytes:
    """Put a digest in the place of each long base64 string. Routing needs only its identity."""
    if len(body) < _BLOB_BYTES:
        return body
    view, kept = memoryview(body), 0
    parts: list[bytes | memoryview] = []
    for start, end in _blobs(body):
        parts += view[kept:start], _digest(view[start:end])
        kept = end
    return b"".join((*parts, view[kept:])) if parts else body


def restored(text: bytes, original: bytes, max_bytes: int) -> bytes | None:
    """Put back what `abridged` took from `original`; None if the result would be too long."""
    view = memoryview(original)
    blobs = {_digest(view[start:end]): view[start:end] for start, end in _blobs(original)}
    pieces = _DIGEST.split(text) if blobs else [text]
    parts = [blobs.get(piece, piece) if at % 3 == 2 else piece for at, piece in enumerate(pieces)]
    return b"".join(parts) if sum(map(len, parts)) <= max_bytes else None


def digest_in(text: str) -> tuple[str, ...]:
    """The digest, if a string looks like one that was abridged."""
    return found.groups() if (found := _ABRIDGED.fullmatch(text)) else ()


def blob_sizes(original: bytes) -> dict[str, int]:
    """The length of what `abridged` takes out for each digest."""
    view = memoryview(original)
    return {_digest(view[start:end]).decode(): end - start for start, end in _blobs(original)}


def _blobs(body: bytes) -> Iterator[tuple[int, int]]:
    searched = 0
    while searched < len(body):
        if not (blob := _BLOB.search(body, searched, searched + _SEARCH_BYTES + 2 * _BLOB_BYTES)):
            searched += _SEARCH_BYTES
            continue
        if (end := body.find(b'"', blob.end())) < 0:
            break
        searched = end
        if _BACKSLASH not in (body[blob.start() - 1], body[end - 1]):  # else it is quoted in text
            yield blob.end(), end


def _digest(blob: memoryview) -> bytes:
    return xxh3_128_hexdigest(blob).encode()
