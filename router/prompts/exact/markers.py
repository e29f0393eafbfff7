"""Cuts a rendered chat at a marker token, so that its earlier turns are tokenized once.

A tokenizer cuts its input at added tokens before anything else, so text that is cut just before
one gives the same tokens in pieces as it does whole.
"""

from collections.abc import Iterable, Iterator
from typing import Any

_MIN_PIECE_CHARACTERS = 8192  # shorter pieces cost more to look up than they save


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
