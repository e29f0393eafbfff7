"""A long conversation as its client wrote it, in stretches that are decoded only when needed.

What was worked out from a stretch is in the turn cache, under the stretch's digest.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from msgspec import Raw
from xxhash import xxh3_128_digest

from router.engines.chat_format import Json

_STRETCH_BYTES = 2**14  # shorter ones cost more look-ups; longer ones, more work on a chat's end

Decode = Callable[[bytes], list[Any]]


class Stretch:
    """Some messages in a row."""

    __slots__ = ("_decode", "_items", "digest", "text")

    def __init__(self, messages: Sequence[Raw], seed: int, decode: Decode) -> None:
        self.text = b",".join(messages)
        self.digest = xxh3_128_digest(self.text, seed)
        self._decode = decode
        self._items: list[Any] = []

    @property
    def items(self) -> list[Any]:
        self._items = self._items or self._decode(b"[%b]" % self.text)
        return self._items


class Turns:
    """Stands for the list of messages in a parsed body. `seed` keeps salts apart."""

    def __init__(self, messages: Sequence[Raw], seed: int, decode: Decode) -> None:
        self.stretches = [Stretch(each, seed, decode) for each in _stretches(messages)]

    def decoded(self) -> list[Any]:
        return [item for stretch in self.stretches for item in stretch.items]


def with_turns_decoded(body: Json) -> Json:
    return {name: each.decoded() if type(each) is Turns else each for name, each in body.items()}


def _stretches(messages: Sequence[Raw]) -> Iterator[Sequence[Raw]]:
    """Cuts depend only on what comes before them, so they stay put as a chat grows."""
    offsets, start = list(accumulate(map(len, messages), initial=0)), 0
    while start < len(messages):
        end = bisect_left(offsets, offsets[start] + _STRETCH_BYTES, start)
        yield messages[start:end]
        start = end
