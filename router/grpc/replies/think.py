"""Reasoning between <think> and </think>, ahead of the answer: DeepSeek-R1, Qwen3 and others."""

from router.grpc.replies.parser import Parser, Piece, split_before_start

_OPEN, _CLOSE = "<think>", "</think>"
_MOST_LEADING_SPACES = 64


class Think(Parser):
    markers = (_OPEN, _CLOSE)

    def __init__(self, prompt_end: str = "") -> None:
        self._thinking = prompt_end.rstrip().endswith(_OPEN)
        self._begun = False
        self._held = ""

    @staticmethod
    def fits(template: str) -> bool:
        return _CLOSE in template or _OPEN in template

    def feed(self, text: str) -> list[Piece]:
        text, self._held = self._held + text, ""
        if not self._begun:
            start = text.lstrip()
            if len(text) - len(start) <= _MOST_LEADING_SPACES:
                if start.startswith(_OPEN):
                    text, self._thinking = start.removeprefix(_OPEN), True
                elif _OPEN.startswith(start):
                    self._held = text
                    return []
            self._begun = True
        if not self._thinking:
            return [("content", text)]
        reasoning, closed, answer = text.partition(_CLOSE)
        if closed:
            self._thinking = False
            return [("reasoning", reasoning), ("content", answer)]
        reasoning, self._held = split_before_start(text, _CLOSE)
        return [("reasoning", reasoning)]

    def finish(self) -> list[Piece]:
        return [("reasoning" if self._thinking else "content", self._held)]
