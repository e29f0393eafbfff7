"""Long base64 strings in a body, which routing replaces with digests before it decodes the rest."""

import re
from collections.abc import Iterator

from xxhash import xxh3_128_hexdigest

_BLOB_BYTES = 65536
_BLOB = re.compile(rb'"data(?::[\w.+/-]{1,99};base64,|": ?")(?=[\w+/\\]{%d})' % _BLOB_BYTES)
_ABRIDGED = re.compile(rb"~abridged:(\d{1,12}):\w{32}")
_BACKSLASH = ord("\\")
_SEARCH_BYTES = 2**20  # at a time, since no other thread runs meanwhile


def abridged(body: bytes) -> bytes:
    """Put its length and digest in the place of each long base64 string."""
    if len(body) < _BLOB_BYTES or _is_spaced(body):
        return body
    view, kept = memoryview(body), 0
    parts: list[bytes | memoryview] = []
    for start, end in _blobs(body):
        digest = xxh3_128_hexdigest(view[start:end])
        parts += view[kept:start], f"~abridged:{end - start}:{digest}".encode()
        kept = end
    return b"".join((*parts, view[kept:])) if parts else body


def hidden_bytes(text: bytes) -> int:
    """How much `abridged` took out of the strings in a text."""
    return sum(map(int, _ABRIDGED.findall(text))) if b"~" in text else 0


def _is_spaced(body: bytes) -> bool:
    """A long string would cover one of these steps, and base64 has no spaces. Text soon has one."""
    step = _BLOB_BYTES // 2
    return all(body.find(b" ", end - step, end) >= 0 for end in range(step, len(body) + 1, step))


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
