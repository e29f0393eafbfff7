"""What an output parser is."""

from collections.abc import Iterable
from typing import Literal

# A "call" holds a tool's name, and the "arguments" that follow it add up to its JSON.
Kind = Literal["content", "reasoning", "call", "arguments"]
Piece = tuple[Kind, str]


class Parser:
    """Reads one choice's text as it arrives. How the text is cut must not change the result."""

    markers: tuple[str, ...] = ()  # decoded even where they are special tokens

    def __init__(self, prompt_end: str = "") -> None:
        """A template may have begun the answer, which `prompt_end` shows."""

    @staticmethod
    def fits(template: str) -> bool:
        """Whether a model with this chat template writes this format."""
        return False

    def feed(self, text: str) -> list[Piece]:
        raise NotImplementedError

    def finish(self) -> list[Piece]:
        """Whatever was held back."""
        return []


def through(parsers: Iterable[Parser], text: str, last: bool = False) -> list[Piece]:
    """Each parser reads what the one before it left as content."""
    pieces: list[Piece] = [("content", text)]
    for parser in parsers:
        given, pieces = pieces, []
        for piece in given:
            pieces += parser.feed(piece[1]) if piece[0] == "content" else (piece,)
        if last:
            pieces += parser.finish()
    return [piece for piece in pieces if piece[1]]


def split_before_start(text: str, marker: str) -> tuple[str, str]:
    """Cut off the longest end of `text` that could be the start of `marker`."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return (text, "") if at < 0 else (text[:at], text[at:])
