"""One choice's tokens as text: whole characters only, and nothing from a stop string on."""

from bisect import bisect_left
from collections.abc import Sequence, Set
from typing import NamedTuple

from router.grpc.replies.vocabulary import Detokenizer


class Stops(NamedTuple):
    strings: Sequence[str] = ()  # sorted
    tokens: Set[int] = frozenset()  # any that may turn out to have ended the answer
    min_tokens: int = 0  # no string stops it before this
    shown: bool = False  # what stopped it is part of the text


class Text:
    __slots__ = ("_detokenizer", "_held", "_last_token", "_stops", "matched", "tokens")

    def __init__(self, detokenizer: Detokenizer, stops: Stops) -> None:
        self.tokens = 0
        self.matched: str | None = None  # the stop string, once it has been seen
        self._detokenizer, self._stops = detokenizer, stops
        self._held = ""  # could be the start of a stop string
        self._last_token: int | None = None  # could be the stop token

    def feed(self, tokens: list[int]) -> str:
        self.tokens += len(tokens)
        if self._last_token is not None:
            tokens, self._last_token = [self._last_token, *tokens], None
        if tokens and tokens[-1] in self._stops.tokens:
            tokens, self._last_token = tokens[:-1], tokens[-1]
        text = self._detokenizer.step(tokens)
        return self._before_stop(text) if text and self._stops.strings else text

    def finish(self, stopped_by_token: bool) -> str:
        text = ""
        if self._last_token is not None and (self._stops.shown or not stopped_by_token):
            text = self._detokenizer.step([self._last_token])
        text += self._detokenizer.rest()
        return self._before_stop(text) + self._held if self._stops.strings else text

    def _before_stop(self, new: str) -> str:
        stops, known = self._stops, len(self._held)
        text, self._held = self._held + new, ""
        if self.tokens > stops.min_tokens:
            # The first to end, as if the text had come a character at a time.
            found = [
                (at + len(stop), at, stop)
                for stop in stops.strings
                if (at := text.find(stop, max(known - len(stop) + 1, 0))) >= 0
            ]
            if found:
                end, start, self.matched = min(found)
                return text[: end if stops.shown else start]
        # A place that is passed over here is never looked at again.
        for start in range(max(len(text) - max(map(len, stops.strings)), 0), len(text)):
            rest = text[start:]
            nearest = bisect_left(stops.strings, rest, hi=len(stops.strings) - 1)
            if stops.strings[nearest].startswith(rest):
                self._held = rest
                return text[:start]
        return text
