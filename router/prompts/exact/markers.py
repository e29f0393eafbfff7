"""Cuts a chat at a marker token, so that its earlier turns are rendered and tokenized once.

A tokenizer cuts its input at added tokens before anything else, so text that is cut just before
one gives the same tokens in pieces as it does whole.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
from xxhash import xxh3_128_digest

from router.prompts.exact.loops import Passage
from router.prompts.exact.render_limits import check_length
from router.prompts.turn_cache import Recall

_MIN_PIECE_CHARACTERS = 1024  # shorter pieces cost more to look up than they save


class _Outline(msgspec.Struct, array_like=True):
    """A passage. Its ends stay text, since their tokens depend on what is beside them."""

    head: str  # up to its first marker
    middle: list[bytes] = []  # the keys of its pieces' tokens
    tail: str = ""  # from its last marker


_decode_outline = msgspec.msgpack.Decoder(_Outline).decode


class PieceEncoder:
    def __init__(
        self, encode: Callable[[str], bytes], marker: str | None, recall: Recall, seed: int
    ) -> None:
        self._encode, self._marker, self._recall, self._seed = encode, marker, recall, seed

    def tokens(self, parts: Iterable[Passage | str]) -> bytes:
        tokens: list[bytes] = []
        since_cut: list[str] = []
        length = 0  # a packed token is about as long as its text
        for part in parts:
            if isinstance(part, str):
                check_length(length := length + len(part))
                since_cut.append(part)
                continue
            outline, middle = self._passage(part)
            length += len(outline.head) + sum(map(len, middle)) + len(outline.tail)
            check_length(length)
            since_cut.append(outline.head)
            if outline.tail:
                tokens += self._pieces("".join(since_cut))[1] + middle
                since_cut = [outline.tail]
        return b"".join(tokens + self._pieces("".join(since_cut))[1])

    def _passage(self, passage: Passage) -> tuple[_Outline, list[bytes]]:
        key = ("passage", xxh3_128_digest(passage.digest, self._seed))
        if known := self._recall.all_of([key]):
            outline = _decode_outline(known[0])
            if (middle := self._recall.all_of(outline.middle)) is not None:
                return outline, middle
        check_length(len(text := passage.render()))
        outline, middle = _Outline(text), []
        if self._marker and (first := text.find(self._marker)) >= 0:
            last = text.rfind(self._marker)
            keys, middle = self._pieces(text[first:last])
            outline = _Outline(text[:first], keys, text[last:])
        self._recall.get(key, msgspec.msgpack.encode, outline)
        return outline, middle

    def _pieces(self, text: str) -> tuple[list[bytes], list[bytes]]:
        """Their keys, and their tokens."""
        keys, tokens = [], []
        for piece in cut(text, self._marker) if text else ():
            keys.append(key := xxh3_128_digest(piece.encode(), self._seed))
            tokens.append(self._recall.get(key, self._encode, piece))
        return keys, tokens


def choose_marker(added_tokens: Iterable[Any], sample_chat: str) -> str | None:
    """The commonest added token in `sample_chat` before which it is always safe to cut."""
    tokens = list(added_tokens)
    candidates = [
        token.content
        for token in tokens
        if token.content in sample_chat
        and not (token.lstrip or token.single_word or token.normalized)  # these look back
        and not token.content[:1].isspace()  # the token before may strip that
        and not any(_can_hide(other.content, token.content) for other in tokens)
    ]
    return max(candidates, key=sample_chat.count, default=None)


def _can_hide(other: str, marker: str) -> bool:
    """Whether a match of `other` can take in the start of `marker`."""
    if other != marker and marker in other:
        return True
    return any(other.endswith(marker[:n]) for n in range(1, min(len(marker), len(other))))


def cut(text: str, marker: str | None) -> Iterator[str]:
    """Cuts depend only on what comes before them, so they stay put as a chat grows."""
    start = 0
    # One character is found many times faster than several, so that search goes first.
    while marker and (near := text.find(marker[0], start + _MIN_PIECE_CHARACTERS)) >= 0:
        if (end := text.find(marker, near)) < 0:
            break
        yield text[start:end]
        start = end
    yield text[start:]
