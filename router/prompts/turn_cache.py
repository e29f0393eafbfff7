"""Lets a chat's earlier turns be tokenized, and their blocks hashed, once.

A tokenizer cuts its input at added tokens before anything else, so text that is cut just before
one gives the same tokens in pieces as it does whole.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xxhash import xxh3_128_intdigest

from actors.blockkeys import chain

_MIN_PIECE_CHARACTERS = 1024  # shorter pieces cost more to look up than they save
_RUN_BLOCKS = 128
_ENTRY_BYTES = 200

Piece = tuple[int, bytes]  # a hash of text and its tokens, or of tokens and their block keys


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


def chain_in_pieces(
    tokens: bytes, block_bytes: int, parent: int, known: Mapping[int, bytes], pieces: list[Piece]
) -> list[int]:
    """The same keys as `chain`, with one hash for each known run. Adds the runs to `pieces`."""
    keys = array("Q")
    step = _RUN_BLOCKS * block_bytes
    whole = len(tokens) - len(tokens) % step
    for start in range(0, whole, step):
        run = tokens[start : start + step]
        digest = xxh3_128_intdigest(run, parent)
        packed = known.get(digest) or array("Q", chain(run, block_bytes, parent)).tobytes()
        pieces.append((digest, packed))
        keys.frombytes(packed)
        parent = keys[-1]
    return keys.tolist() + chain(tokens[whole:], block_bytes, parent)


class TurnCache:
    """Least recently used goes first. Any thread may read `known`; only trio's calls `keep`."""

    def __init__(self, max_bytes: int) -> None:
        self._pieces: OrderedDict[int, bytes] = OrderedDict()
        self._max_bytes = max_bytes
        self.bytes = 0
        self.known: Mapping[int, bytes] = self._pieces

    def keep(self, pieces: Iterable[Piece]) -> None:
        for key, tokens in pieces:
            if key in self._pieces:
                self._pieces.move_to_end(key)
            else:
                self._pieces[key] = tokens
                self.bytes += len(tokens) + _ENTRY_BYTES
        while self.bytes > self._max_bytes:
            self.bytes -= len(self._pieces.popitem(last=False)[1]) + _ENTRY_BYTES
