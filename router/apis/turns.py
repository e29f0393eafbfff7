"""A conversation's messages, in stretches that are decoded only when they are needed.

What was worked out from a stretch is in the turn cache, under the stretch's digest.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from msgspec import Raw
from xxhash import xxh3_128_digest

_STRETCH_BYTES = 2**14  # shorter ones cost more look-ups; longer ones, more work on a chat's end

Decode = Callable[[bytes], list[Any]]


class Stretch:
    """Some messages in a row. Nothing is remembered of one that has no digest."""

    __slots__ = ("_decode", "_messages", "digest", "text")

    def __init__(self, decode: Decode, text: bytes = b"", digest: bytes | None = None) -> None:
        self.text, self.digest = text, digest
        self._decode = decode
        self._messages: list[Any] = []

    @property
    def messages(self) -> list[Any]:
        self._messages = self._messages or self._decode(b"[%b]" % self.text)
        return self._messages


def stretches_of(messages: Sequence[Raw], seed: int, decode: Decode) -> Iterator[Stretch]:
    """Cuts depend only on what comes before them, so they stay put as a chat grows."""
    offsets, start = list(accumulate(map(len, messages), initial=0)), 0
    while start < len(messages):
        end = bisect_left(offsets, offsets[start] + _STRETCH_BYTES, start)
        text = b",".join(messages[start:end])
        yield Stretch(decode, text, xxh3_128_digest(text, seed))
        start = end
